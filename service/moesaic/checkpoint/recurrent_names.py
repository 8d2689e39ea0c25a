"""The forms in which checkpoints store Gated DeltaNet, KDA and Mamba-2."""

from collections.abc import Iterator, Sequence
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
from moesaic.layers.kda import Kda
from moesaic.layers.mamba import Mamba2
from moesaic.models.spec import DeltaNetSpec, KdaSpec, Mamba2Spec, Part, RecurrentSpec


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


def kda_forms(part: Part, spec: KdaSpec, kda: Kda, prefix: str) -> Iterator[list[Form]]:
    """Yield groups of parameters, each as transformers names them, and then as published."""
    _, channels, heads = _cuts(part, spec)
    sizes, conv = [spec.key_dim, spec.key_dim, kda.spec.value_heads], kda.conv[:, None]
    gate, pace, rate = Submatrix.of(kda.narrow).split(sizes)
    projections = zip("qkv", Submatrix.of(kda.projection).chunk(3), strict=True)
    plain = {f"{name}_proj": rows(each, channels) for name, each in projections} | {
        "b_proj": rows(rate, heads),
        "g_a_proj": whole(gate),
        "g_b_proj": rows(kda.widening[0], channels),
        "o_norm": whole(kda.norm),
        "o_proj": columns(Submatrix.of(kda.out), channels),
    }
    yield [{f"{prefix}.{name}.weight": each for name, each in plain.items()}]
    decay = {
        "f_a_proj.weight": whole(pace),
        "f_b_proj.weight": rows(kda.widening[1], channels),
        "A_log": rows(kda.log_decay_rate, heads),
        "dt_bias": rows(kda.decay_bias, channels),
    }
    roots = f"{prefix}.forget_gate", prefix
    yield [{f"{root}.{name}": each for name, each in decay.items()} for root in roots]
    apart = zip("qkv", conv.chunk(3), strict=True)
    yield [
        {f"{prefix}.conv1d.weight": _joined(conv, [channels] * 3)},
        {f"{prefix}.{name}_conv1d.weight": rows(each, channels) for name, each in apart},
    ]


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
