"""Harmony, the format of gpt-oss. A reply is a row of messages, each on a channel."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from moesaic.text.calls.cursor import Cursor, Emit, Reading, discard
from moesaic.text.calls.format import CallSyntax, arguments_schema
from moesaic.text.calls.history import in_call_order, renumbered
from moesaic.text.calls.json_arguments import read_arguments
from moesaic.text.calls.layout import Layout
from moesaic.text.calls.parts import Parser, PartWriter
from moesaic.text.calls.reasoning import Thinking, ThinkTags
from moesaic.text.calls.shapes import Shape
from moesaic.text.calls.spelt_tags import SpeltTags
from moesaic.text.calls.values import to_json
from moesaic.text.chats import TOOL_NAME, Chat, Message, Tool, ToolCall
from moesaic.text.grammar.lark import ANY_TEXT, Lark, literal, one_of

START, CHANNEL, MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN, _CALL, _RETURN = "<|constrain|>", "<|call|>", "<|return|>"
_TAGS = START, CHANNEL, MESSAGE, _CONSTRAIN, _END, _CALL, _RETURN
_FUNCTIONS = "functions."
_NEXT = f"{_END}{START}assistant"
_ANALYSIS = f"analysis{MESSAGE}"

_HEADER_STARTS = START, CHANNEL, _CONSTRAIN, MESSAGE, "to="
_HEADER = re.compile(r"(?s)((?:(?!<\|end\|>).){0,512}?)<\|message\|>")
_PAST_THE_HEADER = re.compile(r"(?s).{0,512}?<\|(?:message|end)\|>|.{523}")
# What is left of a header where the model went straight on to the text.
_BROKEN_HEADER = re.compile(r"(<\|start\|>\w*)?(<\|channel\|>(analysis|commentary|final)?)? ?")
_RECIPIENT = re.compile(rf"\bto=({TOOL_NAME.pattern})")
_CHANNELS = re.compile("analysis|commentary|final")
_BREAK = "\ud800"  # ends a message's text on its way past the stop strings. No token decodes to it


class Harmony(CallSyntax, Layout):
    think = ThinkTags(CHANNEL, _ANALYSIS, _END, reopening=f"{_NEXT}{CHANNEL}analysis")

    def __init__(self) -> None:
        self.calls = self

    def fitted(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Give each call a message, followed by its result. That is how the model makes them."""
        return in_call_order(each for given in renumbered(messages) for each in _split(given))

    def write(self, calls: Sequence[ToolCall]) -> str:
        return f"{_CALL}{START}assistant".join(
            f" to={_FUNCTIONS}{call.name}{CHANNEL}commentary json{MESSAGE}{to_json(call.arguments)}"
            for call in calls
        )

    def thinking_after(self, prompt: str, begun: str | None) -> Thinking:
        may_begin = prompt.endswith(f"{START}assistant") and not prompt.endswith(_ANALYSIS + _NEXT)
        return Thinking.MAY_BEGIN if may_begin else Thinking.NO

    def parser(self, chat: Chat, thinking: Thinking, tokens: Container[str]) -> Parser:
        return _Messages(chat, tokens)

    def needs_grammar(self, chat: Chat) -> bool:
        # A call would end the turn, and leave no text to return in its place.
        return chat.enforces_calls or (bool(chat.tools) and not chat.callable_tools)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        """Return the grammar of a call, which ends the turn. Its recipient has two places."""
        channel, options = lark.tag(CHANNEL), []
        for tool in tools:
            recipient = f" to={_FUNCTIONS}{tool.name}"
            first = f'{literal(recipient)} {channel} "commentary"'
            header = one_of([first, f"{channel} {literal('commentary' + recipient)}"])
            arguments = lark.json(arguments_schema(tool), strict=tool.strict)
            options.append(f"{header} {_end_of_header(lark)} {arguments}")
        return one_of(options)

    def reply_grammar(
        self,
        lark: Lark,
        answer: str | None,
        chat: Chat | None,
        tools: Sequence[Tool],
        thinking: Thinking,
    ) -> str:
        if chat is None:  # a raw prompt, which may end anywhere
            return answer or ANY_TEXT
        start = f'{lark.tag(START)} "assistant"'
        call = lark.rule(self.grammar(lark, tools, parallel=False)) if tools else ""
        may_answer = chat.tool_choice.mode != "required"
        text_then = f"{lark.text_through(_END)} {start}"
        if chat.ending == "open":  # within a message's text
            options = [answer or ANY_TEXT] * may_answer
            return one_of(options + [f"{lark.tag(_END)} {start} {call}"] * bool(call))
        channel, message = lark.tag(CHANNEL), lark.tag(MESSAGE)
        options = [f'{channel} "final" {_end_of_header(lark)} {answer or ANY_TEXT}'] * may_answer
        if call:
            preamble = f'({channel} "commentary" {message} {text_then})? '
            options.append(preamble * (may_answer and answer is None) + call)
        thought = f'({channel} "analysis" {message} {text_then})? ' * (thinking is not Thinking.NO)
        opening = f"{start} " * (chat.ending == "closed")
        return opening + thought + one_of(options)


def _end_of_header(lark: Lark) -> str:
    return lark.rule(f'(" "? {lark.tag(_CONSTRAIN)} "json" | " json")? {lark.tag(MESSAGE)}')


def _split(message: Message) -> Iterator[Message]:
    yield replace(message, tool_calls=message.tool_calls[:1]) if message.tool_calls else message
    for call in message.tool_calls[1:]:
        yield Message("assistant", "", tool_calls=(call,))


class _Messages:
    """Parses a reply's messages. Stop strings see the text of the answer and of preambles."""

    tags: tuple[str, ...] = _TAGS

    def __init__(self, chat: Chat, tokens: Container[str]) -> None:
        self._spelt = SpeltTags(tag for tag in _TAGS if tag in tokens)
        self.out = PartWriter(mark=self._spelt.mark)
        self.is_reasoning = self.is_done = False
        self._tools = {tool.name: tool for tool in chat.callable_tools}
        self._parallel = chat.tool_choice.parallel
        self._cursor, self._shown = Cursor(), list[str]()
        self._reading = self._read(is_within_text=chat.ending == "open")

    def without_reasoning(self, text: str, *, last: bool) -> str:
        self._cursor.unread += self._spelt.marked(text)
        self._cursor.ended = last
        next(self._reading, None)
        shown = "".join(self._shown)
        self._shown.clear()
        return shown

    def feed(self, text: str, *, last: bool = False) -> None:
        for number, piece in enumerate(text.split(_BREAK)):
            if number:
                self.out.answer.interrupt()
            self.out.answer.write(piece)

    def end_turn(self) -> None:
        self._cursor.turn_ended = True

    def close(self) -> None:
        self._reading.close()

    def _read(self, *, is_within_text: bool) -> Reading[None]:
        cursor = self._cursor
        if is_within_text:
            yield from self._read_shown()
        while not self.is_done and (first := (yield from cursor.next_of(*_HEADER_STARTS))) != "":
            header = (yield from self._read_header()) if first else ""
            name = self._tool_in(header)
            channel = _CHANNELS.search(_RECIPIENT.sub("", header))
            if name:
                yield from self._read_call(name)
            # A result that the model made up is no answer.
            elif (channel and channel[0] == "analysis") or header.startswith(START + _FUNCTIONS):
                self.is_reasoning = True
                yield from self._read_text(self.out.reasoning.write)
                self.is_reasoning = False
                self.out.reasoning.interrupt()
            else:
                yield from self._read_shown()

    def _read_header(self) -> Reading[str]:
        cursor = self._cursor
        yield from cursor.skip_space()
        found = yield from cursor.look(_HEADER, _PAST_THE_HEADER)
        if not found and not _PAST_THE_HEADER.match(cursor.unread) and not cursor.turn_ended:
            cursor.unread = ""  # the reply was cut within it
        found = found or _BROKEN_HEADER.match(cursor.unread)
        yield from cursor.take(header := found[0] if found else "")
        return header

    def _tool_in(self, header: str) -> str:
        """Return the name of the tool that a header calls, which is empty if it calls none."""
        for recipient in _RECIPIENT.findall(header) if self._tools else ():
            name: str = recipient.removeprefix(_FUNCTIONS)
            if name not in self._tools and recipient in self._tools:
                return str(recipient)
            if recipient not in ("assistant", "user", "all"):
                return name
        return ""

    def _read_call(self, name: str) -> Reading[None]:
        cursor, out = self._cursor, self.out
        out.begin_call(name)
        follows = yield from cursor.next_of("{", _END, _CALL)
        if follows == "{":
            yield from cursor.skip_space()
            shape = Shape.of(self._tools[name].parameters if name in self._tools else None)
            is_whole = yield from read_arguments(cursor, out.add_arguments, shape)
        elif follows is None:  # such as a program or a patch, which the client gets as it is
            is_whole = (yield from self._read_text(out.add_arguments)) or cursor.turn_ended
        elif is_whole := bool(follows) or cursor.turn_ended:
            out.add_arguments("{}")
        if is_whole:
            out.end_call()
        self.is_done = not self._parallel
        if follows is not None:
            yield from self._read_text(discard)

    def _read_shown(self) -> Reading[None]:
        if (yield from self._read_text(self._shown.append)):
            self._shown.append(_BREAK)

    def _read_text(self, emit: Emit) -> Reading[bool]:
        """Read a message's text. Return whether a tag ended it."""
        while (tag := (yield from self._cursor.until(_TAGS, emit))) in (MESSAGE, _CONSTRAIN):
            pass
        if tag in (START, CHANNEL):  # the model forgot to end the message
            self._cursor.put_back(tag)
        return tag is not None
