"""The formats in which a call is a JSON object with a name and arguments."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from moesaic.router.chats import Tool, ToolCall
from moesaic.router.tools.cursor import Reading, discard
from moesaic.router.tools.format import Calls, TaggedFormat, ToolFormat, arguments_schema
from moesaic.router.tools.lark import Lark, literal, one_of

# The usual order, in which the arguments can be passed on as they come.
_HEAD = re.compile(
    r'\{ "name" : "([^"\\{}]{1,256})" , "(?:arguments|parameters)" : (?=\{)'.replace(
        " ", r"\s{0,32}"
    )
)
_PAST_THE_HEAD = re.compile(r"(?s)\{.*?[{}]|.{512}")


class Hermes(TaggedFormat):
    """Qwen2.5 and Qwen3."""

    def _read_call(self, calls: Calls) -> Reading[bool]:
        return _read_object(calls)

    def _call_grammar(self, lark: Lark, tools: Sequence[Tool]) -> str:
        return _object_grammar(lark, tools, "arguments") + " " + literal("\n")

    def _write_call(self, call: ToolCall) -> str:
        return _write_object(call, "arguments")


class Granite(ToolFormat):
    """One list of all the calls. Its template asks for one opener, and the model may use either."""

    openers = ("<|tool_call|>", "<tool_call>")

    def read(self, calls: Calls) -> Reading[None]:
        yield from calls.cursor.take_after_space("[")
        yield from _read_objects(calls, ",")
        if calls.parallel:
            yield from calls.cursor.take_after_space("]")

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        call = _object_grammar(lark, tools, "arguments")
        return f'"[" {call}' + f' (", " {call})*' * parallel + ' "]"'

    def write(self, calls: Sequence[ToolCall]) -> str:
        return f"{self.openers[0]}[{', '.join(_write_object(call, 'arguments') for call in calls)}]"


class Llama3(ToolFormat):
    """Bare objects, so only one that names a tool is a call."""

    openers = ("<|python_tag|>",)
    needs_opener = False

    def read(self, calls: Calls) -> Reading[None]:
        return _read_objects(calls, ";", known_only=True)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        call = _object_grammar(lark, tools, "parameters")
        return call + f' ("; " {call})*' * parallel

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "; ".join(_write_object(call, "parameters") for call in calls)


def _read_objects(calls: Calls, separator: str, *, known_only: bool = False) -> Reading[None]:
    while True:
        yield from calls.cursor.skip_space()
        if not (yield from _read_object(calls, known_only=known_only)) or not calls.parallel:
            return
        if not (yield from calls.cursor.take_after_space(separator)):
            return


def _read_object(calls: Calls, *, known_only: bool = False) -> Reading[bool]:
    cursor, out = calls.cursor, calls.out
    if not (yield from cursor.sees("{")):
        return False
    head = yield from cursor.look(_HEAD, _PAST_THE_HEAD)
    if head and (head[1] in calls.tools or not known_only):
        yield from cursor.take(head[0])
        out.begin_call(head[1])
        if (yield from cursor.json_value(out.add_arguments)):
            out.end_call()
            yield from cursor.json_value(discard, depth=1)
        cursor.forget()
        return True
    pieces: list[str] = []
    yield from cursor.json_value(pieces.append)
    with suppress(ValueError, RecursionError):
        call = json.loads("".join(pieces))
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        named = isinstance(name, str) and (name in calls.tools or not known_only)
        if known_only and call.keys().isdisjoint(("arguments", "parameters")):
            return False
        if named and isinstance(arguments, dict):
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            (name + text).encode()  # an escape may have been half of a character
            out.begin_call(name)
            out.add_arguments(text)
            out.end_call()
            cursor.forget()
            return True
    return False


def _object_grammar(lark: Lark, tools: Sequence[Tool], key: str) -> str:
    options = (
        literal(f'{{"name": "{tool.name}", "{key}": ')
        + f' {lark.json(arguments_schema(tool), strict=tool.strict)} "}}"'
        for tool in tools
    )
    return lark.rule(one_of(options))


def _write_object(call: ToolCall, key: str) -> str:
    return json.dumps({"name": call.name, key: call.arguments}, ensure_ascii=False)
