"""Forces a number of tokens a step, since random weights accept no draft. The text is nonsense."""

import math
from functools import cached_property

import torch
from torch import Tensor

from moesaic.core.step import StepPlan
from moesaic.kernels.inputs import StepInputs
from moesaic.runner.runner import Runner

_NO_TOKEN = -2  # which no sample equals


class ForcedRunner(Runner):
    """Does all the work of drafting and verifying, and then overrules the comparison."""

    tokens_per_step = 1.0  # on average, for a sequence that has drafts enough
    _steps = 0  # that had drafts

    @cached_property
    def _accepts(self) -> Tensor:
        """The drafts to accept in this step. The graphs read it."""
        return self.slots.state.lengths.new_zeros(())

    def _follow(self, plan: StepPlan) -> None:
        super()._follow(plan)
        self._steps += bool(plan.drafts)
        before, after = (math.floor(self.tokens_per_step * (self._steps + n)) for n in (0, 1))
        self._accepts.fill_(after - before - 1)
        if plan.drafts:  # where text has no match, its rows would be padding and cost nothing
            self.slots.state.next_tokens[:, 1:].random_(self.real_tokens)

    def _accept(self, sampled: Tensor, inputs: StepInputs) -> None:
        drafts, index = (each[1 : len(sampled)] for each in (inputs.token_ids, inputs.draft_index))
        forced = torch.where(index <= self._accepts, sampled[:-1], _NO_TOKEN)
        drafts.copy_(torch.where(index > 0, forced, drafts))
        super()._accept(sampled, inputs)
