"""Decides which matrices are FP8, and fills a rank's pieces of them block by block.

Blocks are those of the whole stored tensor, so every layout holds the same model.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.core.layout import Slices
from moesaic.core.model_config import FP8_BLOCK, Fp8Config, ModelConfig
from moesaic.kernels.inputs import Fp8Matrix
from moesaic.kernels.reference.fp8 import from_fp8, to_fp8
from moesaic.layers.linear import ExactLinear, Matrix
from moesaic.models.decoder import Decoder
from moesaic.weights.checkpoint import Checkpoint
from moesaic.weights.names import stored_tensors
from moesaic.weights.stored import ALL, Index


class Source(NamedTuple):
    """A stored tensor."""

    shape: tuple[int, ...]
    read: Callable[[Index], Tensor]
    read_scales: Callable[[Index], Tensor] | None = None  # if it is FP8


def declare_model(
    config: ModelConfig, slices: Slices, checkpoint: Checkpoint | None = None
) -> Decoder:
    """Declare a rank's model. A checkpoint's own types overrule the list in its config.json."""
    model = Decoder(config, slices)
    if config.fp8 is None:
        return model
    is_fp8 = _unless_left_out(config.fp8)
    if checkpoint and (not config.fp8.asked or any(map(checkpoint.is_fp8, checkpoint.names))):
        is_fp8 = checkpoint.is_fp8
    matrices = {id(each.weight): each for each in _quantizable(model)}
    groups: dict[Matrix, int] = defaultdict(lambda: FP8_BLOCK)
    plain = set()
    for name, stored in stored_tensors(model, checkpoint.names if checkpoint else None).items():
        for index, target in stored.pieces:
            if (matrix := matrices.get(id(_parameter_of(target)))) is not None:
                first_row = _ranges(index, stored.shape)[-2].start
                groups[matrix] = math.gcd(groups[matrix], first_row, _place(target)[1])
                if not is_fp8(name):
                    plain.add(matrix)
    for moe in model.each_moe():
        if plain & (both := {moe.experts.gate_up, moe.experts.down}):
            plain |= both
        gate_up = moe.experts.gate_up  # the kernel needs the second half to start a group
        groups[gate_up] = math.gcd(groups[gate_up], gate_up.weight.shape[1] // 2)
    for matrix in groups.keys() - plain:
        matrix.declare_fp8(groups[matrix])
    return model


def _quantizable(model: Decoder) -> Iterator[Matrix]:
    """Not the tower's, the embedding or the head, which published checkpoints leave alone too."""
    for part in filter(None, (model.blocks, model.draft_head)):
        yield from (
            m for m in part.modules() if isinstance(m, Matrix) and not isinstance(m, ExactLinear)
        )


def _unless_left_out(config: Fp8Config) -> Callable[[str], bool]:
    """An entry names a module by its whole path, or by any run of the path's parts."""
    left_out = {_without_root(entry) for entry in config.left_out}

    def is_fp8(name: str) -> bool:
        parts = _without_root(name).split(".")
        runs = (parts[first:end] for end in range(len(parts) + 1) for first in range(end))
        return left_out.isdisjoint(map(".".join, runs))

    return is_fp8


def _without_root(name: str) -> str:
    """Roots vary, so they become one mark. Layer 0 is then not taken for the MTP head's."""
    return re.sub(r"^((model|language_model|text_model)\.)+", "^.", name)


class Filler:
    """Copies stored pieces to a model's parameters, and quantises or dequantises on the way."""

    def __init__(self, model: Decoder) -> None:
        self._fp8 = {id(each.weight): each.fp8 for each in _quantizable(model)}

    def fill(self, target: Tensor, source: Source, index: Index) -> None:
        owner = self._fp8.get(id(_parameter_of(target)))
        if owner is None and source.read_scales is None:
            target.copy_(source.read(index))
            return
        *stack, rows, columns = _ranges(index, source.shape)
        layers: Iterable[tuple[Tensor, Index]] = [(target, ())]
        if stack:  # one expert at a time, since the work is done in float32
            layers = zip(target, ((slice(n, n + 1),) for n in stack[0]), strict=True)
        for matrix, outer in layers:
            blocks = _blocks_around(source, outer, rows, columns, matrix.device)
            inner = tuple(
                slice(each.start % FP8_BLOCK, each.start % FP8_BLOCK + len(each))
                for each in (rows, columns)
            )
            if owner is None:
                matrix.copy_(from_fp8(blocks)[inner])
                continue
            matrix.copy_(blocks.values[inner])
            number, first_row = _place(matrix)
            scales = blocks.scales.repeat_interleave(FP8_BLOCK, 0)[inner[0]][:: owner.group]
            own = owner.scales[number] if owner.scales.dim() == 3 else owner.scales
            own[first_row // owner.group :][: len(scales)] = scales


def _blocks_around(
    source: Source, outer: Index, rows: range, columns: range, device: torch.device
) -> Fp8Matrix:
    """Return the whole blocks that hold these rows and columns of one matrix."""
    blocks = [
        slice(each.start // FP8_BLOCK, -(-each.stop // FP8_BLOCK)) for each in (rows, columns)
    ]
    spans = (
        slice(each.start * FP8_BLOCK, min(each.stop * FP8_BLOCK, size))
        for each, size in zip(blocks, source.shape[-2:], strict=True)
    )
    values = source.read((*outer, *spans)).flatten(0, -2).to(device)
    if source.read_scales is None:
        return to_fp8(values, FP8_BLOCK)
    scales = source.read_scales((*outer, *blocks)).flatten(0, -2).to(device)
    return Fp8Matrix(values, scales, FP8_BLOCK)


def _ranges(index: Index, shape: tuple[int, ...]) -> list[range]:
    return [range(size)[part] for size, part in zip(shape, (*index, ALL, ALL), strict=False)]


def _parameter_of(view: Tensor) -> Tensor:
    return view if view._base is None else view._base


def _place(view: Tensor) -> tuple[int, int]:
    """Return the matrix of its parameter's stack that a view starts in, and the row."""
    rows, columns = _parameter_of(view).shape[-2:]
    return divmod(int(view.storage_offset()) // columns, rows)
