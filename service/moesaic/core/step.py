"""The values that describe one step, from its plan to its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from moesaic.core.sequence import SamplingParams, TokenLogprobs

PAGE_SIZE = 16


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


@dataclass(frozen=True, slots=True)
class Capacity:
    """The sizes that the scheduler keeps to, and that the runner allocates for."""

    max_rows: int
    max_step_tokens: int
    max_model_len: int
    num_pages: int


class DecodeRow(NamedTuple):
    """Runs the slot's last sampled token. Only the device knows that token and its position."""

    slot: int


class PrefillRow(NamedTuple):
    """Runs tokens that the host knows, from position `start`."""

    slot: int
    start: int
    token_ids: Sequence[int]
    samples: bool  # false of every chunk but a prompt's last


class Admission(NamedTuple):
    """A sequence takes over a slot, for the first time or after preemption."""

    slot: int
    sampling: SamplingParams
    choice: int
    prompt_ids: Sequence[int]
    output_ids: Sequence[int]


class PageGrant(NamedTuple):
    """Pages for a slot's page table, from index `first` on."""

    slot: int
    first: int
    pages: Sequence[int]


@dataclass(frozen=True, slots=True)
class StepPlan:
    """A step's rows: the decodes, then the prefills. A row's type states its phase."""

    decodes: tuple[DecodeRow, ...] = ()
    prefills: tuple[PrefillRow, ...] = ()
    admissions: tuple[Admission, ...] = ()
    grants: tuple[PageGrant, ...] = ()

    @property
    def slots(self) -> list[int]:
        return [row.slot for row in self.decodes] + [row.slot for row in self.prefills]

    @property
    def num_rows(self) -> int:
        return len(self.decodes) + len(self.prefills)

    @property
    def num_tokens(self) -> int:
        return len(self.decodes) + sum(len(row.token_ids) for row in self.prefills)


class GraphMode(StrEnum):
    EAGER = "eager"
    PIECEWISE = "piecewise"
    DECODE = "decode"


@dataclass(frozen=True, slots=True)
class StepShape:
    """How a step runs, the same on every rank. It keys the captured graphs."""

    mode: GraphMode
    num_tokens: int  # the bucket, or in an eager step the tokens of the largest shard

    def tokens_run(self, plan: StepPlan) -> int:
        """Return how many tokens a shard runs, padding included. No kernel takes zero."""
        return max(plan.num_tokens, 1) if self.mode is GraphMode.EAGER else self.num_tokens


@dataclass(frozen=True, slots=True)
class StepResult:
    """One token for each row of the plan. A row that does not sample has a meaningless one."""

    token_ids: Sequence[int]
    logprobs: Mapping[int, TokenLogprobs]  # by row, for the rows that asked
