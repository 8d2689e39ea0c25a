"""Gated DeltaNet."""

from torch import Tensor, nn

from moesaic.kernels.delta_inputs import DeltaWeights
from moesaic.layers.context import StepContext
from moesaic.layers.linear import ExactLinear, Linear, parameter
from moesaic.models.spec import DeltaNetSpec
from moesaic.parallel.collectives import Unsummed


class DeltaNet(nn.Module):
    def __init__(self, spec: DeltaNetSpec, hidden: int, layer: int, *, quantized: bool) -> None:
        """`spec` has this rank's sizes."""
        super().__init__()
        self.spec, self.layer = spec, layer
        # Quantised checkpoints leave the rates and decays exact, so they need their own product.
        apart = 2 * spec.value_heads * quantized
        self._width = spec.projected_size - apart
        self.projection = Linear(hidden, self._width)
        self.gates = ExactLinear(hidden, apart) if apart else None
        self.conv = parameter(spec.channels, spec.conv_width)
        self.log_decay_rate = parameter(spec.value_heads, float32=True)
        self.decay_bias = parameter(spec.value_heads, float32=True)
        self.norm = parameter(spec.value_dim, float32=True)
        self.out = Linear(spec.value_size, hidden)

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor | Unsummed:
        states = ctx.caches.recurrent[self.layer]
        projected = states.projected[: len(x)]
        self.projection(x, projected[:, : self._width])
        if self.gates is not None:
            self.gates(x, projected[:, self._width :])
        weights = DeltaWeights(self.conv, self.log_decay_rate, self.decay_bias, self.norm)
        results = states.run(self.layer, len(x), weights, ctx.shape.mode, ctx.graph_break)
        return ctx.shard.to_sum(self.out(results))
