"""A step's tokens and logprobs, on their way to the host."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.core.sequence import LOWEST_LOGPROB, TokenLogprobs
from moesaic.core.step import StepResult
from moesaic.kernels.reference.sampling import finite
from moesaic.runner.host_copies import HostCopies
from moesaic.runner.slots import NO_LOGPROBS


class Logprobs(NamedTuple):
    """For some rows of logits: one token's logprob, and the likeliest tokens with theirs."""

    chosen: Tensor
    top_ids: Tensor
    top_values: Tensor

    @classmethod
    def of(cls, logits: Tensor, scale: float, tokens: Tensor, top: int) -> Self:
        logprobs = finite(logits.float() * scale).log_softmax(1).clamp_(min=LOWEST_LOGPROB)
        likeliest = logprobs.topk(min(top, logits.shape[1]))
        # A rejected row has no token, and a prompt may hold ids that are never sampled.
        known = tokens.clamp(0, logits.shape[1] - 1)
        chosen = logprobs.gather(1, known[:, None])[:, 0]
        chosen.masked_fill_(known != tokens, LOWEST_LOGPROB)
        return cls(chosen, likeliest.indices, likeliest.values)

    @classmethod
    def joined(cls, parts: Sequence["Logprobs"]) -> Self:
        return cls._make(map(torch.cat, zip(*parts, strict=True)))


class PendingResult:
    """A launched step's result, which `wait` brings to the host."""

    def __init__(
        self,
        by_row: Tensor,
        logprobs: Logprobs | None,
        wanted: NDArray[np.int64],
        scores: Sequence[Logprobs] = (),
    ) -> None:
        """`by_row` has the tokens, and below them any strengths.

        `wanted` is each row's number of top logprobs, or NO_LOGPROBS.
        """
        self._wanted, self._any_wanted = wanted, logprobs is not None
        if logprobs is not None:
            scores = [*scores, logprobs]
        self._copies = HostCopies(by_row, *(column for each in scores for column in each))

    @property
    def overlaps(self) -> bool:
        """Whether the host can work while the step runs. The CPU has finished it already."""
        return self._copies.done is not None

    def wait(self) -> StepResult:
        (token_ids, *strengths), *columns = (copy.tolist() for copy in self._copies.wait())
        tables = [zip(*columns[at : at + 3], strict=True) for at in range(0, len(columns), 3)]
        logprobs = {
            row: _entry(chosen, ids[:count], values[:count])
            for row, (chosen, ids, values) in enumerate(tables.pop() if self._any_wanted else ())
            if (count := self._wanted[row]) != NO_LOGPROBS
        }
        scores = [tuple(_entry(*row) for row in table) for table in tables]
        return StepResult(token_ids, logprobs, scores, *strengths)


def _entry(chosen: float, ids: list[int], values: list[float]) -> TokenLogprobs:
    return TokenLogprobs(chosen, tuple(zip(ids, values, strict=True)))
