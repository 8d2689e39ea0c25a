"""The protocol of a cache group: the layers whose memory of a sequence has the same lifetime.

Steps run in the order of their plans, and a planned step always runs. So a page or state can go to
a new owner while an earlier step still uses it, and can be shared as soon as the step that fills it
is planned.
"""

from dataclasses import dataclass, field
from typing import Protocol

from moesaic.cache.page_pool import PagePool
from moesaic.cache.sequence import Sequence
from moesaic.core.step import CopyState, PageGrant, Snapshot


@dataclass(slots=True)
class CachePlan:
    """The cache's part of the plan that is being made. All groups add to it."""

    grants: list[PageGrant] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    commands: list[CopyState] = field(default_factory=list)


class CacheGroup(Protocol):
    """The bookkeeping of one kind of cache.

    Lengths and positions are in tokens. `room` and `demand` are in the group's own unit.
    """

    @property
    def room(self) -> int:
        """What a new sequence may take."""

    def usable_prefix(self, sequence: Sequence, at_most: int, host: PagePool | None) -> int | None:
        """Return the longest prefix that it could resume from, or None if it should wait a step.

        What `host` has counts too.
        """

    def demand(self, sequence: Sequence, start: int) -> int:
        """Return the room that it needs to run from `start` to the end of its known tokens."""

    def admit(self, sequence: Sequence, matched: int) -> None:
        """Hold what it needs to resume at `planned`. The first group knew `matched` tokens."""

    def reach(self, sequence: Sequence, end: int) -> int:
        """Return how far towards `end` its next chunk has room to run."""

    def extend(self, sequence: Sequence, end: int) -> bool:
        """Get ready to run from `planned` to `end`, or return False if there is no room.

        Like `commit`, it may be left out for a decode that stays inside a page.
        """

    def end_plan(self) -> None:
        """Do what had to wait until no more rows can join the step."""

    def commit(self, sequence: Sequence) -> None:
        """Take note of a running sequence's newly accepted tokens."""

    def release(self, sequence: Sequence) -> None:
        """Take back all that it holds."""
