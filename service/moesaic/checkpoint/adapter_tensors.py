"""Reads PEFT's tensors as two factors for each of the model's weights that they update."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from moesaic.checkpoint.adapter_files import WEIGHTS_FILE, AdapterFiles, LoraConfig
from moesaic.checkpoint.loader import some_of
from moesaic.checkpoint.other_formats import MERGE
from moesaic.checkpoint.prefixes import usual_name
from moesaic.checkpoint.stored import Form
from moesaic.core.errors import StartupError

_FACTOR = re.compile(r"(?P<module>.*?)(?P<inner>(\.base_layer)*)\.lora_(?P<factor>[AB])\.weight")
_ROOT = "base_model.model."


class Update(NamedTuple):
    """What is added to a weight: `scale * b @ a`. A stack of experts has both for each."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


def read_updates(files: AdapterFiles, weights: Form, unused: tuple[str, ...]) -> dict[str, Update]:
    """Return the updates by the names of `weights`, or raise unless all of them fit.

    What begins with one of `unused` belongs to a part of the model that does not run.
    """
    pairs, updates = _pairs(files.weights), {}
    stacks: dict[str, tuple[str, Tensor, Tensor]] = {}
    for (module, depth), (a, b) in pairs.items():
        usual = usual_name(module)
        if usual.startswith(unused):
            continue
        if usual.endswith(".experts"):
            leaf = _stack_of(module, depth, pairs, weights, files.config)
            stacks[f"{usual}.{leaf}"] = f"{module}.{leaf}", a, b
        elif stored := weights.get(name := f"{usual}.weight"):
            _require_shape(module, (len(b), a.shape[1]), stored.shape)
            # A router is no linear module, so PEFT names its parameter.
            as_parameter = any(map(f"{module}.weight".endswith, files.config.target_parameters))
            target = module + ".weight" * as_parameter
            updates[name] = _scaled(target, a, b, files.config)
        elif b.any():  # an untrained one adds nothing
            raise StartupError(f"it changes {module}, which the model lacks. {_OTHER_BASE}")
    updates |= _stack_updates(stacks, weights, files.config)
    if not updates:
        raise StartupError(f"it changes none of the model's layers. {_OTHER_BASE}")
    return updates


_OTHER_BASE = "Check that it was trained on this model."


def _pairs(data: bytes) -> dict[tuple[str, int], tuple[Tensor, Tensor]]:
    """Return A and B by module, and by depth: PEFT wraps a module once for each parameter."""
    try:
        tensors = safetensors.torch.load(data)
    except (SafetensorError, KeyError) as error:  # the latter for a type that it lacks
        raise StartupError(f"{WEIGHTS_FILE} is not a whole safetensors file: {error}") from None
    if others := [name for name in tensors if not _FACTOR.fullmatch(name)]:
        raise StartupError(
            f"it holds {some_of(others)}. Only the factors of linear layers are served. {MERGE}"
        )
    found: dict[tuple[str, int], dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        match = _FACTOR.fullmatch(name.removeprefix(_ROOT))
        if not match or tensor.ndim != 2 or not tensor.is_floating_point():
            raise StartupError(f"the tensor {name} is no matrix of floats.")
        found[match["module"], match["inner"].count(".")][match["factor"]] = tensor
    for (module, _), pair in found.items():
        if len(pair) == 1 or len(pair["A"]) != pair["B"].shape[1]:
            raise StartupError(f"{module} needs a lora_A and a lora_B of one rank.")
    return {key: (pair["A"], pair["B"]) for key, pair in found.items()}


def _stack_of(
    module: str,
    depth: int,
    pairs: Mapping[tuple[str, int], object],
    weights: Form,
    config: LoraConfig,
) -> str:
    """Name the parameter that a wrapper of experts updates. The innermost has the first."""
    usual = usual_name(module)
    own = [x for x in ("gate_up_proj", "up_proj", "down_proj") if f"{usual}.{x}" in weights]
    if (module, 1) not in pairs:
        own = [x for x in own if any(map(f"{module}.{x}".endswith, config.target_parameters))]
    if len(own) != 1 + ((module, 1) in pairs) or depth >= len(own):
        raise StartupError(f"it changes {module}, in a way that the model lacks. {_OTHER_BASE}")
    return own[-1 - depth]


def _stack_updates(
    stacks: Mapping[str, tuple[str, Tensor, Tensor]], weights: Form, config: LoraConfig
) -> dict[str, Update]:
    """A has each expert's ranks in turn, and B each rank's experts.

    Some releases of PEFT took a stack's outputs for its inputs. The shapes tell, and a square
    stack goes with the others.
    """
    shapes = {name: (len(b), a.shape[1]) for name, (_, a, b) in stacks.items()}
    swapped = any(own != weights[name].shape[1:] == own[::-1] for name, own in shapes.items())
    updates = {}
    for name, (target, a, b) in stacks.items():
        experts, *shape = (stored := weights[name]).shape
        _require_shape(target, shapes[name][:: -1 if swapped else 1], tuple(shape))
        if len(a) % experts:
            raise StartupError(f"{target} is not for {experts} experts. {_OTHER_BASE}")
        a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)
        a, b = (b.mT, a.mT) if swapped else (a, b)
        if stored.interleaved:
            b = torch.cat([b[:, 0::2], b[:, 1::2]], dim=1)
        updates[name] = _scaled(target, a, b, config)
    return updates


def _require_shape(target: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise StartupError(
            f"its {target} has the shape {found}, and the model's has {wanted}. {_OTHER_BASE}"
        )


def _scaled(target: str, a: Tensor, b: Tensor, config: LoraConfig) -> Update:
    if (rank := b.shape[-1]) != config.rank(target):
        raise StartupError(f"{target} has rank {rank}, but its config says {config.rank(target)}.")
    return Update(a, b, config.scale(target))
