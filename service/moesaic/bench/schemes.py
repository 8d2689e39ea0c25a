"""How many of a model's weights each scheme holds, by its config. Models may mix several."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from torch import nn

from moesaic.checkpoint.declaration import declare_model
from moesaic.core.quantization import PLAIN, Scheme
from moesaic.layers.linear import Matrix
from moesaic.models.spec import Cost, ModelSpec

Counts = Mapping[Scheme, float]  # of weights, or their shares


class SublayerSchemes(NamedTuple):
    """The schemes' shares of what a sublayer's `Cost` counts."""

    weights: Counts
    expert_weights: Counts

    def counts(self, cost: Cost, experts_used: float) -> Counts:
        experts = experts_used * cost.expert_weights
        parts = (self.weights, cost.weights), (self.expert_weights, experts)
        return added([*parts, ({PLAIN: 1}, cost.exact_weights)])


class ModelSchemes(NamedTuple):
    sublayers: list[SublayerSchemes]
    draft: list[SublayerSchemes]
    head: Scheme


def schemes_of(spec: ModelSpec) -> ModelSchemes:
    return _schemes_of(replace(spec, vision=None, runs_draft=spec.draft is not None))


def token_bytes(spec: ModelSpec, itemsize: int) -> int:
    """Return the size of a hidden state on its way to the experts. All layers send one form."""
    schemes = {scheme for each in schemes_of(spec).sublayers for scheme in each.expert_weights}
    return max(scheme.token_bytes(spec.routed_size, itemsize) for scheme in schemes)


def added(parts: Iterable[tuple[Counts, float]]) -> Counts:
    """Add up counts, each times its factor."""
    total: dict[Scheme, float] = defaultdict(float)
    for counts, factor in parts:
        for scheme, count in counts.items():
            total[scheme] += count * factor
    return total


@lru_cache(maxsize=4)
def _schemes_of(spec: ModelSpec) -> ModelSchemes:
    model = declare_model(spec, spec.part())
    draft = [] if model.draft_head is None else list(map(_of_sublayer, model.draft_head.stack))
    head = PLAIN if model.own_head is None else model.own_head.format.scheme
    return ModelSchemes(list(map(_of_sublayer, model.stack)), draft, head)


def _of_sublayer(sublayer: nn.Module) -> SublayerSchemes:
    matrices = [m for m in sublayer.modules() if isinstance(m, Matrix) and m.quantizable]

    def shares(dimensions: int) -> Counts:
        own = [
            (m.format.shares(), m.shape[-2] * m.shape[-1])
            for m in matrices
            if len(m.shape) == dimensions
        ]
        return added((counts, size / sum(size for _, size in own)) for counts, size in own)

    return SublayerSchemes(shares(2), shares(3))
