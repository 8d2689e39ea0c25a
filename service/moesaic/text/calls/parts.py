"""The pieces that a reply is made of."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, Protocol

Kind = Literal["text", "reasoning", "call"]


class CallHeader(NamedTuple):
    position: int  # among the choice's calls
    id: str
    name: str


class Part(NamedTuple):
    """More text, more reasoning, or more of a call's arguments."""

    kind: Kind
    text: str
    call: CallHeader | None = None
    opens: bool = False  # the first part of its call


class Trimmed:
    """Holds back blanks at the end of a text, until it is known whether more text follows."""

    def __init__(self, emit: Callable[[str], None], blanks: str, *, also_first: bool) -> None:
        self._emit, self._blanks, self._at_start = emit, blanks, also_first
        self._held = self._gap = ""
        self._has_text = False

    def write(self, text: str) -> None:
        if self._at_start:
            text = text.lstrip(self._blanks)
            self._at_start = not text
        if body := text.rstrip(self._blanks):
            self._emit(self._gap + self._held + body)
            self._held, self._gap, self._has_text = text[len(body) :], "", True
        else:
            self._held += text

    def flush(self) -> None:
        self._emit(self._held)
        self._held = ""

    def interrupt(self) -> None:
        """Drop the blanks. If more text follows, it begins a new line."""
        self._held, self._gap = "", "\n" * self._has_text


class _Runs:
    """Joins neighbouring texts of one kind into one part."""

    def __init__(self, mark: str) -> None:
        self.call: CallHeader | None = None
        self._mark = mark
        self._runs: list[tuple[Part, list[str]]] = []

    def open(self, call: CallHeader) -> None:
        self.call = call
        self._runs.append((Part("call", "", call, opens=True), []))

    def add(self, kind: Kind, text: str) -> None:
        if text := text.replace(self._mark, ""):
            if not self._runs or self._runs[-1][0].kind != kind:
                self._runs.append((Part(kind, "", self.call if kind == "call" else None), []))
            self._runs[-1][1].append(text)

    def take(self) -> list[Part]:
        runs, self._runs = self._runs, []
        return [part._replace(text="".join(texts)) for part, texts in runs]


class PartWriter:
    """Collects a parser's output as parts, until they are taken."""

    def __init__(
        self, blanks_before_a_call: str = "", *, continues: bool = False, mark: str = ""
    ) -> None:
        """`mark` is taken out of every text."""
        self._runs = runs = _Runs(mark)
        self.answer = Trimmed(partial(runs.add, "text"), blanks_before_a_call, also_first=False)
        self.reasoning = Trimmed(partial(runs.add, "reasoning"), "\n", also_first=not continues)
        self.add_arguments = partial(runs.add, "call")
        self.calls_begun = self.calls_ended = 0

    def begin_call(self, name: str) -> None:
        self.answer.interrupt()
        self._runs.open(CallHeader(self.calls_begun, f"call_{secrets.token_hex(12)}", name))
        self.calls_begun += 1

    def add_call(self, name: str, arguments: str) -> None:
        self.begin_call(name)
        self.add_arguments(arguments)
        self.end_call()

    def end_call(self) -> None:
        self.calls_ended += 1

    def take(self) -> list[Part]:
        return self._runs.take()


class Parser(Protocol):
    """Parses one choice's text as it arrives, and writes its parts to `out`."""

    out: PartWriter
    tags: tuple[str, ...]  # the tokens that it reads, even where they are special
    is_reasoning: bool
    is_done: bool  # it has the one call that is allowed

    def without_reasoning(self, text: str, *, last: bool) -> str:
        """Take a token's text, and return the part to which stop strings apply."""

    def feed(self, text: str, *, last: bool = False) -> None:
        """Take back what the stop strings have let through."""

    def end_turn(self) -> None:
        """Note, before the last text, that the model has ended the reply itself."""

    def close(self) -> None:
        """Close the generators, which would otherwise keep this object in a cycle."""
