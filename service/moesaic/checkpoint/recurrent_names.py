"""The forms in which checkpoints store Gated DeltaNet and Mamba-2."""

from collections.abc import Sequence
from itertools import product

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
    gates = projection[end:] if delta.gates is None else Submatrix.of(delta.gates)
    if spec.by_key_head:
        projections = {
            "qkvz": _joined(projection[:end], (key, key, value, value), groups=spec.key_heads),
            "ba": _joined(gates, (heads, heads), groups=spec.key_heads),
        }
    else:
        rate, pace = gates.chunk(2)
        projections = {
            "qkv": _joined(projection[: own.channels], (key, key, value)),
            "z": rows(projection[own.channels : end], value),
            "b": rows(rate, heads),
            "a": rows(pace, heads),
        }
    return {f"{prefix}.in_proj_{name}.weight": each for name, each in projections.items()} | {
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


def _joined(
    target: Target, cuts: Sequence[Cut], stored_order: Sequence[int] = (), groups: int = 1
) -> Stored:
    """Address a tensor that is several runs of rows, each with a cut of its own.

    With `groups`, it has the first share of every run, then the second of every run, and so on.
    """
    held = target.split([part.stop - part.start for _, part in cuts])
    pieces: list[Piece] = []
    height = 0
    for group, n in product(range(groups), stored_order or range(len(cuts))):
        total, part = cuts[n]
        share = total // groups
        first, end = max(part.start, group * share), min(part.stop, (group + 1) * share)
        if first < end:
            at = height - group * share
            own = held[n][first - part.start : end - part.start]
            pieces.append(((slice(at + first, at + end),), own))
        height += share
    return Stored((height, *target.shape[1:]), pieces)
