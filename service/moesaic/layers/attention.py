"""Grouped-query attention."""

import torch
from torch import Tensor, nn

from moesaic.kernels import ops
from moesaic.layers.context import StepContext
from moesaic.layers.linear import Linear, gains, parameter
from moesaic.models.spec import AttentionSpec, ModelSpec, QkNorm, first_after_caches
from moesaic.parallel.collectives import Collectives, Unsummed
from moesaic.quant.plain import Plain


class Attention(nn.Module):
    def __init__(self, spec: AttentionSpec, model: ModelSpec, layer: int) -> None:
        """`spec` has this rank's sizes."""
        super().__init__()
        self.spec, self.layer, self._eps = spec, layer, model.norm.eps
        # No later sublayer carries its result for one token over to another.
        last = model.sublayers[first_after_caches(model.sublayers) - 1]
        self._is_last = last.layer == layer and isinstance(last.op, AttentionSpec)
        self.qkv = Linear(model.hidden_size, spec.projected_size, bias=spec.qkv_bias)
        # Each holds the queries' gains, then the keys' if it has keys.
        self.head_norms = self.whole_norms = None
        if spec.qk_norm is QkNorm.EACH_HEAD:
            self.head_norms = gains(model.norm, 1 + (spec.reads_layer is None), spec.head_dim)
        elif spec.qk_norm is QkNorm.ALL_HEADS:
            self.whole_norms = gains(model.norm, spec.query_size + spec.key_size)
        self.sinks = parameter(spec.heads, float32=True) if spec.sinks else None
        self.out = Linear(spec.query_size, model.hidden_size, bias=spec.out_bias)

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor | Unsummed:
        projected, pages = self._project(x, ctx), ctx.caches.keys_and_values[self.layer]
        if self._is_last and ctx.last_tokens is not None:
            attended = pages.attend_for(ctx.last_tokens, self.layer, self.sinks, len(x))
        else:
            attended = pages.attend(self.layer, self.sinks, len(x), ctx.shape.mode, ctx.graph_break)
        if self.spec.gated:
            ops.sigmoid_gate(attended, attended, projected[:, -attended.shape[1] :])
        return ctx.shard.to_sum(self.out(attended))

    def remember(self, x: Tensor, ctx: StepContext) -> None:
        """Cache the tokens' keys and values. An MTP head does so in every step, drafts or none."""
        if isinstance(self.qkv.format, Plain) and self.whole_norms is None:
            pages = ctx.caches.keys_and_values[self.layer]
            pages.store(self.layer, self.keys_and_values(x), self.head_norms, only_keys=True)
        else:
            self._project(x, ctx)

    def keys_and_values(self, x: Tensor) -> Tensor:
        """Project those, after the one query that their kernel needs. Only for plain weights."""
        spec, bias = self.spec, self.qkv.bias
        rows = slice(spec.query_size - spec.head_dim, spec.query_size + 2 * spec.key_size)
        projected = x.new_empty((len(x), rows.stop - rows.start))
        ops.linear(projected, x, self.qkv.weight[rows], None if bias is None else bias[rows])
        return projected

    def _project(self, x: Tensor, ctx: StepContext) -> Tensor:
        """Cache the tokens' keys and values, and return all their projections."""
        projected: Tensor = self.qkv(x)
        if self.whole_norms is not None:
            self._norm_over_all_heads(projected, self.whole_norms, ctx.shard)
        pages = ctx.caches.keys_and_values[self.layer]
        pages.store(self.layer, projected, self.head_norms)
        return projected

    def _norm_over_all_heads(self, projected: Tensor, norms: Tensor, shard: Collectives) -> None:
        """Norm the queries, and the keys, over the heads of all ranks.

        The mean of the ranks' means is the whole's, even where they share a KV head.
        """
        means = projected.new_empty((len(projected), 2), dtype=torch.float32)
        queries, keys = self.spec.query_size, self.spec.key_size
        ops.qk_mean_squares(means, projected, queries, keys, 1 / shard.size)
        ops.qk_normalize(projected, shard.all_reduce(means), norms, queries, self._eps)
