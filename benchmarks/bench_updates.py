"""How long an update from the page cache, a sleep and a wake take, by their routes.

python -m benchmarks.bench_updates [--model llama-3.1-8b] [--layers 32] [--rounds 3]

The checkpoint has a real config and random bytes, and is written under TMPDIR. On a GPU the cache
fills the card, as by default, and a wake maps all of it again.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.bench_loading import published, write
from moesaic.core.settings import Settings
from moesaic.engine.engine import Engine
from moesaic.engine.loop import EngineLoop
from tests.support.admin import AdminStack

GOAL_S = 2.0
ON_GPU = torch.cuda.is_available()


def report(what: str, call: Callable[[], object], *, has_goal: bool = True) -> None:
    began = time.perf_counter()
    call()
    seconds = time.perf_counter() - began
    line = f"{what:<24}{seconds:6.2f} s"
    if ON_GPU:
        free, total = torch.cuda.mem_get_info()
        line += f", then {(total - free) / 2**30:5.1f} GiB in use"
        line += f", OVER the goal of {GOAL_S:g} s" * (has_goal and seconds > GOAL_S)
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-3.1-8b", help="a folder of MODEL_CONFIGS")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write(folder, published(folder, args.model, "bf16", args.layers), sparse=False)
        small = {} if ON_GPU else {"enforce_eager": True, "kv_cache_tokens": 1024}
        settings = Settings(
            model=temporary,
            load_format="dummy",
            dtype="bfloat16",
            enable_sleep_mode=True,
            kv_offloading_size=0,
            **small,
        )
        engine = Engine.load(settings)
        size = engine.rank.memory.parts["weights"] / 1e9
        print(f"{args.model}, {args.layers} layers, {size:.1f} GB, on {engine.info.device}")
        with AdminStack(folder) as stack:
            stack.add_shard(shard=EngineLoop(engine))
            for _ in range(args.rounds):
                report("Update", partial(stack.load, folder))
                for level in (1, 2):  # the first at level 1 also pins the host's memory
                    sleep = partial(stack.do, f"/sleep?level={level}")
                    report(f"Sleep, level {level}", sleep, has_goal=False)
                    report(f"Wake from level {level}", partial(stack.do, "/wake_up"))


if __name__ == "__main__":
    main()
