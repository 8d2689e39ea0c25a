"""A step's tokens and logprobs, on their way to the host."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moesaic.core.sequence import LOWEST_LOGPROB, MAX_TOP_LOGPROBS, TokenLogprobs
from moesaic.core.step import StepResult
from moesaic.kernels.reference.sampling import finite
from moesaic.runner.host_copies import HostCopies
from moesaic.runner.slots import NO_LOGPROBS


class PendingResult:
    def __init__(
        self, sampled: Tensor, logits: Tensor, scale: float, wanted: NDArray[np.int64]
    ) -> None:
        """`wanted` is each row's number of top logprobs, or NO_LOGPROBS."""
        self._wanted = wanted
        results = [sampled]
        if (wanted != NO_LOGPROBS).any():
            logprobs = finite(logits.float() * scale).log_softmax(1).clamp_(min=LOWEST_LOGPROB)
            top = logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[1]))
            tokens = sampled.clamp(min=0)[:, None]  # a rejected row has none
            results += [logprobs.gather(1, tokens)[:, 0], top.indices, top.values]
        self._copies = HostCopies(*results)

    @property
    def overlaps(self) -> bool:
        """Whether the host can work while the step runs. The CPU has finished it already."""
        return self._copies.done is not None

    def wait(self) -> StepResult:
        token_ids, *columns = (copy.tolist() for copy in self._copies.wait())
        logprobs = {}
        for row, (sampled, ids, values) in enumerate(zip(*columns, strict=True)):
            if (count := self._wanted[row]) != NO_LOGPROBS:
                top = tuple(zip(ids[:count], values[:count], strict=True))
                logprobs[row] = TokenLogprobs(sampled, top)
        return StepResult(token_ids, logprobs)
