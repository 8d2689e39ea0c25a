"""Finds the tool format of a model, from its chat template."""

import re

from moesaic.router.tools.format import ToolFormat
from moesaic.router.tools.json_formats import Granite, Hermes, Llama3
from moesaic.router.tools.xml_format import Qwen3Coder

# Each by its name, with what its templates hold. The first that is found wins.
_FORMATS: dict[str, tuple[str, ToolFormat]] = {
    "qwen3_coder": ("<function=", Qwen3Coder()),
    "granite": ("<|tool_call|>", Granite()),
    "hermes": ("<tool_call>", Hermes()),
    "llama3_json": ("ipython", Llama3()),
}


def lists_tools(template: str) -> bool:
    return re.search(r"\{[{%][^}]*\btools\b", template) is not None


def choose_format(name: str, template: str) -> ToolFormat | None:
    """None if the template asks for calls in a way that we cannot read."""
    if name != "auto":
        return _FORMATS[name][1]
    if not lists_tools(template):
        return _FORMATS["hermes"][1]  # which the router then asks for
    return next((each for sign, each in _FORMATS.values() if sign in template), None)
