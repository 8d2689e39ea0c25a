"""Times the experts' two products under many tilings, at Qwen3-30B-A3B's shape."""

import math
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from moesaic.core.quantization import BLOCK_FP8, FP8_BLOCK, Scheme
from moesaic.kernels.inputs import FP8, Fp8Matrix
from moesaic.kernels.triton.compiler import MiscompiledError
from moesaic.kernels.triton.experts import run_experts
from moesaic.kernels.triton.fp8 import run_fp8_experts
from moesaic.kernels.triton.tiles import shipped_tilings
from moesaic.kernels.tuned_tiles import ExpertTiles, TileSizes

_EXPERTS, _TOP_K, _HIDDEN, _INNER = 128, 8, 2048, 768
_MOST_ERROR = 0.01  # against the shipped tiling's result
_UNUSABLE = (triton.OutOfResources, MiscompiledError)


class Trial(NamedTuple):
    """A batch size to tune for, and the tile heights to try."""

    most_pairs: float  # an expert, for which the winner will be used
    tokens: int
    tile_rows: tuple[int, ...]


class Finding(NamedTuple):
    """A trial's quickest tilings, with their time and that of the shipped ones."""

    trial: Trial
    tilings: ExpertTiles
    microseconds: float
    shipped_microseconds: float


TRIALS = (
    Trial(8, 64, (16,)),
    Trial(20, 256, (16, 32)),
    Trial(48, 640, (32, 64)),
    Trial(math.inf, 8192, (64, 128)),
)


class _Layer:
    """An MoE layer to time. Its weights are many times any card's L2 cache."""

    def __init__(self, tokens: int, fp8: bool) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self._x = torch.randn(tokens, _HIDDEN, dtype=torch.bfloat16)
            self._shares, ids = torch.rand(tokens, _EXPERTS).topk(_TOP_K)
            self._matrices = [_random(2 * _INNER, _HIDDEN, fp8), _random(_HIDDEN, _INNER, fp8)]
        self._ids = ids.int()
        self.shipped = shipped_tilings(tokens * _TOP_K / _EXPERTS, 1 if fp8 else 2, ids.device)

    def run(self, tilings: ExpertTiles) -> Tensor:
        out, (gate_up, down) = torch.empty_like(self._x), self._matrices
        if isinstance(gate_up, Tensor) and isinstance(down, Tensor):
            run_experts(out, self._x, self._ids, self._shares, gate_up, down, tilings=tilings)
        elif isinstance(gate_up, Fp8Matrix) and isinstance(down, Fp8Matrix):
            run_fp8_experts(
                out, self._x, None, self._ids, self._shares, gate_up, down, tilings=tilings
            )
        return out

    def microseconds(self, tilings: ExpertTiles) -> float:
        """Time a run. It is infinite for tiles that do not fit the card, or are miscompiled."""
        try:
            actual, expected = self.run(tilings).float(), self.run(self.shipped).float()
        except _UNUSABLE:
            return math.inf
        if not (actual - expected).norm() <= _MOST_ERROR * expected.norm():
            return math.inf
        run = partial(self.run, tilings)
        return 1e3 * float(triton.testing.do_bench_cudagraph(run, rep=1, return_mode="min"))


def _random(height: int, width: int, fp8: bool) -> Tensor | Fp8Matrix:
    values = torch.randn(height, width, dtype=torch.bfloat16)
    if not fp8:
        return values.div(math.sqrt(width)).repeat(_EXPERTS, 1, 1)
    scales = torch.full((_EXPERTS, height // FP8_BLOCK, width // FP8_BLOCK), width**-0.5)
    return Fp8Matrix(values.to(FP8).repeat(_EXPERTS, 1, 1), scales, FP8_BLOCK)


def _candidates(trial: Trial, fp8: bool, matrices: int) -> list[TileSizes]:
    """Return the tiles whose sums, for that many `matrices` at once, fit a thread's registers."""
    depths = (FP8_BLOCK,) if fp8 else (64, 128)
    every = map(
        TileSizes._make, product(trial.tile_rows, (64, 128, 256), depths, (4, 8), (2, 3, 4))
    )
    return [
        each
        for each in every
        if each.rows * each.columns * matrices * (2 if fp8 else 1) <= 128 * 32 * each.warps
    ]


def _varied(
    trial: Trial, fp8: bool, shipped: ExpertTiles
) -> tuple[list[ExpertTiles], list[ExpertTiles]]:
    """Return the tilings to try for each product. They are independent, so each varies alone."""
    return (
        [shipped._replace(gate_up=each) for each in _candidates(trial, fp8, 2)],
        [shipped._replace(down=each) for each in _candidates(trial, fp8, 1)],
    )


def _compile_share(fp8: bool, trials: tuple[Trial, ...], jobs: int, job: int) -> None:
    """Leave every `jobs`-th variant in Triton's cache on disk."""
    layer = _Layer(16, fp8)
    every = {each for t in trials for some in _varied(t, fp8, layer.shipped) for each in some}
    for tilings in sorted(every)[job::jobs]:
        with suppress(*_UNUSABLE):
            layer.run(tilings)


def tune(scheme: Scheme, jobs: int) -> Iterator[Finding]:
    fp8 = scheme == BLOCK_FP8
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(_compile_share, fp8, TRIALS, jobs), range(jobs)))
    for trial in TRIALS:
        layer = _Layer(trial.tokens, fp8)
        first, second = (
            min([layer.shipped, *some], key=layer.microseconds)
            for some in _varied(trial, fp8, layer.shipped)
        )
        both = (layer.shipped, ExpertTiles(first.gate_up, second.down))
        times = {each: layer.microseconds(each) for each in both}
        best = min(times, key=times.__getitem__)
        yield Finding(trial, best, times[best], times[layer.shipped])
