"""How a model lays out a whole reply: its reasoning, its answer and its calls."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence

from moesaic.text.calls.format import CallSyntax, ToolFormat
from moesaic.text.calls.parts import Parser
from moesaic.text.calls.reasoning import THINK, Thinking, ThinkTags, after_reasoning
from moesaic.text.calls.reply_parser import ReplyParser
from moesaic.text.chats import Chat, Tool
from moesaic.text.grammar.lark import Lark, literal, one_of


class Layout(ABC):
    calls: CallSyntax | None  # None if we cannot read the model's
    think: ThinkTags | None  # None if it never reasons

    @abstractmethod
    def thinking_after(self, prompt: str, begun: str | None) -> Thinking:
        """Tell whether a prompt leaves the model reasoning.

        `prompt` ends where the reply's own text would begin. `begun` is that text so far, or None
        if the prompt does not end in a reply.
        """

    @abstractmethod
    def parser(self, chat: Chat, thinking: Thinking, tokens: Container[str]) -> Parser | None:
        """Return a choice's parser, or None if all is answer. `tokens` has the tokenizer's tags."""

    def needs_grammar(self, chat: Chat) -> bool:
        return chat.enforces_calls

    @abstractmethod
    def reply_grammar(
        self,
        lark: Lark,
        answer: str | None,
        chat: Chat | None,
        tools: Sequence[Tool],
        thinking: Thinking,
    ) -> str:
        """Return the grammar of a reply, from that of its `answer`, which is None if it is free."""


class Tagged(Layout):
    """The usual layout: reasoning between two tags, then text, with calls in tags of their own."""

    calls: ToolFormat | None

    def __init__(self, calls: ToolFormat | None, think: ThinkTags | None = THINK) -> None:
        self.calls, self.think = calls, think

    def thinking_after(self, prompt: str, begun: str | None) -> Thinking:
        return self.think.after(prompt, begun) if self.think else Thinking.NO

    def parser(self, chat: Chat, thinking: Thinking, tokens: Container[str]) -> Parser | None:
        think = self.think or THINK
        has_more = think.anywhere or (self.calls is not None and self.calls.before_reply)
        if thinking is Thinking.NO and not chat.callable_tools and not has_more:
            return None
        return ReplyParser(chat, thinking, self.calls, think, tokens)

    def reply_grammar(
        self,
        lark: Lark,
        answer: str | None,
        chat: Chat | None,
        tools: Sequence[Tool],
        thinking: Thinking,
    ) -> str:
        options = [] if answer is None else [answer]
        if chat is not None and tools and (tool_format := self.calls):
            choice, openers = chat.tool_choice, tool_format.openers
            parallel = choice.parallel and choice.name is None
            calls = lark.rule(tool_format.grammar(lark, tools, parallel=parallel))
            opened = f"{tool_format.opening(lark)} {calls}"
            if answer is not None or choice.mode == "required":
                options.append(opened)
            elif tool_format.needs_opener:
                text = lark.text_without([*openers, *tool_format.bare_signs()], bare_objects=True)
                options = [text, *(f"{lark.text_through(each, text)} {calls}" for each in openers)]
                options += tool_format.bare_grammar(lark, tools, text)
            else:
                options = [lark.text_without(openers, bare_objects=False), opened]
        start = one_of(options)
        if self.think and thinking is not Thinking.NO:
            opener, label, closer, *_ = self.think
            thought = f"{lark.text_through(closer)} {literal(after_reasoning(self.calls))}"
            if thinking is Thinking.MAY_BEGIN:
                thought = f"({lark.tag(opener)} {literal(label)} {thought})?"
            start = f"{thought} {start}"
        if self.calls and self.calls.before_reply and chat and chat.ending != "open":
            start = f"{literal(self.calls.before_reply)}? {start}"
        return start
