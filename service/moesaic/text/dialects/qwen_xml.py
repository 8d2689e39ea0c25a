"""Qwen3.5's format, in which each argument has a tag, and only the schema tells its type."""

import re
from collections.abc import Sequence
from functools import partial

from moesaic.text.calls.arguments import ArgumentWriter, arguments_grammar, untyped_grammar
from moesaic.text.calls.cursor import Cursor, Emit, Reading, discard
from moesaic.text.calls.format import Calls, TaggedFormat, read_tag_name
from moesaic.text.calls.json_arguments import read_arguments
from moesaic.text.calls.shapes import Shape
from moesaic.text.calls.values import spelt
from moesaic.text.chats import TOOL_NAME, Tool, ToolCall
from moesaic.text.dialects.json_calls import read_objects
from moesaic.text.grammar.lark import Lark, literal, one_of

_FUNCTION, _END_FUNCTION, _ARGUMENT = "<function=", "</function>", "<parameter="
_END, _CLOSER = "\n</parameter>\n", TaggedFormat.closer
_NEXT_TAGS = _ARGUMENT, _END_FUNCTION, _CLOSER, _FUNCTION, *TaggedFormat.openers
# Where a value may end if no grammar holds the model to _END.
_LOOSE_ENDS = (
    *(gap + tag for tag in ("</parameter", _END_FUNCTION) for gap in ("\n", "")),
    *("\n" + _ARGUMENT, "\n" + _CLOSER),
)
_REST_OF_A_TAG = re.compile(r"[\w/]*")
_KEY, _PAST_THE_KEY = re.compile(r"([^<>\n]{1,256})>"), re.compile(r"[^<>\n]*[<>\n]|.{257}")


class Qwen3Coder(TaggedFormat):
    bare_opener = _FUNCTION

    def read_bare(self, calls: Calls) -> Reading[bool]:
        """Read a call that lacks its opener. With no closer, and text after, it is an example."""
        if not (yield from self._read_calls(calls)):
            return False
        closed = yield from calls.cursor.skip(_CLOSER)
        return closed or (yield from calls.cursor.next_of(*self.openers)) is not None

    def bare_grammar(self, lark: Lark, tools: Sequence[Tool], text: str) -> list[str]:
        rest = f"{_functions_grammar(lark, tools)} {lark.tag(_CLOSER)}"
        return [f"{lark.text_through(_FUNCTION, text)} {rest}"]

    def _read_calls(self, calls: Calls) -> Reading[bool]:
        cursor, found = calls.cursor, False
        if (yield from cursor.next_of("{")):  # as its forerunners were trained to
            return (yield from read_objects(calls))
        while (yield from cursor.skip(_FUNCTION)) and (yield from _read_function(calls)):
            cursor.mark_used()
            if not calls.parallel:
                return True
            found = True
            yield from cursor.skip(_END_FUNCTION)
        return found

    def _call_grammar(self, lark: Lark, tools: Sequence[Tool]) -> str:
        return f"{literal(_FUNCTION)} {_functions_grammar(lark, tools)}"

    def _write_call(self, call: ToolCall) -> str:
        arguments = "".join(
            f"{_ARGUMENT}{key}>\n{spelt(value)}{_END}" for key, value in call.arguments.items()
        )
        return f"{_FUNCTION}{call.name}>\n{arguments}{_END_FUNCTION}"


class Nemotron3(Qwen3Coder):
    """The same calls, with other line breaks around them."""

    after_reasoning = "\n"

    def opening(self, lark: Lark) -> str:
        return r'"\n"? ' + super().opening(lark)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        # The model ends the last call's line, which must not commit it to another call.
        return super().grammar(lark, tools, parallel=parallel) + r' "\n"?'


def _read_function(calls: Calls) -> Reading[bool]:
    """Read one call from its name on, and return whether it began."""
    cursor, out = calls.cursor, calls.out
    name = yield from read_tag_name(cursor)
    if not TOOL_NAME.fullmatch(name) or not (follows := (yield from cursor.next_of("<", "{"))):
        return False
    out.begin_call(name)
    shape = calls.shape_of(name)
    if follows == "{":
        yield from cursor.skip_space()
        is_whole = yield from read_arguments(cursor, out.add_arguments, shape)
    else:
        arguments = ArgumentWriter(out.add_arguments, shape)
        is_whole = yield from _read_tags(cursor, arguments, calls.tools.get(name, Tool(name)))
    if is_whole:
        out.end_call()
    return True


def _read_tags(cursor: Cursor, arguments: ArgumentWriter, tool: Tool) -> Reading[bool]:
    """Read a call's tagged arguments, and return whether they were complete."""
    read = partial(_read_value, cursor, arguments, tool)
    while (tag := (yield from cursor.until(_NEXT_TAGS, discard))) == _ARGUMENT:
        if not (key := (yield from read_tag_name(cursor))):
            continue
        yield from cursor.take("\n")
        if not (yield from arguments.read_untyped(key, tool, read)):
            return False
    return arguments.close(cursor, tag)


def _read_value(cursor: Cursor, arguments: ArgumentWriter, tool: Tool, emit: Emit) -> Reading[bool]:
    """Read a value, and return whether it ended. It may hold tags, so what follows one decides."""
    if tool.strict:
        return (yield from cursor.until([_END], emit)) is not None
    while end := (yield from cursor.until(_LOOSE_ENDS, emit)):
        if end.endswith("</parameter"):
            end += yield from cursor.run(_REST_OF_A_TAG)
            end += ">" * (yield from cursor.take(">"))
            if end + "\n" == _END and (yield from cursor.sees("\n")):
                return True
            if (yield from cursor.next_of(_ARGUMENT, _END_FUNCTION, _CLOSER)) is not None:
                return end.endswith(">") or bool(cursor.unread.strip())
        elif (yield from _belongs_to_the_call(cursor, end, arguments)):
            cursor.put_back(end)
            return True
        emit(end)
    return False


def _belongs_to_the_call(cursor: Cursor, tag: str, arguments: ArgumentWriter) -> Reading[bool]:
    """Whether the model forgot to close the value before this tag."""
    if tag.endswith(_ARGUMENT):
        key = yield from cursor.look(_KEY, _PAST_THE_KEY)
        return key is not None and arguments.awaits(key[1])
    follows = yield from cursor.next_of(*[_CLOSER] * tag.endswith(_END_FUNCTION))
    return cursor.turn_ended if follows == "" else follows is not None


def _functions_grammar(lark: Lark, tools: Sequence[Tool]) -> str:
    """The grammar of a call, from its name on."""

    def argument(tool: Tool, key: str | None, shape: Shape) -> str:
        tag = r"/<parameter=[^<>\n]+>\n/" if key is None else literal(f"{_ARGUMENT}{key}>\n")
        return lark.rule(f"{tag} {untyped_grammar(lark, tool, shape, _END)}")

    options = one_of(
        literal(f"{tool.name}>\n") + " " + arguments_grammar(tool, partial(argument, tool))
        for tool in tools
    )
    return lark.rule(options + " " + literal(_END_FUNCTION + "\n"))
