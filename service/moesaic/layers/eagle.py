"""EAGLE-3's layer. As in the MTP head, position p holds token p with the state at p - 1."""

from dataclasses import replace

import torch
from torch import Tensor

from moesaic.kernels import ops
from moesaic.kernels.inputs import StepInputs
from moesaic.layers.attention import Attention
from moesaic.layers.context import StepContext
from moesaic.layers.draft_model import DraftModel, DraftPages
from moesaic.layers.linear import Linear, parameter
from moesaic.models.spec import DrafterSpec, EagleSpec, Part


class Eagle(DraftModel):
    """`carried` holds states from earlier steps, where `carried_at` says."""

    def __init__(self, drafter: DrafterSpec, design: EagleSpec, part: Part) -> None:
        # The attention's own norm is the first of `input_norms`.
        first, mlp = drafter.model.sublayers
        model = replace(drafter.model, sublayers=(replace(first, pre_norm=None), mlp))
        super().__init__(replace(drafter, model=model), part)
        self.design, hidden, taps = design, model.hidden_size, len(drafter.taps)
        [op] = self.attentions
        op.qkv = Linear(2 * hidden, op.spec.projected_size, bias=op.spec.qkv_bias)
        self.input_norms = parameter(2, hidden)  # of the embedding, and of the state
        self.joint_norm = parameter(taps * hidden) if design.norms_all_taps else None
        self.tap_norms = parameter(taps, hidden) if design.norms_each_tap else None

    def fused(self, out: Tensor, tapped: Tensor) -> None:
        """Make one state of a token's taps, which are overwritten."""
        if self.joint_norm is not None:
            ops.rms_norm(tapped, tapped, self.joint_norm, self.spec.norm.eps)
        if self.tap_norms is not None:
            each = tapped.view(len(tapped), *self.tap_norms.shape)
            normed = torch.rms_norm(each, each.shape[2:], eps=self.spec.norm.eps)
            torch.mul(normed, self.tap_norms, out=each)
        self.fuse(tapped, out)

    def remember(
        self, fused: Tensor, carried: Tensor, cache: DraftPages, inputs: StepInputs
    ) -> None:
        """Cache the target's step. With one layer, keys and values need no attention."""
        cache.remember(self.attentions[0], self._pairs(fused, carried, inputs, 1), inputs)

    def draft(self, state: Tensor, carried: Tensor, cache: DraftPages, ctx: StepContext) -> Tensor:
        """Run a token a row, and return what the head reads. `state` passes from draft to draft."""
        inputs = ctx.inputs

        def attend(op: Attention, projected: Tensor) -> Tensor:
            [pages], windows = cache.layers, (op.spec.window, cache.window)
            queries = cache.store(op, projected, pages, cache.placed(inputs))
            rows = inputs.page_table, inputs.token_rows, inputs.key_counts
            window = min(filter(None, windows), default=None)
            results = torch.empty_like(queries)
            # No state stands before position 0.
            ops.paged_attention(results, queries, pages, *rows, op.spec.scale, 1, window)
            return results

        pairs, normed = self._pairs(state, carried, inputs, 0), torch.empty_like(state)
        if self.design.norm_before_residual:
            state.copy_(pairs[:, state.shape[1] :])
        else:
            opened = inputs.carried_at
            torch.where(opened[:, None] >= 0, carried[opened], state, out=state)
        self.run_layers(normed, state, pairs, attend, ctx)
        if self.design.norm_output:
            state.copy_(normed)
        return normed

    def _pairs(self, states: Tensor, carried: Tensor, inputs: StepInputs, back: int) -> Tensor:
        pairs, eps = states.new_empty((len(states), 2 * states.shape[1])), self.spec.norm.eps
        ops.pair_with_previous(pairs, states, carried, self.input_norms, inputs, back, eps)
        return pairs
