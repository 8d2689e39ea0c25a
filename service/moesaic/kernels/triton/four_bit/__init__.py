"""Products with 4-bit matrices, on 16-bit tensor cores. They are in Gluon, which needs a GPU."""

from math import ceil

import torch
from torch import Tensor

from moesaic.core.quantization import Codebook
from moesaic.kernels.expert_inputs import SWIGLU_ONLY, ExpertExtras
from moesaic.kernels.inputs import FourBitMatrix
from moesaic.kernels.reference.four_bit import four_bit_linear as dequantized_linear
from moesaic.kernels.reference.four_bit import from_four_bit as dequantized
from moesaic.kernels.triton import experts
from moesaic.kernels.triton.four_bit import products, shapes
from moesaic.kernels.triton.four_bit.shapes import Problem, Tiles
from moesaic.kernels.triton.splits import arrivals
from moesaic.kernels.triton.tiles import multiplies_pairs_alone, power_of_2, shares_reads
from moesaic.models.spec import Activation


def four_bit_linear(
    out: Tensor,
    x: Tensor,
    weight: FourBitMatrix,
    bias: Tensor | None,
    activation: Activation | None = None,
) -> None:
    tokens, problem = len(x), _problem(weight, activation)
    if not _suits_kernels(x, problem):
        dequantized_linear(out, x, weight, bias, activation)
        return
    tiles, splits = shapes.choose_dense(problem, power_of_2(tokens), x.device)
    programs = ceil(tokens / tiles.tokens) * ceil(problem.height / tiles.rows) * splits
    products.linear[(programs,)](
        *(out, x, _tensors(weight, bias), _shared(x, tiles, programs, splits), tokens, splits),
        *(out.stride(0), x.stride(0), activation, problem, tiles),
        num_warps=tiles.warps,
        maxnreg=tiles.registers,
    )


def run_four_bit_experts(
    out: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: FourBitMatrix,
    down: FourBitMatrix,
    spread: int = 1,
    extras: ExpertExtras = SWIGLU_ONLY,
) -> None:
    (tokens, top_k), count = expert_ids.shape, len(down.values)
    first, second = _problem(gate_up, extras.activation), _problem(down, None)
    if not _suits_kernels(x, first, second):
        stacks = [dequantized(each).to(x.dtype) for each in (gate_up, down)]
        experts.run_experts(out, x, expert_ids, weights, stacks[0], stacks[1], spread, extras)
        return
    pairs = tokens * top_k
    pairs_per_expert, between = pairs / spread / count, x.new_empty((pairs, first.columns))
    paired = multiplies_pairs_alone(pairs_per_expert) and pairs <= shapes.MOST_LONE_PAIRS
    results = out if paired else out.new_empty((pairs, second.columns))
    groups = () if paired else experts.group_pairs(expert_ids, count)
    for target, source, tensors, shares, activation, problem in (
        (between, x, _tensors(gate_up, extras.gate_up_bias), None, extras.activation, first),
        (results, between, _tensors(down, extras.down_bias), weights, None, second),
    ):
        if paired:
            tiles, splits = shapes.choose_paired(problem, power_of_2(pairs), x.device)
            programs = pairs * ceil(problem.height / tiles.rows) * splits
            shared = _shared(x, tiles, programs, splits * top_k)
            products.paired[(programs,)](
                *(target, source, tensors, shared, shares, expert_ids, splits),
                *(shares_reads(tokens), top_k, activation, problem, tiles),
                num_warps=tiles.warps,
                maxnreg=tiles.registers,
            )
        else:
            _grouped(target, source, tensors, shares, groups, activation, problem, spread)
    if not paired:
        experts.sum_pairs(out, results, expert_ids, spread)


def project_pairs(
    out: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    shares: Tensor | None,
    stack: FourBitMatrix,
    bias: Tensor | None,
    spread: int,
) -> None:
    if _suits_kernels(x, problem := _problem(stack, None)):
        groups = experts.group_pairs(expert_ids, len(stack.values))
        _grouped(out, x, _tensors(stack, bias), shares, groups, None, problem, spread)
    else:
        floats = dequantized(stack).to(x.dtype)
        experts.project_pairs(out, x, expert_ids, shares, floats, bias, spread)


def _grouped(
    out: Tensor,
    x: Tensor,
    tensors: tuple[Tensor | None, ...],
    shares: Tensor | None,
    groups: tuple[Tensor, ...],
    activation: Activation | None,
    problem: Problem,
    spread: int,
) -> None:
    pairs, (count, tokens) = len(out), groups[0].shape
    tiles = shapes.choose_grouped(problem, pairs / spread / count, x.device)
    row_tiles = experts.row_tiles_to_launch(pairs, count, tiles.tokens, spread)
    products.grouped[(row_tiles * ceil(problem.height / tiles.rows),)](
        *(out, x, tensors, shares, *groups, tokens, count, shapes.narrower(tiles)),
        *(pairs // tokens, activation, problem, tiles, spread > 1),
        num_warps=tiles.warps,
        maxnreg=tiles.registers,
    )


def _problem(matrix: FourBitMatrix, activation: Activation | None) -> Problem:
    (height, words), gated = matrix.values.shape[-2:], bool(activation and activation.gated)
    return Problem(
        columns=height // (1 + gated),
        height=height,
        depth=matrix.scales.shape[-2] * matrix.group,
        words=words,
        group=matrix.group,
        e2m1=matrix.codebook is Codebook.E2M1,
        symmetric=matrix.zero_points is None,
        gated=gated,
    )


def _suits_kernels(x: Tensor, *problems: Problem) -> bool:
    """They take 16-bit inputs, and copy aligned runs. Anything else is dequantised first."""
    aligned = x.stride(0) % 8 == 0 and all(each.columns % 8 == 0 for each in problems)
    return aligned and x.element_size() == 2


def _tensors(matrix: FourBitMatrix, bias: Tensor | None) -> tuple[Tensor | None, ...]:
    return matrix.values, matrix.scales, matrix.zero_points, matrix.row_scales, bias


def _shared(x: Tensor, tiles: Tiles, programs: int, sharers: int) -> tuple[Tensor, Tensor]:
    """Return room for the sums of programs that share tiles, and the tiles' counters."""
    size = programs * tiles.rows * tiles.tokens if sharers > 1 else 1
    return x.new_empty(size, dtype=torch.float32), arrivals(x.device)
