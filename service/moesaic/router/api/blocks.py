"""Lays out a reply as a row of blocks, for the APIs that open and close each one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from moesaic.core.sequence import FinishReason
from moesaic.router.reply.output import Delta
from moesaic.text.calls.parts import CallHeader, Kind

Change = Literal["open", "grow", "close"]


@dataclass(slots=True)
class ContentBlock:
    position: int
    kind: Kind
    call: CallHeader | None = None
    pieces: list[str] = field(default_factory=list)
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class ContentBlocks:
    def __init__(self) -> None:
        self.all: list[ContentBlock] = []

    def add(self, delta: Delta) -> Iterator[tuple[Change, ContentBlock]]:
        """Yield the changes that a delta makes. A grown block's last piece is the new text."""
        blocks = self.all
        for part in delta.parts:
            if not blocks or part.opens or part.kind != blocks[-1].kind:
                if blocks:
                    yield "close", blocks[-1]
                blocks.append(ContentBlock(len(blocks), part.kind, part.call))
                yield "open", blocks[-1]
            if part.text:
                blocks[-1].pieces.append(part.text)
                yield "grow", blocks[-1]
        if delta.finish_reason:
            if not blocks:  # clients look for the text in the first block
                blocks.append(ContentBlock(0, "text"))
                yield "open", blocks[0]
            blocks[-1].is_cut_short = delta.finish_reason in (
                FinishReason.LENGTH,
                FinishReason.ABORT,
            )
            yield "close", blocks[-1]
