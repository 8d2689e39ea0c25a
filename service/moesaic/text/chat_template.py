"""Renders a chat as the model's Jinja template says, in a sandbox."""

import json
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from jinja2 import FileSystemLoader

from moesaic.core.errors import InvalidRequestError, StartupError
from moesaic.core.json_files import read_optional_json
from moesaic.core.schema import architecture_of
from moesaic.core.settings import Settings
from moesaic.models.family import families
from moesaic.text.chats import Tool
from moesaic.text.dialects.choosing import is_harmony
from moesaic.text.dialects.harmony_tools import harmony_tools
from moesaic.text.dialects.kimi_tools import kimi_tools
from moesaic.text.sandbox import Sandbox

Objects = Sequence[Mapping[str, Any]]

# {% generation %} only marks text for training, so it becomes a block that is always rendered.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# Gemma 4's searches run on to the chat's end after this, which takes seconds for a long one.
_SEARCH_IS_OVER = re.compile(r"\{%- set (ns_tool_scan\.stopped|(next|prev)_nt\.found) = true -%\}")
_OUR_TEMPLATES = Path(__file__).parent / "templates"
_ASKED_KEY = re.compile(r'"(\w+)" in config_keys')
_OUR_VALUES = ("messages", "tools", "add_generation_prompt")
_JINJA = re.compile(r"\{[{%]")
# Elsewhere these are options of the renderer, so as mere values they would be silently ignored.
_RENDERER_OPTIONS = ("chat_template", "continue_final_message", "tokenize")
_OPENAIS_IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
_AS_JSON = json.JSONEncoder(ensure_ascii=False).encode  # json.dumps would build one each time
_TRIAL_TOOL = Tool("trial", "A trial.", {"type": "object", "properties": {}, "required": []})


class TemplateSources(NamedTuple):
    """Of a model's named templates, those that transformers picks by itself."""

    default: str | None = None
    tool_use: str | None = None  # for chats with tools


class ChatTemplate:
    """A compiled chat template, with the same names and filters as transformers offers."""

    def __init__(
        self,
        source: str,
        named_tokens: Mapping[str, str],
        *,
        needs_tools: bool = False,
        has_kimis_tokenizer: bool = False,
    ) -> None:
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.loader = FileSystemLoader(_OUR_TEMPLATES)  # which share macros
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": _strftime_now, **named_tokens}
        names["harmony_tools"] = harmony_tools
        self.source, self.needs_tools = source, needs_tools
        self._wants_typescript = has_kimis_tokenizer and "tools_ts_str" in source
        self._trial_tools = [_TRIAL_TOOL.definition] if needs_tools else None
        self._reserved = {
            *_OUR_VALUES,
            *_RENDERER_OPTIONS,
            *names,
            *environment.globals,
        }
        try:
            source = _GENERATION_TAG.sub(
                lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source
            )
            source = _SEARCH_IS_OVER.sub(r"\g<0>{%- break -%}", source)
            self._template = environment.from_string(source, globals=names)
            self._render([{"role": "user", "content": "Hello"}], self._trial_tools, True, {})
        except InvalidRequestError:
            pass  # it works, and wants another kind of chat
        except Exception as error:  # a template can raise anything
            raise StartupError(f"The model's chat template is broken: {error}") from None

    def check_names(self, values: Mapping[str, Any]) -> None:
        if reserved := self._reserved.intersection(values):
            raise InvalidRequestError("chat_template_kwargs", f"{min(reserved)} is a reserved name")

    def render(
        self, messages: Objects, tools: Objects | None, opens_reply: bool, values: Mapping[str, Any]
    ) -> str:
        self.check_names(values)
        try:
            return self._render(messages, tools, opens_reply, values)
        except InvalidRequestError:
            raise
        except Exception as error:
            _refuse(error)

    def tried(self, messages: Objects, tools: Objects | None = None) -> str | None:
        """Return their prompt, or None if the template refuses them."""
        try:
            return self.render(messages, tools or self._trial_tools, True, {})
        except InvalidRequestError:
            return None

    def _render(
        self, messages: Objects, tools: Objects | None, opens_reply: bool, values: Mapping[str, Any]
    ) -> str:
        ours = dict(zip(_OUR_VALUES, (messages, tools, opens_reply), strict=True))
        if tools and self._wants_typescript:
            values = {"tools_ts_str": kimi_tools(tools), **values}
        return self._template.render({"documents": None, **values, **ours})


def given_template(settings: Settings) -> str | None:
    """Return the text of --chat-template, which may name a file."""
    if (given := settings.chat_template) is None or _JINJA.search(given):
        return given
    if not _JINJA.search(source := _read(Path(given).expanduser())):
        raise StartupError(f"The chat template {given} holds no Jinja.")
    # Blanks that an editor left after the last block would end every prompt.
    return source.rstrip() if source.rstrip().endswith("%}") else source


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (BOM_UTF16_LE, BOM_UTF16_BE) else "utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read the chat template {path}: {error}") from None


def read_templates(folder: Path) -> TemplateSources:
    """Read a model's templates. As in transformers, .jinja files win over the JSON files."""
    paths = folder / "chat_template.jinja", folder / "additional_chat_templates/tool_use.jinja"
    default, tool_use = (_read(path) if path.exists() else None for path in paths)
    if default is not None:
        return TemplateSources(_or_harmony(default), tool_use)
    given = read_optional_json(folder / "tokenizer_config.json").get("chat_template")
    given = given or read_optional_json(folder / "chat_template.json").get("chat_template")
    if isinstance(given, list):
        given = {entry["name"]: entry["template"] for entry in given}
    named = given if isinstance(given, dict) else {"default": given}
    default = _or_harmony(named.get("default") or "") or _our_template(folder)
    return TemplateSources(default, tool_use or named.get("tool_use"))


def _our_template(folder: Path) -> str | None:
    """Our own template, for a family that is published without one.

    To tell a family's releases apart, it may ask whether a key is among the `config_keys`.
    """
    config = read_optional_json(folder / "config.json")
    family = families().get(architecture_of(config))
    if family is None or family.chat_template is None:
        return None
    source = _read(_OUR_TEMPLATES / family.chat_template)
    present = [key for key in _ASKED_KEY.findall(source) if key in config]
    return f"{{% set config_keys = {present} %}}{source}"


def _or_harmony(source: str) -> str:
    """Ours in place of OpenAI's template, which drops calls and messages, and escapes results."""
    is_openais = is_harmony(source) and _OPENAIS_IDENTITY in source
    return _read(_OUR_TEMPLATES / "harmony.jinja") if is_openais else source


def _refuse(reason: object) -> NoReturn:
    raise InvalidRequestError("messages", f"the model's chat template refuses them: {reason}")


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter. Unlike Jinja's own, it escapes no HTML and keeps the keys' order."""
    if not ensure_ascii and not options:
        return _AS_JSON(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
