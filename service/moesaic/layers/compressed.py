"""Compressed attention, as in DeepSeek-V4."""

from torch import Tensor, nn

from moesaic.kernels import ops
from moesaic.kernels.compressed_inputs import Pooling
from moesaic.layers.context import StepContext
from moesaic.layers.linear import ExactLinear, Linear, parameter
from moesaic.models.spec import CompressedSpec, ModelSpec
from moesaic.parallel.collectives import Unsummed


class Compressor(nn.Module):
    """What pools tokens into entries of one size, besides its rows of the layer's projection."""

    def __init__(self, spec: CompressedSpec, size: int, first: int) -> None:
        super().__init__()
        self.first, self.width = first, size * spec.span // spec.ratio
        self.bias = parameter(spec.ratio, self.width, float32=True)
        self.norm = parameter(size)


class CompressedAttention(nn.Module):
    def __init__(self, spec: CompressedSpec, model: ModelSpec, layer: int) -> None:
        """`spec` has this rank's sizes."""
        super().__init__()
        self.spec, self.layer, self._eps, hidden = spec, layer, model.norm.eps, model.hidden_size
        self.down = Linear(hidden, spec.query_rank + spec.head_dim)
        self.query_norm, self.key_norm = parameter(spec.query_rank), parameter(spec.head_dim)
        self.query_up = Linear(spec.query_rank, spec.queries_size)
        self.sinks = parameter(spec.heads, float32=True)
        self.pool = (
            ExactLinear(hidden, spec.sources_size + spec.index_heads) if spec.ratio else None
        )
        self.compressors = [Compressor(spec, spec.head_dim, 0)] if spec.ratio else []
        if spec.indexer:
            self.compressors.append(Compressor(spec, spec.indexer.head_dim, 4 * spec.head_dim))
        self._compressors = nn.ModuleList(self.compressors)
        # Never quantised, so that one product serves all groups.
        inputs = spec.heads * spec.head_dim // spec.groups
        self.group_down = parameter(spec.groups, spec.group_rank, inputs)
        self.out = Linear(spec.groups * spec.group_rank, hidden)

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor | Unsummed:
        pages, tokens, (query, key) = ctx.caches.compressed[self.layer], len(x), self._project(x)
        ops.rms_norm(normed := query.new_empty(query.shape), query, self.query_norm, self._eps)
        asked = self.query_up(normed, pages.asked[:tokens])
        pages.store(self.layer, asked, key, self.key_norm, self.pool(x) if self.pool else None)
        poolings = [Pooling(each.bias, each.norm, each.first) for each in self.compressors]
        step = tokens, ctx.shape.mode, ctx.graph_break
        attended = pages.attend(self.layer, self.sinks, poolings, *step)
        grouped = x.new_empty((tokens, *self.group_down.shape[:2]))
        ops.linear_by_head(grouped, attended.view(tokens, self.spec.groups, -1), self.group_down.mT)
        return ctx.shard.to_sum(self.out(grouped.flatten(1)))

    def remember(self, x: Tensor, ctx: StepContext) -> None:
        """Cache the tokens' keys, which is all that a layer without entries keeps."""
        assert self.pool is None
        ctx.caches.compressed[self.layer].store(
            self.layer, None, self._project(x)[1], self.key_norm, None
        )

    def _project(self, x: Tensor) -> tuple[Tensor, ...]:
        projected: Tensor = self.down(x)
        return projected.tensor_split([self.spec.query_rank], dim=1)
