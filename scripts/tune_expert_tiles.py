"""Times tilings of the expert kernels at Qwen3-30B-A3B's shape, for kernels/triton/tiles.py."""

import itertools
import multiprocessing
from collections.abc import Callable
from contextlib import suppress
from unittest import mock

import torch
import triton

from moesaic.graphs.cuda import CudaRecorder
from moesaic.kernels.triton import experts
from moesaic.kernels.triton.tiles import Tiling, Tilings, choose_tilings

EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768
# For each number of tokens: whether to group the pairs, and the rows of a tile.
TRIALS = [(1, False, 16), (4, False, 16), (4, True, 16), (16, True, 16), (64, True, 16)]
TRIALS += [(tokens, True, rows) for tokens in (128, 256) for rows in (16, 32, 64)]
TRIALS += [(tokens, True, rows) for tokens in (512, 1024) for rows in (64, 128)]
TRIALS += [(2048, True, 128), (8192, True, 128)]
LAYERS = 4
SAFE = {rows: Tiling(rows, 64, 64, 4, 3) for rows in (16, 32, 64, 128)}


def candidates(grouped: bool, rows: int) -> list[Tilings]:
    """Vary one product's tiling at a time."""
    sizes = ((16, 32, 64, 128), (128, 256)) if rows < 64 else ((64, 128, 256), (64, 128))
    tilings = [Tiling(rows, *rest) for rest in itertools.product(*sizes, (4, 8), (3, 4))]
    tilings = [each for each in tilings if 2 <= each.columns // each.warps <= 32]
    gated = [each for each in tilings if each.rows * each.columns <= 2048 * each.warps]
    return [Tilings(grouped, each, SAFE[rows]) for each in gated] + [
        Tilings(grouped, SAFE[rows], each) for each in tilings
    ]


def layers(tokens: int, count: int) -> Callable[[Tilings], None]:
    """Several layers, so that no weight is still in the L2 cache when it is next read."""
    with torch.device("cuda"):
        x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16)
        gate_up = torch.randn(count, EXPERTS, 2 * INNER, HIDDEN, dtype=x.dtype).mul_(0.02)
        down = torch.randn(count, EXPERTS, HIDDEN, INNER, dtype=x.dtype).mul_(0.02)
        weights, ids = torch.rand(tokens, EXPERTS).topk(TOP_K)
    out, ids = torch.empty_like(x), ids.int()

    def run(tilings: Tilings) -> None:
        with mock.patch.object(experts, "choose_tilings", return_value=tilings):
            for layer in range(count):
                experts.run_experts(out, x, ids, weights, gate_up[layer], down[layer])

    return run


def build(share: list[Tilings]) -> None:
    run = layers(1, 1)
    for tilings in share:
        with suppress(triton.OutOfResources):
            run(tilings)


def microseconds(run: Callable[[Tilings], None], tilings: Tilings) -> float:
    try:
        run(tilings)
    except triton.OutOfResources:
        return float("inf")
    replay = CudaRecorder().capture(lambda _: run(tilings))
    return 1e3 * triton.testing.do_bench(replay, warmup=2, rep=8, return_mode="median") / LAYERS


def main() -> None:
    every = sorted({each for _, *kind in TRIALS for each in candidates(*kind)})
    with multiprocessing.get_context("spawn").Pool(12) as pool:
        pool.map(build, [every[first::12] for first in range(12)])
    for tokens, grouped, rows in TRIALS:
        torch.cuda.empty_cache()
        run = layers(tokens, LAYERS)
        times = {each: microseconds(run, each) for each in candidates(grouped, rows)}
        ranked = sorted(times, key=times.__getitem__)
        gate_ups = [each for each in ranked if each.down == SAFE[rows]][:3]
        downs = [each for each in ranked if each.gate_up == SAFE[rows]][:3]
        best = Tilings(grouped, gate_ups[0].gate_up, downs[0].down)
        shipped = choose_tilings(tokens * TOP_K / EXPERTS, torch.empty(0).bfloat16().cuda())
        print(
            f"{tokens} tokens, {grouped=}: best {microseconds(run, best):.1f} us a layer,",
            f"shipped {microseconds(run, shipped):.1f}\n  gate_up",
            *(f"{tuple(each.gate_up)} {times[each]:.1f}" for each in gate_ups),
            "\n  down   ",
            *(f"{tuple(each.down)} {times[each]:.1f}" for each in downs),
            flush=True,
        )


if __name__ == "__main__":
    main()
