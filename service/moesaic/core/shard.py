"""A shard, as the layers above the engine see it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from moesaic.core.control import Command, ServerState
from moesaic.core.routed_experts import RoutedShape
from moesaic.core.sequence import SequenceRequest, SequenceUpdate

Role = Literal["", "prefill", "decode"]  # empty without prefill groups
QUEUE_BUCKETS_S = (0.001, 0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class ShardKey(NamedTuple):
    group: str  # never reused
    shard: int = 0


@dataclass(frozen=True, slots=True)
class ShardInfo:
    """A shard's model, limits and device, which are fixed once it is ready."""

    architecture: str
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    cache_tokens: int
    eos_token_ids: tuple[int, ...]  # of the model's configs; the router adds the tokenizer's
    dtype: str
    device: str  # "cpu", or the card's name
    revision: str = ""  # equal on the shards that can continue each other's sequences
    host_cache_tokens: int = 0  # what the host tier holds besides, once its memory is ready
    takes_commands: bool = True  # false if an earlier shard steps with it, and passes them on
    role: Role = ""
    page_format: str = ""  # equal on the shards that can swap pages, and empty if it cannot
    routed: RoutedShape | None = None  # if it can return each token's routed experts


class ExpertLoad(NamedTuple):
    """Tokens that one rank's experts of one layer have computed. A token counts once an expert."""

    rank: int  # in the group
    layer: int
    tokens: int


@dataclass(frozen=True, slots=True)
class ShardStats:
    """A shard's statistics: gauges, then counters that start at zero at readiness."""

    waiting: int = 0
    running: int = 0
    used_pages: int = 0
    total_pages: int = 0
    used_states: int = 0
    total_states: int = 0
    snapshots: int = 0
    copying: int = 0  # running sequences that wait for a copy to or from the host tier
    transferring: int = 0  # sequences that wait for pages from another shard, before they queue
    host_used_bytes: int = 0  # like the tier's other bytes, summed over the shard's ranks
    host_total_bytes: int = 0  # it grows after readiness, as memory is pinned
    preemptions: int = 0
    prompt_tokens: int = 0  # of the sequences that were admitted, each counted once
    device_hit_tokens: int = 0  # those of them that the device had
    host_hit_tokens: int = 0  # and those that needed the host tier
    host_stored_bytes: int = 0
    host_loaded_bytes: int = 0
    failed_copies: int = 0
    transfers: int = 0  # that brought pages from another shard
    failed_transfers: int = 0
    transferred_bytes: int = 0
    transfer_microseconds: int = 0
    eager_steps: int = 0
    piecewise_steps: int = 0
    decode_graph_steps: int = 0
    late_compiles: int = 0
    idle_steps: int = 0  # run with no rows, for the sake of other shards; counted by mode too
    step_tokens: int = 0
    padding_tokens: int = 0
    all2all_rows: int = 0  # the rows that a rank has room to send, summed over the steps
    all2all_tokens: int = 0  # those of the first rank's rows that were no padding
    queue_microseconds: int = 0
    queue_counts: tuple[int, ...] = (0,) * (len(QUEUE_BUCKETS_S) + 1)  # the last has no bound
    expert_moves: int = 0  # experts that balancing has copied to this shard's ranks
    expert_load: tuple[ExpertLoad, ...] = ()  # of this shard's ranks, under expert parallelism
    images_encoded: int = 0
    image_hits: int = 0  # in the cache of embeddings. A prefix hit needs no embeddings at all.
    adapter_loads: int = 0  # copies from the host to the device
    drafted: tuple[int, ...] = ()  # tokens, by their position in a draft
    accepted: tuple[int, ...] = ()

    @property
    def cache_use(self) -> float:
        """The share that sequences hold, of the pages or of the states, whichever is fuller."""
        pages, states = max(self.total_pages, 1), max(self.total_states, 1)
        return max(self.used_pages / pages, self.used_states / states)


class Shard(Protocol):
    """The interface that runs sequences. It is thread-safe, and no method waits for a step."""

    @property
    def info(self) -> ShardInfo: ...

    @property
    def stats(self) -> ShardStats: ...

    def start(
        self,
        on_step: Callable[[list[SequenceUpdate]], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        """Begin stepping. Both callbacks run on the shard's thread, so they must be quick.

        After `on_failure` the shard is dead, and no open sequence gets another update.
        """

    def watch(self, on_state: Callable[[ServerState], None]) -> None:
        """Before `start`, ask to hear of each new state, in order with the steps."""

    def command(self, command: Command) -> Future[str]:
        """Queue a command. It results in reports, or is refused with an InvalidRequestError."""

    def submit(self, requests: Sequence[SequenceRequest]) -> None:
        """Queue sequences with unique ids, or raise InvalidRequestError and queue none."""

    def abort(self, ids: Sequence[str]) -> None:
        """Free sequences before the next step. Unknown and finished ids are ignored."""
