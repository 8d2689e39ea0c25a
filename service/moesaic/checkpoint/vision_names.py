"""Where a vision tower's parameters stand in a checkpoint."""

from collections.abc import Sequence

from torch import nn

from moesaic.checkpoint.stored import Form, Stored, whole
from moesaic.layers.vision.layer import VisionLayer
from moesaic.layers.vision.pooler import Pooler
from moesaic.layers.vision.sandwich import SandwichLayer
from moesaic.layers.vision.tower import Tap, VisionTower
from moesaic.models.spec import TowerNames

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def vision_form(tower: VisionTower, names: TowerNames) -> Form:
    form = _patches(tower, names)
    if tower.final_norm is not None:
        form |= _module(names.final_norm, tower.final_norm)
    if tower.pooler is not None:
        form |= _pooler(tower.pooler, names)
    projector = [tower.out] if tower.mix is None else [tower.mix, tower.out]
    for name, module in zip(names.projector, projector, strict=True):
        form |= (
            {name: whole(module.weight.T)}
            if names.projector_is_transposed
            else _module(name, module)
        )
    if tower.axes is not None:
        form[f"{names.positions}"] = whole(tower.axes)
    if tower.positions is not None:
        form[f"{names.positions}.weight"] = whole(tower.positions)
    for index, tap in enumerate(tower.taps):
        assert isinstance(tap, Tap)
        for name, part in (("norm", tap.norm), ("linear_fc1", tap.mix), ("linear_fc2", tap.out)):
            form |= _module(f"{names.taps}.{index}.{name}", part)
    for index, layer in enumerate(tower.layers):
        assert isinstance(layer, VisionLayer | SandwichLayer)
        own = _layer(layer, names)
        form |= {f"{names.layers}.{index}.{name}": stored for name, stored in own.items()}
    return form


def _patches(tower: VisionTower, names: TowerNames) -> Form:
    """Return the form of the patch embedding, which most checkpoints have as a convolution."""
    if tower.config.channels_last:
        return _module(names.patches, tower.patch)
    weight, side = tower.patch.weight, tower.config.patch_size
    frames = [tower.config.frames] if names.patches_have_frames else []
    convolution = whole(weight.view(len(weight), 3, *frames, side, side))
    return _module(names.patches, tower.patch) | {f"{names.patches}.weight": convolution}


def _pooler(pooler: Pooler, names: TowerNames) -> Form:
    form: Form = {}
    if pooler.centre is not None and pooler.spread is not None:
        form[f"{names.pooler}.std_bias"] = whole(pooler.centre)
        form[f"{names.pooler}.std_scale"] = whole(pooler.spread)
    if pooler.gains is not None:  # stored less one
        form[f"{names.pooler}.weight"] = whole(pooler.gains)._replace(offset=1)
    return form


def _layer(layer: VisionLayer | SandwichLayer, names: TowerNames) -> Form:
    (*ups, down), inner = names.mlp, layer.config.intermediate_size  # our width is padded
    return (
        _module(names.attention_norm, layer.attention_norm)
        | _stacked(names.qkv, layer.qkv)
        | _module(names.attention_out, layer.out)
        | _norms_and_bounds(layer, names)
        | _stacked(ups, layer.up, inner)
        | _module(down, layer.down)
        | {f"{down}.weight": whole(layer.down.weight[:, :inner])}
    )


def _norms_and_bounds(layer: VisionLayer | SandwichLayer, names: TowerNames) -> Form:
    if isinstance(layer, VisionLayer):
        return _module(names.mlp_norm, layer.mlp_norm)
    gains = {
        "self_attn.q_norm": layer.head_norms[0],
        "self_attn.k_norm": layer.head_norms[1],
        "post_attention_layernorm": layer.after_attention,
        names.mlp_norm: layer.mlp_norm,
        "post_feedforward_layernorm": layer.after_mlp,
    }
    form = {f"{name}.weight": whole(each) for name, each in gains.items()}
    if layer.bounds is not None:
        for name, bounds in zip(
            (*names.qkv, names.attention_out, *names.mlp), layer.bounds, strict=True
        ):
            for kind, bound in zip(_BOUNDS, bounds.split(1), strict=True):
                form[f"{name.removesuffix('.linear')}.{kind}"] = Stored((), [((), bound)])
    return form


def _module(name: str, module: nn.Module) -> Form:
    return _stacked([name], module)


def _stacked(names: Sequence[str], module: nn.Module, rows: int | None = None) -> Form:
    """Return the form of a module that fuses several stored ones, each padded beyond `rows`."""
    return {
        f"{name}.{kind}": whole(part[:rows])
        for kind, stacked in module.named_parameters()
        for name, part in zip(names, stacked.chunk(len(names)), strict=True)
    }
