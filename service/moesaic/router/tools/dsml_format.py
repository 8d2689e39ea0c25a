"""DeepSeek-V3.2's format, in which each argument has a tag that says whether it is a string."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from moesaic.router.chats import TOOL_NAME, Tool, ToolCall
from moesaic.router.tools.arguments import arguments_grammar, is_quoted, json_string, spelt
from moesaic.router.tools.cursor import Cursor, Emit, Reading, discard
from moesaic.router.tools.format import BlockFormat, Calls
from moesaic.router.tools.lark import Lark, literal, one_of
from moesaic.router.tools.schemas import branches, listed_values, standing_alone, types_of
from moesaic.weights.tokenizer import DSML

_CALLS, _END_CALLS = f"<{DSML}function_calls>", f"</{DSML}function_calls>"
_CALL, _END_CALL = f'<{DSML}invoke name="', f"</{DSML}invoke>"
_ARGUMENT, _END_ARGUMENT = f'<{DSML}parameter name="', f"</{DSML}parameter>"
_AS_TEXT, _AS_JSON = '" string="true">', '" string="false">'


class Dsml(BlockFormat):
    openers = (_CALLS,)
    call_opener, closer = _CALL, _END_CALLS
    inner_tags = (DSML,)
    after_text, after_reasoning = "\n\n", ""

    def opening(self, lark: Lark) -> str:
        # The model was trained to write the blank line even after no text.
        return one_of([lark.tag(self.after_text + _CALLS), lark.tag(_CALLS)])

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
        return call + "+" * parallel + " " + lark.tag("\n" + _END_CALLS)

    def write(self, calls: Sequence[ToolCall]) -> str:
        lines = [_CALLS]
        for call in calls:
            arguments = (_ARGUMENT + key + _written(each) for key, each in call.arguments.items())
            lines += [f'{_CALL}{call.name}">', "\n".join(arguments), _END_CALL]
        return "\n".join([*lines, _END_CALLS])

    def _read_call(self, calls: Calls) -> Reading[bool]:
        cursor, out = calls.cursor, calls.out
        name, end = yield from cursor.collect('">', "\n")
        if end != '">' or not TOOL_NAME.fullmatch(name):
            return False
        out.begin_call(name)
        yield from cursor.skip_space()
        # Without a grammar, the model may write one JSON object in place of the tags.
        read = Cursor.json_value if (yield from cursor.sees("{")) else _read_arguments
        if (yield from read(cursor, out.add_arguments)):
            out.end_call()
        return True


def _read_arguments(cursor: Cursor, emit: Emit) -> Reading[bool]:
    """Return whether they were complete."""
    emit("{")
    separator, tags = "", (_ARGUMENT, _END_CALL, _CALL, _END_CALLS)
    while (tag := (yield from cursor.until(tags, discard))) == _ARGUMENT:
        key, kind = yield from cursor.collect(_AS_TEXT, _AS_JSON, '">')
        emit(f"{separator}{json_string(key)}: ")
        separator = ", "
        yield from (_read_json if kind == _AS_JSON else _read_text)(cursor, emit)
    if tag is None:
        return False
    emit("}")
    if tag != _END_CALL:  # the model forgot that, and the block needs this one
        cursor.unread = tag + cursor.unread
    return True


def _read_text(cursor: Cursor, emit: Emit) -> Reading[None]:
    emit('"')
    if (yield from cursor.until([_END_ARGUMENT], lambda text: emit(json_string(text)[1:-1]))):
        emit('"')


def _read_json(cursor: Cursor, emit: Emit) -> Reading[None]:
    """What turns out not to be JSON becomes a string."""
    pieces: list[str] = []
    yield from cursor.json_value(pieces.append)  # in whose strings a tag ends nothing
    yield from cursor.until([_END_ARGUMENT], pieces.append)
    text = "".join(pieces).strip()
    try:
        json.dumps(json.loads(text), allow_nan=False)
    except (ValueError, RecursionError):
        text = json_string(text)
    emit(text)


def _argument_grammar(lark: Lark, tool: Tool, any_text: str, key: str | None, schema: Any) -> str:
    name = r'/[^"<>\n]+/' if key is None else literal(key)
    value = _value_grammar(lark, tool, any_text, schema)
    return lark.rule(" ".join([lark.tag("\n" + _ARGUMENT), name, value]))


def _value_grammar(lark: Lark, tool: Tool, any_text: str, schema: Any) -> str:
    options, end = branches(schema, tool.parameters), lark.tag(_END_ARGUMENT)
    if (values := listed_values(options)) is not None:
        return one_of(lark.tag(_written(each)) for each in values)
    types, as_text = types_of(options), f"{literal(_AS_TEXT)} {any_text}"
    may_be_text = "string" in types and not is_quoted(tool, options)
    if may_be_text and types == {"string"}:
        return as_text
    alone = standing_alone(schema, tool.parameters or {}) if isinstance(schema, dict) else {}
    value = lark.json(alone, strict=tool.strict)
    as_json = f"{literal(_AS_JSON)} {value} {end}"
    return one_of([as_text, as_json]) if may_be_text else as_json


def _written(value: object) -> str:
    return (_AS_TEXT if isinstance(value, str) else _AS_JSON) + spelt(value) + _END_ARGUMENT
