"""MiniMax-M2's format, in which each argument has a tag, and only the schema tells its type."""

from collections.abc import Iterable, Sequence
from functools import partial

from moesaic.text.calls.arguments import ArgumentWriter, ValueEnd, arguments_grammar
from moesaic.text.calls.cursor import Reading, discard
from moesaic.text.calls.format import BlockFormat, Calls, read_tag_name
from moesaic.text.calls.history import in_call_order, renumbered
from moesaic.text.calls.shapes import Shape
from moesaic.text.calls.values import spelt
from moesaic.text.chats import TOOL_NAME, Message, Tool, ToolCall
from moesaic.text.grammar.lark import Lark, literal, one_of

CALLS, _END_CALLS = "<minimax:tool_call>", "</minimax:tool_call>"
_CALL, _END_CALL = "<invoke name=", "</invoke>"
_ARGUMENT, _END_ARGUMENT = "<parameter name=", "</parameter>"
_NEXT_TAGS = _ARGUMENT, _END_CALL, _CALL, _END_CALLS
_VALUE_END = ValueEnd(_END_ARGUMENT, _NEXT_TAGS, _END_CALLS, gap="\n")


class MiniMaxM2(BlockFormat):
    openers, closer = (CALLS,), _END_CALLS
    call_opener = bare_opener = _CALL
    call_closer = _END_CALL
    inner_tags = (_END_CALLS,)

    def fitted(self, messages: Sequence[Message]) -> Iterable[Message]:
        return in_call_order(renumbered(messages))

    def opening(self, lark: Lark) -> str:
        # The model was trained to begin a new line even after no text.
        return f"{literal(self.after_text)}? {lark.tag(CALLS)}"

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        def argument(tool: Tool, key: str | None, shape: Shape) -> str:
            any_key = rf'/{_ARGUMENT}"[^"<>\n]+">/'
            tag = any_key if key is None else literal(f'{_ARGUMENT}"{key}">')
            return lark.rule(f"{tag} {_VALUE_END.grammar(lark, tool, shape)}")

        options = one_of(
            literal(f'{_CALL}"{tool.name}">\n')
            + f" {arguments_grammar(tool, partial(argument, tool))}"
            for tool in tools
        )
        call = lark.rule(options + " " + literal(_END_CALL + "\n"))
        return " ".join([literal("\n"), call + "+" * parallel, lark.tag(_END_CALLS)])

    def write(self, calls: Sequence[ToolCall]) -> str:
        lines = [CALLS]
        for call in calls:
            arguments = (
                f'{_ARGUMENT}"{key}">{spelt(value)}{_END_ARGUMENT}'
                for key, value in call.arguments.items()
            )
            lines += [f'{_CALL}"{call.name}">', *arguments, _END_CALL]
        return "\n".join([*lines, _END_CALLS])

    def _read_call(self, calls: Calls) -> Reading[bool]:
        cursor, out = calls.cursor, calls.out
        name = yield from read_tag_name(cursor)
        if not TOOL_NAME.fullmatch(name) or not (yield from cursor.next_of(*_NEXT_TAGS)):
            return False
        out.begin_call(name)
        arguments = ArgumentWriter(out.add_arguments, calls.shape_of(name))
        tool = calls.tools.get(name, Tool(name))
        while (tag := (yield from cursor.until(_NEXT_TAGS, discard))) == _ARGUMENT:
            key = yield from read_tag_name(cursor)
            if key and not (yield from _VALUE_END.read_argument(cursor, arguments, key, tool)):
                return True
        if arguments.close(cursor, tag):
            out.end_call()
        return True
