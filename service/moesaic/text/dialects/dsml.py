"""The format of DeepSeek-V3.2 and V4, in which each argument's tag says whether it is a string."""

import re
from collections.abc import Iterable, Sequence
from functools import partial

from moesaic.text.calls.arguments import ArgumentWriter, arguments_grammar, is_quoted
from moesaic.text.calls.cursor import Cursor, Emit, Reading, discard
from moesaic.text.calls.format import NAME, BlockFormat, Calls
from moesaic.text.calls.history import in_call_order, renumbered
from moesaic.text.calls.json_arguments import read_arguments
from moesaic.text.calls.shapes import Shape
from moesaic.text.calls.values import from_json, spelt
from moesaic.text.chats import TOOL_NAME, Message, Tool, ToolCall
from moesaic.text.grammar.lark import Lark, literal, one_of
from moesaic.text.grammar.schemas import standing_alone
from moesaic.text.tokenizer import DSML

_CALL, _END_CALL = f'<{DSML}invoke name="', f"</{DSML}invoke>"
_ARGUMENT, _END_ARGUMENT = f'<{DSML}parameter name="', f"</{DSML}parameter>"
_AS_TEXT, _AS_JSON = '" string="true">', '" string="false">'
_QUOTED = re.compile(r'[^"<\n]*')


class Dsml(BlockFormat):
    block = "function_calls"  # the name of the tags around all the calls
    call_opener = bare_opener = _CALL
    call_closer = _END_CALL
    inner_tags = (DSML,)
    after_text, after_reasoning = "\n\n", ""

    def __init__(self) -> None:
        self.openers, self.closer = (f"<{DSML}{self.block}>",), f"</{DSML}{self.block}>"
        self._next_tags = _ARGUMENT, _END_CALL, _CALL, self.closer
        early_ends = (gap + tag for tag in self._next_tags for gap in ("\n", ""))
        self._value_ends = _END_ARGUMENT, *early_ends

    def opening(self, lark: Lark) -> str:
        # The model was trained to write the blank line even after no text.
        return one_of(lark.tag(gap + self.openers[0]) for gap in (self.after_text, ""))

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        any_text = lark.text_through(_END_ARGUMENT, lark.text_without([DSML], bare_objects=True))
        options = one_of(
            literal(f'{tool.name}">')
            + f" {arguments_grammar(tool, partial(_argument_grammar, lark, tool, any_text))}"
            for tool in tools
        )
        # A call without arguments has an empty line in their place.
        end = one_of(lark.tag(blank + _END_CALL) for blank in ("\n", "\n\n"))
        call = lark.rule(" ".join([lark.tag("\n" + _CALL), options, end]))
        return call + "+" * parallel + " " + lark.tag("\n" + self.closer)

    def write(self, calls: Sequence[ToolCall]) -> str:
        lines = [self.openers[0]]
        for call in calls:
            arguments = (_ARGUMENT + key + _written(each) for key, each in call.arguments.items())
            lines += [f'{_CALL}{call.name}">', "\n".join(arguments), _END_CALL]
        return "\n".join([*lines, self.closer])

    def _read_call(self, calls: Calls) -> Reading[bool]:
        cursor, out = calls.cursor, calls.out
        name = yield from cursor.run(_QUOTED)
        if not TOOL_NAME.fullmatch(name) or not (yield from cursor.take('">')):
            return False
        follows = yield from cursor.next_of("<", "{")
        if follows is None:
            return False
        out.begin_call(name)
        yield from cursor.skip_space()
        shape = calls.shape_of(name)
        if follows == "{":  # without a grammar, the model may write that in place of the tags
            is_whole = yield from read_arguments(cursor, out.add_arguments, shape)
        else:
            is_whole = yield from self._read_tags(cursor, ArgumentWriter(out.add_arguments, shape))
        if is_whole:
            out.end_call()
        return True

    def _read_tags(self, cursor: Cursor, arguments: ArgumentWriter) -> Reading[bool]:
        """Read a call's tagged arguments, and return whether they were complete."""
        while (tag := (yield from cursor.until(self._next_tags, discard))) == _ARGUMENT:
            key = yield from cursor.run(_QUOTED)
            is_json = '"false"' in (yield from cursor.run(NAME))
            yield from cursor.take(">")
            if not is_json and arguments.shape_of(key).takes_any_text:
                if not (yield from arguments.stream(key, partial(self._read_value, cursor))):
                    return False
                continue
            pieces: list[str] = []
            if is_json:
                yield from cursor.json_value(pieces.append)  # in whose strings a tag ends nothing
            is_whole = yield from self._read_value(cursor, pieces.append)
            text = "".join(pieces)
            arguments.add(key, from_json(text.strip()) if is_json else text)
            if not is_whole:
                return False
        return arguments.close(cursor, tag)

    def _read_value(self, cursor: Cursor, emit: Emit) -> Reading[bool]:
        """Read a value, and return whether it ended: at its closing tag, or at the next tag."""
        end = yield from cursor.until(self._value_ends, emit)
        if end not in (None, _END_ARGUMENT):
            cursor.put_back(end or "")
        return end is not None


class DsmlV4(Dsml):
    block = "tool_calls"

    def fitted(self, messages: Sequence[Message]) -> Iterable[Message]:
        return in_call_order(renumbered(messages))


def _argument_grammar(lark: Lark, tool: Tool, any_text: str, key: str | None, shape: Shape) -> str:
    name = r'/[^"<>\n]+/' if key is None else literal(key)
    value = _value_grammar(lark, tool, any_text, shape)
    return lark.rule(" ".join([lark.tag("\n" + _ARGUMENT), name, value]))


def _value_grammar(lark: Lark, tool: Tool, any_text: str, shape: Shape) -> str:
    if shape.values:
        # Ended as free text is, which another branch of a union may have here.
        return one_of(
            f"{literal(_kind(each))} {lark.text_through(_END_ARGUMENT, literal(spelt(each)))}"
            for each in shape.values
        )
    as_text, end = f"{literal(_AS_TEXT)} {any_text}", lark.tag(_END_ARGUMENT)
    may_be_text = shape.takes_any_text and not is_quoted(tool, shape)
    if may_be_text and shape.types == {"string"}:
        return as_text
    alone = standing_alone(shape.schema, tool.parameters or {})
    value = lark.json(alone, strict=tool.strict)
    as_json = f"{literal(_AS_JSON)} {value} {end}"
    return one_of([as_text, as_json]) if may_be_text else as_json


def _written(value: object) -> str:
    return _kind(value) + spelt(value) + _END_ARGUMENT


def _kind(value: object) -> str:
    return _AS_TEXT if isinstance(value, str) else _AS_JSON
