"""Mamba-2."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moesaic.kernels import ops
from moesaic.kernels.delta_inputs import DeltaWeights
from moesaic.layers.context import StepContext
from moesaic.layers.linear import Linear, parameter
from moesaic.models.spec import Mamba2Spec, ModelSpec
from moesaic.parallel.collectives import Collectives, Unsummed


class Mamba2(nn.Module):
    def __init__(self, spec: Mamba2Spec, model: ModelSpec, layer: int) -> None:
        """`spec` has this rank's sizes."""
        super().__init__()
        self.spec, self.layer, self._eps = spec, layer, model.norm.eps
        self.projection = Linear(model.hidden_size, spec.projected_size)
        self.conv = parameter(spec.channels, spec.conv_width)
        self.conv_bias = parameter(spec.channels) if spec.conv_bias else None
        self.log_decay_rate = parameter(spec.value_heads, float32=True)
        self.decay_bias = parameter(spec.value_heads, float32=True)
        self.skip = parameter(spec.value_heads, float32=True)
        self.norm = parameter(spec.key_heads, spec.value_size // spec.key_heads)
        self.out = Linear(spec.value_size, model.hidden_size)
        self._gate = slice(spec.channels, spec.channels + spec.value_size)

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor | Unsummed:
        states = ctx.caches.recurrent[self.layer]
        gate = self.projection(x, states.projected[: len(x)])[:, self._gate]
        weights = DeltaWeights(
            self.conv, self.log_decay_rate, self.decay_bias, None, self.conv_bias, self.skip
        )
        results = states.run(self.layer, len(x), weights, ctx.shape.mode, ctx.graph_break)
        if self.spec.group_ranks == 1:
            ops.gate_and_norm(
                normed := torch.empty_like(results), results, gate, self.norm, self._eps
            )
        else:
            normed = self._norm_across_ranks(results, gate, ctx.shard)
        return ctx.shard.to_sum(self.out(normed))

    def _norm_across_ranks(self, x: Tensor, gate: Tensor, shard: Collectives) -> Tensor:
        """Norm this rank's part of a group, whose other heads are on its neighbours."""
        gated, ranks = x.float() * F.silu(gate.float()), self.spec.group_ranks
        means = gated.new_zeros((shard.size // ranks, len(x), 1))
        own = means[shard.rank // ranks]
        own.add_(gated.square().mean(1, keepdim=True), alpha=1 / ranks)
        shard.all_reduce(means)
        return (gated * torch.rsqrt(own + self._eps) * self.norm).to(x.dtype)
