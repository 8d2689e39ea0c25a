"""What a router needs of its connection to a shard. All calls are on the router's event loop."""

from collections.abc import Callable, Sequence
from typing import Protocol

from moesaic.core.control import Command, ServerState
from moesaic.core.sequence import Lender, SequenceRequest, SequenceUpdate
from moesaic.core.shard import ShardInfo, ShardStats
from moesaic.router.dispatch.prefixes import PrefixRecord


class SequenceListener(Protocol):
    """Receives what a shard reports of a request's sequences.

    Its methods must be quick and must not raise, since all requests share the connection.
    """

    def on_update(self, update: SequenceUpdate) -> None: ...

    def on_error(self, error: Exception) -> None:
        """A sequence was rejected."""

    def on_lost(self, *, planned: bool) -> None:
        """The shard is gone, with all of the listener's sequences. If `planned`, it had drained."""


class ShardConnection(Protocol):
    on_state: Callable[[], None]  # is called after each change of `state`

    @property
    def state(self) -> ServerState:
        """The shard's, as of the tokens that have arrived."""

    @property
    def info(self) -> ShardInfo: ...

    @property
    def lender(self) -> Lender:
        """How another shard reaches this one."""

    @property
    def load(self) -> int:
        """The sequences that this router has open on the shard."""

    @property
    def others_load(self) -> int:
        """Those of the other routers, a moment ago."""

    @property
    def prefixes(self) -> PrefixRecord:
        """What the shard should have cached. The connection adds the other routers' prompts."""

    @property
    def accepting(self) -> bool:
        """Whether it takes new sequences. Never again, once it drains or breaks."""

    @property
    def closed(self) -> bool: ...

    def submit(self, requests: Sequence[SequenceRequest], listener: SequenceListener) -> None:
        """Start sequences. Each ends with a finish reason, an error, a loss or `abort`."""

    def abort(self, ids: Sequence[str]) -> None:
        """Stop these sequences, with no word to the listener. Ended ones are ignored."""

    async def command(self, command: Command) -> str:
        """Return a task's report.

        Raise InvalidRequestError if the shard refuses it, and UnavailableError if it is gone.
        """

    async def fetch_stats(self) -> ShardStats:
        """Ask for the shard's statistics. Raise UnavailableError if they do not come soon."""

    def drain(self) -> None:
        """Accept nothing new, and close when the open sequences have ended."""

    async def close(self) -> None:
        """Close now. Open sequences are lost."""
