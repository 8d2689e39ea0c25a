"""The values with which one shard borrows pages from another's host tier."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from moesaic.core.sequence import SequenceRequest

Keys = Sequence[Sequence[bytes]]  # by pool: the page groups, and then any snapshots


class TransferError(Exception):
    """Pages did not arrive, so the shard that wanted them computes them."""


class RankMemory(NamedTuple):
    """A rank's host tier, as other ranks read it."""

    agent: bytes  # NIXL's metadata
    addresses: Sequence[int]  # of each pool


class Loan(NamedTuple):
    """Where the pages that were asked for lie, for as long as they are lent."""

    ranks: Sequence[RankMemory]
    places: Sequence[Sequence[int]]  # by pool, one for each key


# Leaving its block without an error confirms that the pages were held throughout.
Lend = Callable[[Keys], AbstractAsyncContextManager[Loan]]


class PageExchange(Protocol):
    """A shard's part in transfers. Use it on one event loop."""

    def lend(self, keys: Keys) -> AbstractAsyncContextManager[Loan]:
        """Hold these pages for another shard to read, or raise TransferError."""

    def borrow(self, requests: Sequence[SequenceRequest], lend: Lend) -> Awaitable[None]:
        """Fetch what these sequences lack of their lender's. It never raises TransferError."""
