"""The formats in which a call is a JSON object with a name and arguments."""

import json
import re
from collections.abc import Sequence

from moesaic.text.calls.cursor import Reading, discard
from moesaic.text.calls.format import Calls, TaggedFormat, ToolFormat, arguments_schema
from moesaic.text.calls.json_arguments import read_arguments
from moesaic.text.calls.values import from_json, to_json, within
from moesaic.text.chats import Tool, ToolCall
from moesaic.text.grammar.lark import Lark, literal, one_of

# The usual order, in which the arguments can be passed on as they come.
_HEAD = re.compile(
    r'\{ "name" : "([^"\\{}]{1,256})" , "(?:arguments|parameters)" : (?=\{)'.replace(
        " ", r"\s{0,32}"
    )
)
_PAST_THE_HEAD = re.compile(r"(?s)\{.*?[{}]|.{512}")
_ARGUMENT_KEYS = "arguments", "parameters"
_NAMED = re.compile(r'\n?\[?\{"name": ?"([^"]{1,256})"')
_PAST_THE_NAME = re.compile(r'(?s)(?:[^"]*"){4}|.{272}')


class Hermes(TaggedFormat):
    """JSON between <tool_call> tags, as Qwen2.5 and Qwen3 write it."""

    bare_opener = '{"name"'

    def read_bare(self, calls: Calls) -> Reading[bool]:
        """Read a call that lacks its opener. Without the closer too, it is only JSON."""
        is_call = yield from _read_bare_objects(calls)
        return is_call and (yield from calls.cursor.skip(self.closer))

    def bare_signs(self) -> tuple[str, ...]:
        return (self.closer,)

    def _read_calls(self, calls: Calls) -> Reading[bool]:
        return read_objects(calls)

    def _call_grammar(self, lark: Lark, tools: Sequence[Tool]) -> str:
        return _object_grammar(lark, tools, "arguments") + " " + literal("\n")

    def _write_call(self, call: ToolCall) -> str:
        return _write_object(call, "arguments")


class Untagged(ToolFormat):
    """A format with no closing tag: only the end of its JSON closes a call."""

    def read_bare(self, calls: Calls) -> Reading[bool]:
        """Read a call that lacks its opener, which must begin a line and end the reply.

        With a strict tool there is none, since no grammar could enforce its schema.
        """
        if any(tool.strict for tool in calls.tools.values()):
            return False
        is_call = yield from _read_bare_objects(calls)
        return is_call and (yield from calls.cursor.next_of()) == ""

    def bare_signs(self) -> tuple[str, ...]:
        return ()


class Granite(Untagged):
    """Granite's format: one list of all the calls. The model may use either opener."""

    openers = ("<|tool_call|>", "<tool_call>")
    bare_opener, closer = '\n[{"name"', "}]"

    def read(self, calls: Calls) -> Reading[None]:
        yield from calls.cursor.skip(*self.openers)
        if (yield from read_objects(calls)) and calls.parallel:
            yield from calls.cursor.skip(TaggedFormat.closer)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        return list_grammar(lark, tools, parallel=parallel)

    def write(self, calls: Sequence[ToolCall]) -> str:
        return self.openers[0] + write_list(calls)


class Llama3(Untagged):
    """Llama 3's format: bare JSON objects, so only one that names a tool is a call."""

    openers = ("<|python_tag|>",)
    bare_opener, closer = '\n{"name"', "}}"
    needs_opener = False

    def read(self, calls: Calls) -> Reading[None]:
        yield from calls.cursor.skip(*self.openers)
        yield from read_objects(calls, known_only=True)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        call = _object_grammar(lark, tools, "parameters")
        return call + f' ("; " {call})*' * parallel

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "; ".join(_write_object(call, "parameters") for call in calls)


def read_objects(calls: Calls, *, known_only: bool = False) -> Reading[bool]:
    """Read one call or several, in a list or not. Return whether any began."""
    cursor, found = calls.cursor, False
    in_a_list = yield from cursor.take_after_space("[")
    while (yield from _read_object(calls, known_only=known_only)):
        cursor.mark_used()
        if not calls.parallel:
            return True
        found = True
        yield from cursor.skip("}", ",", ";")
    if found and in_a_list:
        yield from cursor.skip("]")
    return found


def _read_bare_objects(calls: Calls) -> Reading[bool]:
    """Read calls if a tool's name comes first. Other JSON is held up for only a few tokens."""
    named = yield from calls.cursor.look(_NAMED, _PAST_THE_NAME)
    if named is None or named[1] not in calls.tools:
        return False
    return (yield from read_objects(calls, known_only=True))


def _read_object(calls: Calls, *, known_only: bool) -> Reading[bool]:
    cursor, out = calls.cursor, calls.out
    if not (yield from cursor.next_of("{")):
        return False
    yield from cursor.skip_space()
    if (yield from cursor.sees("{{")):  # as the example in Qwen2.5's first template has it
        yield from cursor.take("{")
    head = yield from cursor.look(_HEAD, _PAST_THE_HEAD)
    if head and (head[1] in calls.tools or not known_only):
        yield from cursor.take(head[0])
        out.begin_call(head[1])
        if (yield from read_arguments(cursor, out.add_arguments, calls.shape_of(head[1]))):
            out.end_call()
            yield from cursor.json_value(discard, depth=1)
        return True
    pieces: list[str] = []
    yield from cursor.json_value(pieces.append)
    if not isinstance(call := from_json("".join(pieces)), dict):
        return False
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = from_json(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        return False
    if known_only and (name not in calls.tools or call.keys().isdisjoint(_ARGUMENT_KEYS)):
        return False
    out.add_call(name, to_json(within(arguments, calls.shape_of(name))))
    return True


def list_grammar(lark: Lark, tools: Sequence[Tool], *, parallel: bool, last: str = "") -> str:
    """The grammar of a list of calls. `last` is that of what follows each one's arguments."""
    call = _object_grammar(lark, tools, "arguments", last)
    return f'"[" {call}' + f' (", " {call})*' * parallel + ' "]"'


def write_list(calls: Sequence[ToolCall]) -> str:
    return f"[{', '.join(_write_object(call, 'arguments') for call in calls)}]"


def _object_grammar(lark: Lark, tools: Sequence[Tool], key: str, last: str = "") -> str:
    options = (
        literal(f'{{"name": "{tool.name}", "{key}": ')
        + f' {lark.json(arguments_schema(tool), strict=tool.strict)} {last} "}}"'
        for tool in tools
    )
    return lark.rule(one_of(options))


def _write_object(call: ToolCall, key: str) -> str:
    return json.dumps({"name": call.name, key: call.arguments}, ensure_ascii=False)
