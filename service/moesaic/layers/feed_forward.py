"""Feed-forward layers: dense, and a mixture of experts."""

import torch
from torch import Tensor, nn

from moesaic.core.model_config import ExpertsConfig
from moesaic.kernels import ops
from moesaic.layers.context import StepContext
from moesaic.layers.linear import Linear, parameter
from moesaic.parallel.dispatch import RoutedTokens


class GatedMlp(nn.Module):
    def __init__(self, hidden: int, inner: int, *, bias: bool) -> None:
        super().__init__()
        self.gate_up = Linear(hidden, 2 * inner, bias=bias)
        self.down = Linear(inner, hidden, bias=bias)

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor:
        gated = x.new_empty((x.shape[0], self.down.weight.shape[1]))
        ops.silu_gate(gated, self.gate_up(x))
        out: Tensor = self.down(gated)
        return out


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
    def __init__(self, hidden: int, config: ExpertsConfig) -> None:
        super().__init__()
        self.router = ExpertRouter(hidden, config)
        self.gate_up = parameter(config.count, 2 * config.intermediate_size, hidden)
        self.down = parameter(config.count, hidden, config.intermediate_size)

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor:
        tokens = ctx.dispatcher.dispatch(self.router(x, ctx), ctx.shape)
        results = torch.empty_like(tokens.hidden)
        ops.run_experts(results, *tokens, self.gate_up, self.down)
        return ctx.dispatcher.combine(results, ctx.shape)
