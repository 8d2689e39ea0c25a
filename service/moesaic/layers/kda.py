"""Kimi delta attention (KDA): DeltaNet with a decay for each key channel."""

from torch import Tensor, nn

from moesaic.kernels import ops
from moesaic.kernels.delta_inputs import DeltaWeights
from moesaic.layers.context import StepContext
from moesaic.layers.linear import ExactLinear, Linear, parameter
from moesaic.models.spec import KdaSpec
from moesaic.parallel.collectives import Unsummed


class Kda(nn.Module):
    def __init__(self, spec: KdaSpec, hidden: int, layer: int) -> None:
        """`spec` has this rank's sizes."""
        super().__init__()
        self.spec, self.layer = spec, layer
        self.projection = Linear(hidden, spec.channels)
        # The output gate and the decays pass through `key_dim` values each. The rates follow those.
        self.narrow = ExactLinear(hidden, spec.narrow_size)
        self.widening = parameter(2, spec.value_size, spec.key_dim)
        self.conv = parameter(spec.channels, spec.conv_width)
        self.log_decay_rate = parameter(spec.value_heads, float32=True)
        self.decay_bias = parameter(spec.value_size, float32=True)
        self.norm = parameter(spec.value_dim, float32=True)
        self.out = Linear(spec.value_size, hidden)

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor | Unsummed:
        spec, states = self.spec, ctx.caches.recurrent[self.layer]
        sizes = [spec.channels, 2 * spec.value_size, spec.narrow_size]
        channels, wide, narrow = states.projected[: len(x)].split(sizes, 1)
        self.narrow(x, narrow)
        narrow = narrow[:, : 2 * spec.key_dim].unflatten(1, (2, -1))
        ops.linear_by_head(wide.unflatten(1, (2, -1)), narrow, self.widening.mT)
        self.projection(x, channels)  # last, so that the matrices load while it ends
        weights = DeltaWeights(
            self.conv, self.log_decay_rate, self.decay_bias, self.norm, floor=spec.floor
        )
        results = states.run(self.layer, len(x), weights, ctx.shape.mode, ctx.graph_break)
        return ctx.shard.to_sum(self.out(results))
