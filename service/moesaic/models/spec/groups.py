"""Which scheme a config gives each weight, and whether a layout would cut its 4-bit groups."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.quantization import FourBitScheme, Scheme
from moesaic.models.spec.feed_forward import MlpSpec, MoeSpec
from moesaic.models.spec.part import Part

if TYPE_CHECKING:
    from moesaic.models.spec.model import ModelSpec, Sublayer


class _Cut(NamedTuple):
    """A matrix whose columns ranks share."""

    module: str
    scheme: Scheme
    starts: list[int]  # each rank's first column
    remedy: str = "Lower --tensor-parallel-size."


def declared_scheme(spec: "ModelSpec", name: str) -> Scheme:
    """Return a weight's scheme. A config may know a stack of experts by their published names."""
    module, _, stack = name.partition(".experts.")
    aliases = []
    for sublayer in spec.running_sublayers if stack else ():
        if isinstance(op := sublayer.op, MoeSpec):
            projection, layer = (
                op.names.single[2 if "down" in stack else 1],
                module.rpartition(".")[0],
            )
            aliases = [f"{layer}.{each}.experts.0.{projection}" for each in sublayer.names]
            break
    if spec.published_name:
        aliases.append(spec.published_name(name))
    return spec.quantization.scheme_of(name, *aliases)


def check_groups(spec: "ModelSpec", layout: Layout) -> None:
    if layout.size == 1 or not any(isinstance(s, FourBitScheme) for s in spec.quantization.schemes):
        return
    layers = [(f"model.layers.{each.layer}", each) for each in spec.sublayers]
    if spec.draft and spec.runs_draft:
        layers += [(spec.draft.layer_root, each) for each in spec.draft.sublayers]
    parts = [spec.part(layout, rank) for rank in range(layout.size)]
    for layer, sublayer in layers:
        for module, scheme, starts, remedy in _cuts(spec, parts, layer, sublayer):
            inside = [start for start in starts if start % scheme.alignment]
            if inside and isinstance(scheme, FourBitScheme):
                raise StartupError(
                    f"The layout {layout} would cut {module} at column {inside[0]}, within one of "
                    f"its groups of {scheme.alignment} {scheme.name} weights. {remedy}"
                )


def _cuts(spec: "ModelSpec", parts: list[Part], layer: str, sublayer: "Sublayer") -> Iterator[_Cut]:
    op, scheme_of, tp = sublayer.op, partial(declared_scheme, spec), parts[0].layout.tp
    prefix = f"{layer}.{sublayer.names[0] if sublayer.names else op.MODULE}"

    def mlp(op: MlpSpec, module: str) -> _Cut:
        return _Cut(module, scheme_of(module), [part.mlp_columns(op.width).start for part in parts])

    if split := op.head_split():
        # It has one of these names, and a config that leaves it out lists only that one.
        schemes = (scheme_of(f"{prefix}.{name}") for name in ("o_proj", "out_proj"))
        scheme = min(schemes, key=lambda scheme: scheme.alignment)
        yield _Cut(f"the output of {prefix}", scheme, [split.width // tp] * (tp > 1))
    elif isinstance(op, MlpSpec):
        yield mlp(op, f"{prefix}.down_proj")
    elif isinstance(op, MoeSpec):
        module = f"{prefix}.experts.down_proj"
        starts = [part.expert_columns(op.width).start for part in parts]
        yield _Cut(module, scheme_of(module), starts, "Pass --enable-expert-parallel.")
        if op.shared:
            yield mlp(op.shared, f"{prefix}.{op.names.shared}.down_proj")
