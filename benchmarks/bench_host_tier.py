"""What the host tier costs a GPU: pinning, the rate of its copies, and the slowing of other work.

python -m benchmarks.bench_host_tier [GIB]

Pages are Qwen3-30B-A3B's. It needs no model, and checks that they come back unchanged.
"""

import random
import sys
import time
from collections.abc import Callable

import torch

from moesaic.core.copies import Move
from moesaic.kernels.move_inputs import PageParts
from moesaic.runner.copier import Copier

TENSORS, PART_BYTES = 96, 16384


def main(gib: float = 8) -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    count = int(gib * 2**30 / (TENSORS * PART_BYTES))
    cache = torch.randint(256, (TENSORS, count, PART_BYTES), dtype=torch.uint8, device=device)
    original, copier = cache.clone(), Copier([PageParts.of(list(cache))], cache.nbytes)
    weights = torch.randn((8192 if on_gpu else 64,) * 2, dtype=torch.bfloat16, device=device)

    def step() -> None:
        """Stand in for a decode step, which reads weights in many launches."""
        for _ in range(100):
            product = weights[:16] @ weights
        product[0, 0].item()

    def step_ms(goes_on: Callable[[], bool]) -> str:
        times: list[float] = []
        while not times or goes_on():
            start = time.perf_counter()
            step()
            times.append(1e3 * (time.perf_counter() - start))
        return f"a step takes {sum(times) / len(times):.2f} ms, and at most {max(times):.2f}"

    step()
    start = time.perf_counter()
    print(f"While memory is touched, {step_ms(lambda: time.perf_counter() < start + gib / 2)}")
    start = time.perf_counter()
    copier.memory.start_pinning(is_serving=lambda: True)
    steps = step_ms(lambda: copier.memory.growing)
    print(f"Pinning takes {(time.perf_counter() - start) / gib:.2f} s a GiB. Meanwhile {steps}")
    start = time.perf_counter()
    print(f"Afterwards, {step_ms(lambda: time.perf_counter() < start + 0.2)}")

    assert copier.memory.ready == (count,)
    pages, places = (random.sample(range(count), count) for _ in range(2))
    for programs in (2, 4, 8, 16, 32) if on_gpu else (1,):
        if on_gpu:
            from moesaic.kernels.triton import moves

            moves.PROGRAMS = programs
        for to_host in (True, False):
            start = time.perf_counter()
            copier.start([Move(0, to_host, pages, places)])
            steps = step_ms(lambda: not copier.progress().outcomes)
            rate = cache.nbytes / (time.perf_counter() - start) / 1e9
            print(f"{programs} programs, {'out' if to_host else 'in'}: {rate:.1f} GB/s, {steps}")
            if to_host:
                cache.zero_()
        assert torch.equal(cache, original)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
