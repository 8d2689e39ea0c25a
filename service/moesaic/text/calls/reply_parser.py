"""Takes a chat's reply apart, into reasoning, the answer and tool calls."""

from collections.abc import Container

from moesaic.text.calls.attempts import Attempt, attempt
from moesaic.text.calls.cursor import Cursor, Reading, discard
from moesaic.text.calls.format import Calls, ToolFormat
from moesaic.text.calls.parts import PartWriter
from moesaic.text.calls.reasoning import (
    THINK,
    Drafts,
    Thinking,
    ThinkTags,
    after_reasoning,
    begun_text,
)
from moesaic.text.calls.spelt_tags import SpeltTags
from moesaic.text.chats import Chat

__all__ = ["ReplyParser", "Thinking"]

MAX_BEGUN_CALL = 2048  # characters of a call that a continued message leaves open


class ReplyParser:
    """The `Parser` of a reply whose reasoning and calls stand between tags."""

    def __init__(
        self,
        chat: Chat,
        thinking: Thinking,
        tool_format: ToolFormat | None,
        think: ThinkTags = THINK,
        tokens: Container[str] = (),
    ) -> None:
        tools, begun = {tool.name: tool for tool in chat.callable_tools}, begun_text(chat)
        self._format, self._think_tags = tool_format if tools else None, think
        self.tags: tuple[str, ...] = (think.opener, think.closer)
        never_text: tuple[str, ...] = self.tags if think.anywhere else ()
        if self._format:
            self.tags += (own := self._format.openers + self._format.inner_tags)
            never_text += own if self._format.only_tokens else ()
        self._spelt = SpeltTags(tag for tag in never_text if tag in tokens)
        continues = bool(begun.rstrip().removesuffix(think.opener))
        blanks = " \t\r\n" if tools else ""
        self.out = PartWriter(blanks, continues=continues, mark=self._spelt.mark)
        self._before_reply = tool_format.before_reply if tool_format and not begun else ""
        self._starts = self._format.starts if self._format else ()
        self._after_reasoning = after_reasoning(tool_format)
        self._has_grammar = chat.enforces_calls
        self.is_reasoning = thinking is Thinking.BEGUN
        self.is_done = False
        self._cursor, self._thoughts = Cursor(), Cursor()
        self._calls = Calls(self._cursor, self.out, tools, chat.tool_choice.parallel)
        self._thinking, self._has_thought = self._think(), thinking is Thinking.NO
        self._reading = self._read(begun if self._has_thought and not self._has_grammar else "")

    def without_reasoning(self, text: str, *, last: bool) -> str:
        text = self._spelt.marked(text)
        if self._has_thought:
            return text
        self._thoughts.unread += text
        self._thoughts.ended = last
        next(self._thinking, None)
        return self._thoughts.unread if self._has_thought else ""

    def feed(self, text: str, *, last: bool = False) -> None:
        if text or last:
            self._cursor.unread += text
            self._cursor.ended = last
            next(self._reading, None)

    def end_turn(self) -> None:
        self._thoughts.turn_ended = self._cursor.turn_ended = True

    def close(self) -> None:
        self._thinking.close()
        self._reading.close()

    def _think(self) -> Reading[None]:
        cursor, tool_format, write = self._thoughts, self._format, self.out.reasoning.write
        opener, label, closer, *_ = self._think_tags
        if (yield from cursor.next_of(opener)) or self.is_reasoning:
            self.is_reasoning = True
            if (yield from cursor.skip(opener)):
                yield from cursor.take(label.rstrip())
            tag = yield from cursor.until((closer, *self._starts), write)
            if tool_format and tag and tag != closer:
                cursor.put_back(tag)
                yield from self._think_with_drafts(Drafts(tool_format, self._calls, write))
            self.is_reasoning = False
            yield from cursor.skip(closer)
            for blank in self._after_reasoning:
                yield from cursor.take(blank)
        self._has_thought = True

    def _think_with_drafts(self, drafts: Drafts) -> Reading[None]:
        """Read reasoning that has calls. They count if the turn ends with nothing else to show."""
        cursor = self._thoughts
        is_closed = yield from drafts.read(cursor, self._think_tags.closer)
        self.is_reasoning = False
        may_be_meant = not is_closed or (drafts.ends_with_a_call() and not self._has_grammar)
        if may_be_meant and (yield from cursor.next_of()) == "" and cursor.turn_ended:
            cursor.unread = ""
            follows_a_call = False
            for each in drafts.held:
                self._add(each._replace(text=each.text.lstrip()) if follows_a_call else each)
                follows_a_call = bool(each.calls) or (follows_a_call and not each.text.strip())
        else:
            drafts.release()

    def _read(self, begun: str) -> Reading[None]:
        cursor, out, tool_format = self._cursor, self.out, self._format
        think = self._think_tags
        tags = self._starts + (think.opener, think.closer) * think.anywhere
        yield from cursor.take(self._before_reply)
        if tool_format:
            yield from self._read_first_calls(tool_format, begun)
        while not self.is_done and (tag := (yield from cursor.until(tags, out.answer.write))):
            if tag == think.opener:
                yield from self._read_late_reasoning()
            elif tool_format and tag in tool_format.openers:
                yield from self._read_calls(tool_format, tag)
            elif tool_format and tag != think.closer:
                yield from self._read_bare_calls(tool_format, tag)
        out.answer.flush()

    def _read_late_reasoning(self) -> Reading[None]:
        cursor, (_, label, closer, *_) = self._cursor, self._think_tags
        self.is_reasoning = True
        yield from cursor.take(label.rstrip())
        self.out.reasoning.interrupt()
        yield from cursor.take("\n")
        ends = (closer, *self._format.openers) if self._format else (closer,)
        cursor.put_back((yield from cursor.until(ends, self.out.reasoning.write)) or "")
        self.is_reasoning = False

    def _read_first_calls(self, tool_format: ToolFormat, begun: str) -> Reading[None]:
        """Read calls that a continued message leaves open, or that need no line before them."""
        cursor, begun = self._cursor, begun[-MAX_BEGUN_CALL:]
        start, opener = max((begun.rfind(each), each) for each in tool_format.openers)
        if start >= 0 and tool_format.closer not in begun[start:]:
            yield from self._read_calls(tool_format, "", begun[start + len(opener) :])
            return
        yield from cursor.skip_space(self.out.answer.write)
        if not tool_format.needs_opener and (yield from cursor.sees("{")):
            yield from self._read_calls(tool_format, "")
        elif (tag := tool_format.bare_opener.lstrip()) and (yield from cursor.take(tag)):
            yield from self._read_bare_calls(tool_format, tag)

    def _read_calls(self, tool_format: ToolFormat, opener: str, begun: str = "") -> Reading[None]:
        """Read the calls after an opener. What turns out to be none stays in the answer."""
        cursor, out = self._cursor, self.out
        before = out.calls_begun
        cursor.put_back(begun)
        cursor.begin_record(opener * tool_format.needs_opener)
        yield from tool_format.read(self._calls)
        used, unused = cursor.end_record()
        # The client has what was begun.
        yield from cursor.take(begun[len(used + unused) :])
        if out.calls_begun == before or "{" in unused:
            out.answer.write(unused[max(len(begun) - len(used), 0) :])
        elif self._calls.parallel:
            yield from cursor.skip_space()
        else:
            self.is_done = True

    def _read_bare_calls(self, tool_format: ToolFormat, tag: str) -> Reading[None]:
        self._add(found := (yield from attempt(tool_format, self._calls, tag)))
        if found.calls:
            yield from self._cursor.skip_space(discard)

    def _add(self, found: Attempt) -> None:
        if not found.calls and not self.is_done:
            self.out.answer.write(found.text)
        for name, arguments in found.calls:
            if not self.is_done:
                self.out.add_call(name, arguments)
                self.is_done = not self._calls.parallel
