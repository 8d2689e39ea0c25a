"""The forms in which checkpoints store Gated DeltaNet and Mamba-2."""

from collections.abc import Sequence

from moesaic.checkpoint.stored import (
    Cut,
    Form,
    Piece,
    Stored,
    Submatrix,
    Target,
    columns,
    rows,
    whole,
)
from moesaic.layers.delta_net import DeltaNet
from moesaic.layers.mamba import Mamba2
from moesaic.models.spec import DeltaNetSpec, Mamba2Spec, Part, RecurrentSpec


def delta_net_form(part: Part, spec: DeltaNetSpec, delta: DeltaNet, prefix: str) -> Form:
    (key, value, heads), own = _cuts(part, spec), delta.spec
    projection, end = Submatrix.of(delta.projection), own.channels + own.value_size
    channels, gate = projection[: own.channels], projection[own.channels : end]
    rate, pace = (projection[end:] if delta.gates is None else Submatrix.of(delta.gates)).chunk(2)
    return {
        f"{prefix}.in_proj_qkv.weight": _joined(channels, (key, key, value)),
        f"{prefix}.in_proj_z.weight": rows(gate, value),
        f"{prefix}.in_proj_b.weight": rows(rate, heads),
        f"{prefix}.in_proj_a.weight": rows(pace, heads),
        f"{prefix}.conv1d.weight": _joined(delta.conv[:, None], (key, key, value)),
        f"{prefix}.A_log": rows(delta.log_decay_rate, heads),
        f"{prefix}.dt_bias": rows(delta.decay_bias, heads),
        f"{prefix}.norm.weight": whole(delta.norm),
        f"{prefix}.out_proj.weight": columns(Submatrix.of(delta.out), value),
    }


def mamba_form(part: Part, spec: Mamba2Spec, mamba: Mamba2, prefix: str) -> Form:
    """We hold C, B, x, the gate and the time steps. A checkpoint reverses the first four."""
    key, value, heads = _cuts(part, spec)
    channels, projection = (key, key, value), Submatrix.of(mamba.projection)
    form = {
        f"{prefix}.in_proj.weight": _joined(projection, (*channels, value, heads), (3, 2, 1, 0, 4)),
        f"{prefix}.conv1d.weight": _joined(mamba.conv[:, None], channels, (2, 1, 0)),
        f"{prefix}.A_log": rows(mamba.log_decay_rate, heads),
        f"{prefix}.dt_bias": rows(mamba.decay_bias, heads),
        f"{prefix}.D": rows(mamba.skip, heads),
        f"{prefix}.norm.weight": rows(mamba.norm.flatten(), value),
        f"{prefix}.out_proj.weight": columns(Submatrix.of(mamba.out), value),
    }
    if mamba.conv_bias is not None:
        form[f"{prefix}.conv1d.bias"] = _joined(mamba.conv_bias, channels, (2, 1, 0))
    return form


def _cuts(part: Part, spec: RecurrentSpec) -> tuple[Cut, Cut, Cut]:
    """Return a rank's part of the keys' columns, of the values', and of the value heads."""
    value_heads = part.heads(spec.value_heads)
    return (
        Cut.of(spec.key_heads, part.key_heads(spec.key_heads), spec.key_dim),
        Cut.of(spec.value_heads, value_heads, spec.value_dim),
        Cut.of(spec.value_heads, value_heads),
    )


def _joined(target: Target, cuts: Sequence[Cut], stored_order: Sequence[int] = ()) -> Stored:
    """Address a tensor that is several runs of rows, each with a cut of its own."""
    held = target.split([part.stop - part.start for _, part in cuts])
    pieces: list[Piece] = []
    height = 0
    for n in stored_order or range(len(cuts)):
        total, part = cuts[n]
        pieces.append(((slice(height + part.start, height + part.stop),), held[n]))
        height += total
    return Stored((height, *target.shape[1:]), pieces)
