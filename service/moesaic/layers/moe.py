"""A mixture of experts (MoE)."""

import math
from collections.abc import Iterable
from functools import cache, partial

import torch
from torch import Tensor, nn

from moesaic.kernels import ops
from moesaic.kernels.expert_inputs import ExpertExtras
from moesaic.layers.context import StepContext
from moesaic.layers.linear import ExactLinear, Linear, Matrix, parameter
from moesaic.layers.mlp import Mlp
from moesaic.layers.pacing import Paced, Trip
from moesaic.layers.updates import ExpertUpdates
from moesaic.models.spec import ModelSpec, MoeSpec, RoutingSpec
from moesaic.parallel.collectives import Unsummed
from moesaic.parallel.dispatch import RoutedTokens

# Scratch grows with the rows received, and a large group's are mostly other ranks' work.
MAX_EXPERT_ROWS = 16384


class ExpertRouter(nn.Module):
    def __init__(self, spec: RoutingSpec, hidden: int, token_ids: int = 0) -> None:
        """With `token_ids`, a table has the experts of each."""
        super().__init__()
        self.spec = spec
        assert not (spec.logit_bias and spec.float32_logits), "that product takes no bias"
        self.gate = ExactLinear(hidden, spec.experts, bias=spec.logit_bias)
        steered = spec.corrected and not token_ids
        self.bias = parameter(spec.experts, float32=True) if steered else None
        table = torch.empty((token_ids, spec.top_k), dtype=torch.int32, device="meta")
        self.table = nn.Parameter(table, requires_grad=False) if token_ids else None
        self.scales = parameter(spec.experts, float32=True) if spec.expert_scales else None

    def forward(self, x: Tensor, ctx: StepContext) -> RoutedTokens:
        if self.spec.float32_logits:
            logits = x.new_empty((x.shape[0], self.spec.experts), dtype=torch.float32)
            ops.float32_linear(logits, x, self.gate.weight)
            if updates := self.gate.running_updates:
                updates.add(logits, logits, x, None)
        else:
            logits = self.gate(x)
        expert_ids = x.new_empty((x.shape[0], self.spec.top_k), dtype=torch.int32)
        weights = torch.empty_like(expert_ids, dtype=torch.float32)
        rows = ctx.inputs.token_rows
        if self.table is None:
            ops.route(expert_ids, weights, logits, self.bias, rows, self.spec, self.scales)
        else:
            token_ids = ctx.inputs.token_ids
            ops.route_by_token(expert_ids, weights, logits, self.table, token_ids, rows, self.spec)
        return RoutedTokens(x, expert_ids, weights)


class RoutedExperts(nn.Module):
    """A rank's experts, as two stacks of one format. Each parameter has a row for each expert."""

    def __init__(self, spec: MoeSpec, count: int, hidden: int) -> None:
        super().__init__()
        self.activation, height = spec.activation, spec.activation.projections * spec.width
        self.gate_up, self.down = Matrix(count, height, hidden), Matrix(count, hidden, spec.width)
        self.gate_up_bias = parameter(count, height) if spec.gate_up_bias else None
        self.down_bias = parameter(count, hidden) if spec.down_bias else None
        self.updates: ExpertUpdates | None = None  # if adapters may change them

    @property
    def running_updates(self) -> ExpertUpdates | None:
        return self.updates if self.updates and self.updates.step.tiles else None

    def forward(self, out: Tensor, tokens: RoutedTokens, spread: int) -> None:
        gate_up = self.gate_up
        extras = ExpertExtras(self.activation, self.gate_up_bias, self.down_bias)
        if updates := self.running_updates:
            stacks = gate_up.format.stacks(gate_up.params, self.down.params, self.activation)
            updates.run(out, tokens, stacks, spread, extras)
        else:
            gate_up.format.experts(out, tokens, gate_up.params, self.down.params, spread, extras)


class MixtureOfExperts(nn.Module):
    def __init__(self, spec: MoeSpec, model: ModelSpec, layer: int, local_experts: int) -> None:
        """`spec` has this rank's sizes."""
        super().__init__()
        self.layer, hidden = layer, model.hidden_size
        self.router = ExpertRouter(spec.routing, hidden, spec.by_token * model.vocab_size)
        # Each rank holds both whole, which spares two exchanges.
        self.to_latent = Linear(hidden, spec.latent_size) if spec.latent_size else None
        self.from_latent = Linear(spec.latent_size, hidden) if spec.latent_size else None
        self.experts = RoutedExperts(spec, local_experts, spec.token_size(hidden))
        self.shared = Mlp(spec.shared, hidden) if spec.shared else None
        self.shared_gate = ExactLinear(hidden, 1) if spec.shared and spec.shared_gate else None

    def paced(
        self, x: Tensor, ctx: StepContext, routed: RoutedTokens | None = None
    ) -> Paced[Tensor | Unsummed]:
        routed, dispatcher = routed or self.router(x, ctx), ctx.dispatcher
        if ctx.caches.routed is not None:
            ctx.caches.routed.note(self.layer, routed.expert_ids, ctx.first_token)
        if updates := self.experts.running_updates:
            updates.mark(routed)
        if self.to_latent is not None:
            routed = routed._replace(hidden=self.to_latent(x))
        # It runs once: while the tokens travel if it can, and otherwise after the experts.
        shared = None if self.shared is None else cache(partial(self.shared.addend, x))
        step = ctx.shape, ctx.graph_break
        work = yield Trip(partial(dispatcher.dispatch, self.layer, routed, *step), shared)
        for results, tokens in _in_chunks(work.results, work.tokens):
            self.experts(results, tokens, work.spread)
        addend = None if shared is None else shared()
        combine = dispatcher.combine if shared is None else dispatcher.combine_as_addend
        result = yield Trip(partial(combine, work.results, len(x), *step))
        out = result.addend if isinstance(result, Unsummed) else result
        if self.from_latent is not None:
            out = self.from_latent(out)
        if addend is not None and (gate := self.shared_gate) is not None:
            if gate.running_updates:
                out.addcmul_(addend, gate(x).sigmoid())
            else:
                ops.add_gated(out, addend, x, gate.weight)
        elif addend is not None:
            out.add_(addend)
        return ctx.shard.to_sum(out) if isinstance(result, Unsummed) else out


def _in_chunks(results: Tensor, tokens: RoutedTokens) -> Iterable[tuple[Tensor, RoutedTokens]]:
    """Split the rows into aligned, near-equal chunks, so none needs its own kernel variant."""
    rows = len(results)
    if rows <= MAX_EXPERT_ROWS:
        return [(results, tokens)]
    size = 16 * math.ceil(rows / math.ceil(rows / MAX_EXPERT_ROWS) / 16)
    chunks = (slice(first, first + size) for first in range(0, rows, size))
    return [(results[chunk], tokens.rows(chunk)) for chunk in chunks]
