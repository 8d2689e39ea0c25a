"""Per-layer embeddings: each layer reads a short vector of its own for every token."""

from dataclasses import dataclass
from typing import Self

from moesaic.models.spec.op import Cost, OpSpec, Usage
from moesaic.models.spec.part import Part


@dataclass(frozen=True, kw_only=True)
class LayerInputSpec(OpSpec):
    """`down(gelu(gate(x)) * the layer's input)`. It is small, so every rank runs all of it."""

    MODULE = ""
    REPLICATED = True

    width: int
    vocab_size: int  # of the table that all layers' inputs come from
    image_stand_in: int  # the token that is looked up there for an image's

    def shard(self, part: Part) -> Self:
        return self

    def cost(self, usage: Usage) -> Cost:
        """The third matrix is its share of the projection that makes the inputs."""
        return Cost(weights=3 * usage.hidden * self.width, activations=2 * self.width)
