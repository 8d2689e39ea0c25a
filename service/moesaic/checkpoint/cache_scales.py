"""Reads the static scales of an FP8 KV cache."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.core.errors import StartupError
from moesaic.models.spec import AttentionSpec, CacheScales, LatentSpec, ModelSpec
from moesaic.quant.plain import FLOAT_TYPES

# Writers put a scale on the attention module, or on a projection or `attn` within it.
CACHE_SCALE = re.compile(r"(.+?)\.(?:\w+_proj\.|attn\.)?(k|v|kv)_scale")
_REMEDY = "With --kv-cache-dtype auto, the cache needs no scales."


def with_cache_scales(spec: ModelSpec, checkpoint: Checkpoint) -> ModelSpec:
    """Give an FP8 cache its scales. If one is stored or declared, every layer must have its own."""
    if not spec.fp8_cache:
        return spec
    matches = filter(None, map(CACHE_SCALE.fullmatch, checkpoint.names))
    stored = {(match[1], match[2]): match[0] for match in matches}
    layers = list(_cached_layers(spec))
    found = {
        (layer, kind): name
        for layer, modules, kinds in layers
        for module in modules
        for kind in kinds
        if (name := stored.get((module, kind)) or stored.get((module, "kv")))
    }
    if not found and not spec.quantization.cache_scales:
        return spec
    scales = {}
    for layer, modules, kinds in layers:
        if not (missing := [kind for kind in kinds if (layer, kind) not in found]):
            values = [_read(checkpoint, found[layer, kind]) for kind in kinds]
            scales[layer] = CacheScales(values[0], values[-1])
        elif layer < spec.num_layers:  # calibration seldom runs a draft head
            raise StartupError(
                "The checkpoint is made for an FP8 cache with static scales, but lacks "
                f"{modules[0]}.{missing[0]}_scale. {_REMEDY}"
            )
    return replace(spec, cache_scales=tuple(map(scales.get, range(spec.num_layers + 1))))


def with_scales_of_one(spec: ModelSpec) -> ModelSpec:
    """Keep an FP8 cache's scales from being fitted at start."""
    ones = (CacheScales(1.0, 1.0),) * (spec.num_layers + 1)
    return replace(spec, cache_scales=ones) if spec.fp8_cache else spec


def _cached_layers(spec: ModelSpec) -> Iterator[tuple[int, list[str], str]]:
    """Yield each one's number, its module's possible names, and the scales that it needs."""
    for each in spec.running_sublayers:
        if isinstance(each.op, AttentionSpec | LatentSpec) and each.op.caches():
            draft = spec.draft if each.layer == spec.num_layers else None
            root = draft.layer_root if draft else f"model.layers.{each.layer}"
            modules = [f"{root}.{name}" for name in each.names or [each.op.MODULE]]
            yield each.layer, modules, "kv" if isinstance(each.op, AttentionSpec) else "k"


def _read(checkpoint: Checkpoint, name: str) -> float:
    shape, stored = checkpoint.shape(name), checkpoint.stored_names[name]
    if math.prod(shape) != 1:
        raise StartupError(
            f"The tensor {stored} has the shape {shape}, but only one scale for a layer's keys, "
            f"and one for its values, is supported. {_REMEDY}"
        )
    checkpoint.require(name, shape, FLOAT_TYPES)
    if not 0 < (scale := float(checkpoint.read(name, ()))) < math.inf:
        raise StartupError(f"The tensor {stored} is {scale}, which is no scale. {_REMEDY}")
    return scale
