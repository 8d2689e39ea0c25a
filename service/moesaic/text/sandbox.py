"""Jinja's sandbox, with short cuts for what chat templates do for every message."""

from types import BuiltinMethodType
from typing import Any

from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace

_OF_DICTS = frozenset(dir(dict))
# What the sandbox allows of any such object. It has its own way to format strings.
_HARMLESS: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset(n for n in dir(str) if not n.startswith(("_", "format"))),
    LoopContext: frozenset({"first", "last", "index", "index0", "length"}),
}
_DATA = frozenset({str, int, bool, list, dict, type(None)})


class Sandbox(ImmutableSandboxedEnvironment):
    """Allows and refuses what its base does, whose checks take most of a long chat's rendering."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _OF_DICTS:
            return obj[attribute] if attribute in obj else self.undefined(None, obj, attribute)
        if kind is Namespace and attribute[:1] != "_":
            if type(value := getattr(obj, attribute, self)) in _DATA:
                return value
        elif attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(obj)
        is_method = kind is BuiltinMethodType and type(obj.__self__) in _DATA
        if not (is_method or kind is Macro or obj is Namespace or obj is safe_range):
            return super().call(context, obj, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return obj(context.eval_ctx, *args, **kwargs) if kind is Macro else obj(*args, **kwargs)
