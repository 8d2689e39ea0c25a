"""Per-layer embeddings: what makes them, and the sublayer that reads one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moesaic.kernels import ops
from moesaic.layers.context import StepContext
from moesaic.layers.linear import Linear, gains, parameter
from moesaic.models.spec import LayerInputSpec, ModelSpec


class LayerEmbedding(nn.Module):
    """Joins a token's row of a table with a projection of its embedding, or of its image's."""

    def __init__(self, spec: LayerInputSpec, model: ModelSpec) -> None:
        super().__init__()
        self._spec, self._vision, self._eps = spec, model.vision, model.norm.eps
        self.table = parameter(spec.vocab_size, model.num_layers * spec.width)
        self.projection = Linear(model.hidden_size, model.num_layers * spec.width)
        self.norm = gains(model.norm, spec.width)

    def forward(self, embeddings: Tensor, token_ids: Tensor) -> Tensor:
        """Return [tokens, layers, width]."""
        width, hidden = self._spec.width, embeddings.shape[1]
        if self._vision:
            in_image = token_ids == self._vision.image_token_id
            token_ids = token_ids.masked_fill(in_image, self._spec.image_stand_in)
        projected = self.projection(embeddings)
        ops.embed(rows := torch.empty_like(projected), token_ids, self.table, width**0.5)
        by_layer = projected.mul_(hidden**-0.5).view(-1, width)
        ops.rms_norm(by_layer, by_layer, self.norm, self._eps)
        return rows.add_(projected).mul_(2**-0.5).view(len(rows), -1, width)


class LayerInput(nn.Module):
    def __init__(self, spec: LayerInputSpec, hidden: int, layer: int) -> None:
        super().__init__()
        self._layer = layer
        self.gate, self.down = Linear(hidden, spec.width), Linear(spec.width, hidden)

    def forward(self, x: Tensor, ctx: StepContext) -> Tensor:
        assert ctx.layer_inputs is not None
        gate = F.gelu(self.gate(x), approximate="tanh")
        out: Tensor = self.down(gate.mul_(ctx.layer_inputs[:, self._layer]))
        return out
