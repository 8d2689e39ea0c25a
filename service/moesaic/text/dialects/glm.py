"""The format of GLM-4.5 and later: a name, then a tag for each key and one for each value."""

from collections.abc import Iterable, Sequence
from functools import partial

from moesaic.text.calls.arguments import ArgumentWriter, ValueEnd, arguments_grammar
from moesaic.text.calls.cursor import Cursor, Reading, discard
from moesaic.text.calls.format import NAME, Calls, TaggedFormat
from moesaic.text.calls.history import in_call_order, renumbered
from moesaic.text.calls.shapes import Shape
from moesaic.text.calls.values import spelt
from moesaic.text.chats import TOOL_NAME, Message, Tool, ToolCall
from moesaic.text.dialects.json_calls import read_objects
from moesaic.text.grammar.lark import Lark, literal, one_of

KEY, END_KEY, VALUE, _END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_CLOSER = TaggedFormat.closer
_NEXT_TAGS = KEY, _CLOSER, *TaggedFormat.openers
_VALUE_END = ValueEnd(_END_VALUE, _NEXT_TAGS, _CLOSER)


class Glm47(TaggedFormat):
    """The format of GLM-4.7 and GLM-5."""

    inner_tags = (KEY, END_KEY, VALUE, _END_VALUE, _CLOSER)
    padding = between_calls = after_text = after_reasoning = ""
    gap = ""  # after the name, each key and each value

    def fitted(self, messages: Sequence[Message]) -> Iterable[Message]:
        return in_call_order(renumbered(messages))

    def _read_calls(self, calls: Calls) -> Reading[bool]:
        cursor, out = calls.cursor, calls.out
        if (yield from cursor.next_of("{")):
            return (yield from read_objects(calls))
        yield from cursor.skip_space()
        if not TOOL_NAME.fullmatch(name := (yield from cursor.run(NAME)).strip()):
            return False
        follows = yield from cursor.next_of(KEY, _CLOSER)
        if not follows and not (follows == "" and cursor.turn_ended and name in calls.tools):
            return False
        out.begin_call(name)
        arguments = ArgumentWriter(out.add_arguments, calls.shape_of(name))
        if (yield from _read_tags(cursor, arguments, calls.tools.get(name, Tool(name)))):
            out.end_call()
        cursor.mark_used()
        return True

    def _call_grammar(self, lark: Lark, tools: Sequence[Tool]) -> str:
        gap = literal(self.gap)

        def argument(tool: Tool, key: str | None, shape: Shape) -> str:
            name = r"/[^<>\s][^<>\n]*/" if key is None else literal(key)
            head = f"{lark.tag(KEY)} {name} {lark.tag(END_KEY)} {gap} {lark.tag(VALUE)}"
            return lark.rule(f"{head} {_VALUE_END.grammar(lark, tool, shape)} {gap}")

        return one_of(
            f"{literal(tool.name + self.gap)} {arguments_grammar(tool, partial(argument, tool))}"
            for tool in tools
        )

    def _write_call(self, call: ToolCall) -> str:
        gap = self.gap
        arguments = (
            f"{KEY}{key}{END_KEY}{gap}{VALUE}{spelt(value)}{_END_VALUE}{gap}"
            for key, value in call.arguments.items()
        )
        return call.name + gap + "".join(arguments)


class Glm45(Glm47):
    """The format of GLM-4.5 and 4.6, in which every tag begins a line."""

    gap = between_calls = after_text = after_reasoning = before_reply = "\n"


def _read_tags(cursor: Cursor, arguments: ArgumentWriter, tool: Tool) -> Reading[bool]:
    """Read a call's tagged arguments, and return whether they were complete."""
    while (tag := (yield from cursor.until(_NEXT_TAGS, discard))) == KEY:
        key, end = yield from cursor.collect(END_KEY, VALUE)
        if end is None:
            return False
        if end == END_KEY:
            yield from cursor.take_after_space(VALUE)
        if not (yield from _VALUE_END.read_argument(cursor, arguments, key.strip(), tool)):
            return False
    return arguments.close(cursor, tag)
