"""The values that describe one step, from its plan to its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import chain, compress, repeat
from typing import NamedTuple

from moesaic.core.adapters import NO_ADAPTER, AdapterLoad
from moesaic.core.routed_experts import RoutedShape
from moesaic.core.sequence import Image, SamplingParams, TokenLogprobs
from moesaic.core.vision_config import VisionConfig

PAGE_SIZE = 16
MAX_DRAFTS = 15
MAX_VERIFY_ROWS = 256 * (1 + MAX_DRAFTS)
MAX_REPLY_TOKENS = 32768  # of the earlier replies under one cache salt, which text drafts read
SHARED_LEVELS = 2  # the most shared prefixes, one within another, that a sequence reads apart
NO_DRAFT = -1  # from a drafter that has no guess. Its row is padding.


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


@dataclass(frozen=True, slots=True)
class ImageCapacity:
    """The sizes of the vision tower's work, and of its cache of embeddings."""

    vision: VisionConfig
    max_tokens: int  # of one image
    step_patches: int  # the most that a step encodes. A larger image takes several steps.
    num_pages: int  # for embeddings

    @property
    def max_patches(self) -> int:
        return max(self.max_tokens * self.vision.patches_per_token, self.step_patches)


@dataclass(frozen=True, slots=True)
class PageGroup:
    """A pool of pages, for all the layers that see equally far back. It has its own page table."""

    num_pages: int
    window: int | None = None  # the keys that a token sees, its own included. None is all.


@dataclass(frozen=True, slots=True)
class Capacity:
    """The sizes that the scheduler keeps to, and that the runner allocates for."""

    max_sequences: int
    max_step_tokens: int
    max_model_len: int
    # The longest-lived comes first. Drafters keep what they need of each token in its pages.
    page_groups: tuple[PageGroup, ...]
    num_states: int = 0  # recurrent states, for running sequences and snapshots together
    max_drafts: int = 0
    images: ImageCapacity | None = None
    verify_limit: int = MAX_VERIFY_ROWS
    fits_narrow_head: bool = True  # an MTP head's own copy of the output projection
    routed: RoutedShape | None = None  # if each token's routed experts are kept
    adapter_slots: int = 0
    pools: bool = False  # a sequence ends with its prompt, and gives a vector

    @property
    def cache_tokens(self) -> int:
        return self.page_groups[0].num_pages * PAGE_SIZE

    @property
    def longest_block(self) -> int:
        """The most tokens of a prompt that must run in one step."""
        return self.images.max_tokens if self.images and self.images.vision.seen_whole else 1

    def group_of(self, window: int | None) -> int:
        return [group.window for group in self.page_groups].index(window)

    @property
    def max_verify_rows(self) -> int:
        """The most rows that verify drafts: up to half a step, so that prompts cannot starve."""
        rows = self.max_sequences * (1 + self.max_drafts)
        return min(rows, self.verify_limit, self.max_step_tokens // 2) if self.max_drafts else 0

    @property
    def max_drafting(self) -> int:
        """The most sequences that draft in a step: each takes at least two rows."""
        return min(self.max_sequences, self.max_verify_rows // 2)

    @property
    def max_rows(self) -> int:
        """The most rows in a step. Each draft has one of its own."""
        drafts = self.max_verify_rows * self.max_drafts // (1 + self.max_drafts)
        return min(self.max_sequences + drafts, self.max_step_tokens)

    @property
    def sampled_at_once(self) -> int:
        """The most rows in one call of the sampler, whose scratch is several times their logits."""
        return min(self.max_rows, -(-self.max_sequences // 256) * 256)

    def drafts_that_fit(self, decodes: int) -> int:
        """Return how many drafts each of these sequences can have, if all have as many."""
        return min(max(self.max_verify_rows // max(decodes, 1) - 1, 0), self.max_drafts)


class DecodeRow(NamedTuple):
    """A row that runs the slot's last sampled token. Only the device knows it, and its position.

    If it has drafts it verifies, and a row for each follows it.
    """

    slot: int


class PrefillRow(NamedTuple):
    """A row that runs tokens that the host knows, from position `start`."""

    slot: int
    start: int
    token_ids: Sequence[int]
    samples: bool  # false of every chunk but a prompt's last


class SlotSetup(NamedTuple):
    """What the ranks need to know of a sequence that takes over a slot, also after preemption."""

    slot: int
    sampling: SamplingParams
    choice: int
    prompt_ids: Sequence[int]
    output_ids: Sequence[int]
    state: int = 0  # its recurrent state
    images: Sequence[Image] = ()  # without their patches
    min_length: int = 0  # until it has this many tokens, it samples none of `held_back`
    held_back: Sequence[int] = ()
    fixed_mask: bytes = b""  # the tokens that it may ever sample, in place of those two
    cache_salt: bytes = b""
    pooled_from: int = 0
    adapter: int = NO_ADAPTER  # its slot


class Reply(NamedTuple):
    """The output of a sequence that has ended. Later ones with its salt may draft from it."""

    cache_salt: bytes  # never empty
    token_ids: Sequence[int]


class CopyState(NamedTuple):
    """A command to copy a recurrent state: after a prefix hit, a snapshot to a sequence's own."""

    source: int
    target: int


class Snapshot(NamedTuple):
    """A state to save, if the step takes the slot's sequence to this length."""

    slot: int
    length: int
    state: int


class PageGrant(NamedTuple):
    """Pages for a slot's page table in one group, from index `first` on."""

    slot: int
    first: int
    pages: Sequence[int]
    group: int = 0


class Encode(NamedTuple):
    """Images to take through some layers of the vision tower. Only the first needs the patches."""

    first_layer: int
    end_layer: int
    images: Sequence[tuple[Image, Sequence[int]]]  # each with the pages for its embeddings

    @property
    def tokens(self) -> int:
        return sum(image.tokens for image, _ in self.images)


class Merge(NamedTuple):
    """An image's embeddings `first` to `end`, which replace the step's from `step_token` on."""

    step_token: int
    first: int
    end: int
    pages: Sequence[int]


class Score(NamedTuple):
    """A request for the logprobs of `targets`, after the step's tokens from `step_token` on."""

    step_token: int
    targets: Sequence[int]
    top: int


class SharedPrefix(NamedTuple):
    """Decodes whose first `length` tokens lie in the same pages of full attention."""

    slots: Sequence[int]
    length: int


class Demand(NamedTuple):
    """All that other shards need to know of a plan."""

    tokens: int
    prefills: bool
    drafts: int
    drafting: int  # sequences
    shares: bool = False  # whether it has shared prefixes
    adapted: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class StepPlan:
    """A step's rows: the decodes, then the prefills. A row's type states its phase."""

    decodes: tuple[DecodeRow, ...] = ()
    prefills: tuple[PrefillRow, ...] = ()
    drafts: int = 0  # the most that a decode has
    draft_counts: tuple[int, ...] = ()  # for each decode, unless all have `drafts`
    prefixes: tuple[SharedPrefix, ...] = ()  # each comes before those within it
    setups: tuple[SlotSetup, ...] = ()
    replies: tuple[Reply, ...] = ()
    grants: tuple[PageGrant, ...] = ()
    commands: tuple[CopyState, ...] = ()  # every rank runs them in order, before the rows
    snapshots: tuple[Snapshot, ...] = ()
    encode: Encode | None = None
    merges: tuple[Merge, ...] = ()
    scores: tuple[Score, ...] = ()
    guided: tuple[int, ...] = ()  # the rows that sample under a mask made for this step
    adapted: bool = False  # whether a row may have an adapter
    adapter_loads: tuple[AdapterLoad, ...] = ()

    @property
    def spans(self) -> list[int]:
        """The rows of each decode: its own and its drafts'."""
        return [1 + count for count in self.draft_counts] or [1 + self.drafts] * len(self.decodes)

    @property
    def drafting(self) -> tuple[DecodeRow, ...]:
        """The decodes that have drafts."""
        if self.draft_counts:
            return tuple(compress(self.decodes, self.draft_counts))
        return self.decodes if self.drafts else ()

    @property
    def slots(self) -> list[int]:
        decodes = [row.slot for row in self.decodes]
        if self.drafts:
            decodes = list(chain.from_iterable(map(repeat, decodes, self.spans)))
        return decodes + [row.slot for row in self.prefills]

    @property
    def num_decode_rows(self) -> int:
        return len(self.decodes) + (sum(self.draft_counts) or len(self.decodes) * self.drafts)

    @property
    def num_rows(self) -> int:
        return self.num_decode_rows + len(self.prefills)

    @property
    def num_tokens(self) -> int:
        return self.num_decode_rows + sum(len(row.token_ids) for row in self.prefills)

    @property
    def demand(self) -> Demand:
        tokens = self.num_tokens or int(self.encode is not None)  # it needs a step, though no row
        drafting, shares = len(self.drafting), bool(self.prefixes)
        return Demand(tokens, bool(self.prefills), self.drafts, drafting, shares, self.adapted)


class GraphMode(StrEnum):
    EAGER = "eager"
    PIECEWISE = "piecewise"
    DECODE = "decode"


@dataclass(frozen=True, slots=True)
class StepShape:
    """How a step runs, the same on every rank."""

    mode: GraphMode
    num_tokens: int  # the bucket, or in an eager step the tokens of the largest shard
    drafts: int = 0  # the most that any shard verifies
    draft_shape: "StepShape | None" = None  # of the passes that make them, a row a sequence
    next_drafts: int = 0  # the most that a shard's next plan may have
    shares: bool = False  # whether any shard has shared prefixes
    adapted: bool = False  # whether any shard has adapters
    adapter_loads: tuple[AdapterLoad, ...] = ()  # of all shards, whose tokens may come here
    prefills: bool = field(default=False, compare=False)  # in any shard. Only leaders know.

    @property
    def tiled(self) -> bool:
        """Whether decode rows read pages together: a sequence's drafts, or a shared prefix's."""
        return self.drafts > 0 or self.shares

    @property
    def graph_key(self) -> tuple[GraphMode, int, bool, bool]:
        """Steps with tiles or adapters have graphs of their own, so plain ones pay for neither."""
        tiled = self.mode is GraphMode.DECODE and self.tiled
        return self.mode, self.num_tokens, tiled, self.adapted

    def tokens_run(self, plan: StepPlan) -> int:
        """Return how many tokens a shard runs, padding included. No kernel takes zero."""
        return max(plan.num_tokens, 1) if self.mode is GraphMode.EAGER else self.num_tokens


def halves_of(rows: int) -> tuple[slice, slice]:
    """Split a step of 16 rows or more. The second half starts aligned, as kernels expect."""
    cut = -(-rows // 16) * 8
    return slice(0, cut), slice(cut, rows)


REJECTED = -1


@dataclass(frozen=True, slots=True)
class StepResult:
    """One token for each row of the plan. A row that does not sample has a meaningless one.

    The row of a wrong draft has REJECTED, and so have those of the drafts after it.
    """

    token_ids: Sequence[int]
    logprobs: Mapping[int, TokenLogprobs]  # by row, for the rows that asked
    scores: Sequence[tuple[TokenLogprobs, ...]] = ()  # for each of the plan's
    # Only with text drafts. In a sequence's first row: how many it has for its next step.
    strengths: Sequence[int] = ()
    vectors: Sequence[bytes] = ()  # of float32s, by row. A pooling model has these and no tokens.
