"""What adapters cost: python -m benchmarks.bench_adapters CONFIG STREAMS:IN:OUT:adapters=N ...

Each work runs on an engine without --enable-lora, and then on one with it: first without its
adapters, then with them. They have rank 16 in every layer. CONFIG is a folder with a config.json.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from moesaic.bench.floors import Ceilings
from moesaic.bench.report import bench_engine
from moesaic.bench.table import Report
from moesaic.bench.workload import Workload
from moesaic.commands.arguments import workload
from moesaic.core.settings import Settings

ROUNDS = 5
_ANY = Ceilings(1, 1)  # no floor is printed


def bench(folder: str, works: list[Workload], slots: int | None) -> Report:
    settings = Settings(
        model=folder,
        load_format="dummy",
        speculative_tokens=0,
        kv_offloading_size=0,
        max_num_seqs=max(work.streams for work in works),
        max_model_len=max(work.input_len + work.output_len for work in works),
        enable_lora=bool(slots),
        max_loras=slots,
    )
    # In a process of its own, which gives all of the card back.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        return apart.submit(bench_engine, settings, works, ROUNDS, _ANY).result()


def main(folder: str, works: list[Workload]) -> None:
    if not works or not all(work.adapters and work.output_len > 1 for work in works):
        sys.exit(__doc__)
    plain = [work._replace(adapters=0) for work in works]
    base = bench(folder, plain, None)
    ours = bench(folder, plain + works, max(work.adapters for work in works))
    for name, report in (("Without", base), ("With", ours)):
        print(
            f"{name} --enable-lora, on {report['device']}: graphs took "
            f"{report['capture_s']:.1f} s, and {report['late_compiles']} kernels were built late."
        )
    for n, work in enumerate(works):
        print(f"{work.streams}:{work.input_len}:{work.output_len}")
        first, unused, adapted = base["workloads"][n], *ours["workloads"][n :: len(works)]
        rows = {"Base": first, "Enabled, unused": unused, f"{work.adapters} adapters": adapted}
        for name, row in rows.items():
            rate = row["output_tokens_per_s"]
            print(
                f"  {name}: {rate:,.0f} tokens/s, {rate / first['output_tokens_per_s']:.1%}; "
                f"prefill {row['prefill_ms']:.1f} ms, a decode step {row['decode_step_ms']:.3f} ms"
            )


if __name__ == "__main__":
    main("".join(sys.argv[1:2]), [*map(workload, sys.argv[2:])])
