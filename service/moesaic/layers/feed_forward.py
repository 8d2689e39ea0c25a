"""Feed-forward layers: dense, and a mixture of experts."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from moesaic.core.layout import Slices
from moesaic.core.model_config import ExpertsConfig
from moesaic.kernels import ops
from moesaic.layers.context import StepContext
from moesaic.layers.linear import Linear, parameter
from moesaic.parallel.dispatch import RoutedTokens

# Scratch grows with the rows received, and a large group's are mostly other ranks' work.
MAX_EXPERT_ROWS = 16384


class GatedMlp(nn.Module):
    def __init__(self, hidden: int, slices: Slices, *, bias: bool) -> None:
        super().__init__()
        inner = len(slices.mlp)
        self.gate_up = Linear(hidden, 2 * inner, bias=bias)
        self.down = Linear(inner, hidden, bias=bias and slices.adds_bias)

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor:
        gated = x.new_empty((x.shape[0], self.down.weight.shape[1]))
        ops.silu_gate(gated, self.gate_up(x))
        return ctx.shard.all_reduce(self.down(gated))


class SharedExpert(GatedMlp):
    def __init__(self, hidden: int, slices: Slices) -> None:
        super().__init__(hidden, slices, bias=False)
        self.gate = parameter(1, hidden)


class ExpertRouter(nn.Module):
    def __init__(self, hidden: int, config: ExpertsConfig) -> None:
        super().__init__()
        self.config = config
        self.gate = Linear(hidden, config.count)

    def forward(self, x: Tensor, ctx: StepContext) -> RoutedTokens:
        expert_ids = x.new_empty((x.shape[0], self.config.top_k), dtype=torch.int32)
        weights = torch.empty_like(expert_ids, dtype=torch.float32)
        ops.route(expert_ids, weights, self.gate(x), ctx.inputs.token_rows, self.config.renormalize)
        return RoutedTokens(x, expert_ids, weights)


class MixtureOfExperts(nn.Module):
    def __init__(self, hidden: int, config: ExpertsConfig, slices: Slices, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.router = ExpertRouter(hidden, config)
        slots, inner = len(slices.experts), len(slices.expert_inner)
        self.gate_up = parameter(slots, 2 * inner, hidden)
        self.down = parameter(slots, hidden, inner)
        self.shared = SharedExpert(hidden, slices) if config.shared else None

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor:
        work = ctx.dispatcher.dispatch(self.layer, self.router(x, ctx), ctx.shape, ctx.graph_break)
        for results, hidden, ids, weights in _in_chunks(work.results, *work.tokens):
            ops.run_experts(results, hidden, ids, weights, self.gate_up, self.down, work.spread)
        out = ctx.dispatcher.combine(work.results, len(x), ctx.shape, ctx.graph_break)
        if self.shared is not None:
            ops.add_gated(out, self.shared(x, ctx), x, self.shared.gate)
        return out


def _in_chunks(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Chunks are about equal and start aligned, so that none needs a kernel variant of its own."""
    rows = len(tensors[0])
    if rows <= MAX_EXPERT_ROWS:
        return [tensors]
    size = 16 * math.ceil(rows / math.ceil(rows / MAX_EXPERT_ROWS) / 16)
    return zip(*(tensor.split(size) for tensor in tensors), strict=True)
