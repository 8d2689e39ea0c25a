"""Gemma 4's format: call:NAME{key:value}, with bare keys, and a token for a string's quotes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from moesaic.text.calls.arguments import ArgumentWriter, ValueEnd
from moesaic.text.calls.cursor import Cursor, Reading
from moesaic.text.calls.format import BARE_NAME, Calls, TaggedFormat
from moesaic.text.calls.history import in_call_order, renumbered
from moesaic.text.calls.reasoning import ThinkTags
from moesaic.text.calls.values import from_json
from moesaic.text.chats import TOOL_NAME, Message, Tool, ToolCall
from moesaic.text.dialects.gemma_values import QUOTE, ValueGrammars, written
from moesaic.text.grammar.lark import Lark, literal, one_of
from moesaic.text.json_values import MAX_JSON_DEPTH

OPENER, _CLOSER, _CALL = "<|tool_call>", "<tool_call|>", "call:"
_STRING_END = ValueEnd(QUOTE, (",", "}", "]", _CLOSER), _CLOSER)
_BETWEEN, _KEY = re.compile(r"[\s,]*"), re.compile(r"[^:<{}]*")
_WORD = re.compile(r'[^<{}\[\]",]*')
_MORE_OF_A_KEY = re.compile(r":[A-Za-z_][\w.-]{0,64}(?=:[^/])")
_PAST_MORE_OF_A_KEY = re.compile(r"(?s)[^:]|:[\w.-]*(?:[^\w.:-]|:.)|.{68}")
_BROKEN_OFF: Any = object()

THINK = ThinkTags(
    "<|channel>",
    "thought\n",
    "<channel|>",
    anywhere=True,
    allowed=lambda prompt: "<|think|>" in prompt,
)


class Gemma4(TaggedFormat):
    openers, closer, bare_opener = (OPENER,), _CLOSER, _CALL
    inner_tags = (QUOTE, _CLOSER)
    only_tokens = True
    padding = between_calls = after_text = after_reasoning = ""

    def fitted(self, messages: Sequence[Message]) -> Iterator[Message]:
        fitted = list(in_call_order(renumbered(messages)))
        last = max((n for n, each in enumerate(fitted) if each.role != "tool"), default=0)
        takes_results = False
        for number, message in enumerate(fitted):
            if message.role != "tool":
                takes_results = bool(message.tool_calls)
            if message.role == "tool" and not takes_results:  # the template would drop it
                yield Message("user", message.content)
            elif number == last < len(fitted) - 1 and message.tool_calls and message.content:
                # The template would put the text after the results, and end the model's turn.
                yield replace(message, tool_calls=())
                yield Message("assistant", "", tool_calls=message.tool_calls)
            else:
                yield message

    def read_bare(self, calls: Calls) -> Reading[bool]:
        """Read a call that lacks its opener. No grammar could hold a strict one to its schema."""
        if any(tool.strict for tool in calls.tools.values()):
            return False
        if not (yield from self._read_calls(calls)):
            return False
        closed = yield from calls.cursor.skip(_CLOSER)
        return closed or (yield from calls.cursor.next_of(OPENER)) is not None

    def bare_signs(self) -> tuple[str, ...]:
        return ()

    def _read_calls(self, calls: Calls) -> Reading[bool]:
        cursor, out, found = calls.cursor, calls.out, False
        while (yield from cursor.skip(_CALL)):
            name = yield from cursor.run(BARE_NAME)
            if not TOOL_NAME.fullmatch(name) or not (yield from cursor.take("{")):
                break
            out.begin_call(name)
            arguments = ArgumentWriter(out.add_arguments, calls.shape_of(name))
            if (yield from _read_arguments(cursor, arguments)):
                out.end_call()
            cursor.mark_used()
            if not calls.parallel:
                return True
            found = True
            yield from cursor.skip("}")
        return found

    def _call_grammar(self, lark: Lark, tools: Sequence[Tool]) -> str:
        return one_of(
            f"{literal(_CALL + tool.name)} {ValueGrammars(lark, tool).arguments()}"
            for tool in tools
        )

    def _write_call(self, call: ToolCall) -> str:
        return _CALL + call.name + written(dict(call.arguments))


def _read_arguments(cursor: Cursor, arguments: ArgumentWriter) -> Reading[bool]:
    """Read from after the opening brace. Return whether they were complete."""
    while (key := (yield from _read_key(cursor))) is not None:
        if arguments.shape_of(key).takes_any_text and (yield from cursor.take(QUOTE)):
            if not (yield from arguments.stream(key, partial(_STRING_END.read, cursor))):
                return False
        elif (value := (yield from _read_value(cursor, 1))) is _BROKEN_OFF:
            return False
        else:
            arguments.add(key, value)
    # The model may forget the last brace.
    is_closed = (yield from cursor.take("}")) or (yield from cursor.sees(_CLOSER))
    return (is_closed or not cursor.unread) and arguments.close(cursor, "" if is_closed else None)


def _read_key(cursor: Cursor) -> Reading[str | None]:
    """Read up to a member's value. Return None if no member follows."""
    yield from cursor.run(_BETWEEN)
    if (yield from cursor.take(QUOTE)):
        key, _ = yield from cursor.collect(QUOTE)
    elif cursor.unread.startswith('"'):
        key = str((yield from _read_json_string(cursor)))
    elif key := (yield from cursor.run(_KEY)).strip():
        # A key may hold colons, as xml:lang does.
        while more := (yield from cursor.look(_MORE_OF_A_KEY, _PAST_MORE_OF_A_KEY)):
            yield from cursor.take(more[0])
            key += more[0]
    else:
        return None
    if not (yield from cursor.take_after_space(":")):
        return None
    yield from cursor.skip_space()
    return key


def _read_value(cursor: Cursor, depth: int) -> Reading[Any]:
    """Read a value in Gemma's syntax or in JSON, which grammars use for some."""
    if depth > MAX_JSON_DEPTH:
        return _BROKEN_OFF
    if (yield from cursor.take(QUOTE)):
        pieces: list[str] = []
        has_ended = yield from _STRING_END.read(cursor, pieces.append)
        return "".join(pieces) if has_ended else _BROKEN_OFF
    if cursor.unread.startswith('"'):
        return (yield from _read_json_string(cursor))
    if (yield from cursor.take("{")):
        members = {}
        while (key := (yield from _read_key(cursor))) is not None:
            members[key] = yield from _read_value(cursor, depth + 1)
            if members[key] is _BROKEN_OFF:
                return _BROKEN_OFF
        return members if (yield from cursor.take("}")) else _BROKEN_OFF
    if (yield from cursor.take("[")):
        items: list[Any] = []
        while True:
            yield from cursor.run(_BETWEEN)
            if (yield from cursor.take("]")):
                return items
            items.append((yield from _read_value(cursor, depth + 1)))
            if items[-1] is _BROKEN_OFF:
                return _BROKEN_OFF
    word = (yield from cursor.run(_WORD)).strip()
    return from_json(word) if word and (cursor.unread or cursor.turn_ended) else _BROKEN_OFF


def _read_json_string(cursor: Cursor) -> Reading[Any]:
    pieces: list[str] = []
    has_ended = yield from cursor.json_value(pieces.append)
    return from_json("".join(pieces)) if has_ended else _BROKEN_OFF
