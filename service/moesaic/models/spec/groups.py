"""Checks that a layout cuts no matrix within a group of 4-bit weights."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.quantization import FourBitScheme, Scheme
from moesaic.models.spec.feed_forward import MlpSpec, MoeSpec

if TYPE_CHECKING:
    from moesaic.models.spec.model import ModelSpec, Sublayer


class _Cut(NamedTuple):
    """A matrix whose columns ranks share."""

    module: str
    scheme: Scheme
    starts: list[int]  # each rank's first column
    remedy: str = "Lower --tensor-parallel-size."


def check_groups(spec: "ModelSpec", layout: Layout) -> None:
    if layout.size == 1 or not any(isinstance(s, FourBitScheme) for s in spec.quantization.schemes):
        return
    layers = [(f"model.layers.{each.layer}", each) for each in spec.sublayers]
    if spec.draft and spec.runs_draft:
        layers += [(spec.draft.layer_root, each) for each in spec.draft.sublayers]
    for layer, sublayer in layers:
        for module, scheme, starts, remedy in _cuts(spec, layout, layer, sublayer):
            inside = [start for start in starts if start % scheme.alignment]
            if inside and isinstance(scheme, FourBitScheme):
                raise StartupError(
                    f"The layout {layout} would cut {module} at column {inside[0]}, within one of "
                    f"its groups of {scheme.alignment} {scheme.name} weights. {remedy}"
                )


def _cuts(spec: "ModelSpec", layout: Layout, layer: str, sublayer: "Sublayer") -> Iterator[_Cut]:
    op, scheme_of = sublayer.op, spec.quantization.scheme_of
    prefix = f"{layer}.{sublayer.names[0] if sublayer.names else op.MODULE}"
    parts = [spec.part(layout, rank) for rank in range(layout.size)]

    def mlp(op: MlpSpec, module: str) -> _Cut:
        return _Cut(module, scheme_of(module), [part.mlp_columns(op.width).start for part in parts])

    if split := op.head_split():
        # It has one of these names, and a config that leaves it out lists only that one.
        schemes = (scheme_of(f"{prefix}.{name}") for name in ("o_proj", "out_proj"))
        scheme = min(schemes, key=lambda scheme: scheme.alignment)
        yield _Cut(f"the output of {prefix}", scheme, [split.width // layout.tp] * (layout.tp > 1))
    elif isinstance(op, MlpSpec):
        yield mlp(op, f"{prefix}.down_proj")
    elif isinstance(op, MoeSpec):
        module = f"{prefix}.experts.0.{op.names.single[-1]}"
        starts = [part.expert_columns(op.width).start for part in parts]
        yield _Cut(module, scheme_of(module), starts, "Pass --enable-expert-parallel.")
        if op.shared:
            yield mlp(op.shared, f"{prefix}.{op.names.shared}.down_proj")
