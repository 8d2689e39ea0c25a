"""Ranks random shapes of work by their shares of the floor, the worst first.

python -m benchmarks.bench_sweep MODEL [MODEL ...] [--seed N] [flags of moesaic bench]

A model needs only its config.json. Another seed gives shapes that nothing was tuned to.
"""

import argparse
import json
import math
import random
import subprocess
import sys
from pathlib import Path

from moesaic.bench.workload import SAMPLINGS

OUTPUT_TOKENS = 48
_PHASES = {"prefill": "prefill_ms", "decode": "inter_token_ms_p50"}


def draw_work(rng: random.Random, cells: int, most_streams: int, tokens: int) -> list[str]:
    """Streams step evenly through their logarithm's range, and prompts fall anywhere in theirs."""
    work = []
    for cell in range(cells):
        streams = round(most_streams ** ((cell + rng.random()) / cells))
        longest = tokens // streams - OUTPUT_TOKENS - 32  # each takes a spare page too
        prompt = round(math.exp(rng.uniform(math.log(min(32, longest)), math.log(longest))))
        work.append(f"{streams}:{prompt}:{OUTPUT_TOKENS}:{rng.choice(list(SAMPLINGS))}")
    return work


def time_model(model: str, work: list[str], flags: list[str]) -> list[tuple[float, str]]:
    command = [sys.executable, "-m", "moesaic", "bench", model, "--json", "--rounds=1"]
    command += ["--load-format=dummy", "--language-model-only", "--speculative-tokens=0"]
    command += ["--kv-offloading-size=0", *(f"--work={each}" for each in work), *flags]
    rows = json.loads(subprocess.check_output(command))["workloads"]
    return [
        (row[f"{phase}_floor_ratio"], f"{row[time]:10.2f} ms  {phase:8}{name:26}{Path(model).name}")
        for name, row in zip(work, rows, strict=True)
        for phase, time in _PHASES.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cells", type=int, default=10, help="Shapes of work for each model.")
    parser.add_argument("--streams", type=int, default=512, help="The most in one shape.")
    parser.add_argument("--tokens", type=int, default=131072, help="The most in one shape.")
    args, flags = parser.parse_known_args()
    flags += f"--max-num-seqs={args.streams}", f"--kv-cache-tokens={args.tokens}"
    flags += f"--max-model-len={args.tokens}", "--hf-overrides"
    flags.append(json.dumps({"max_position_embeddings": args.tokens}))
    rng, cells = random.Random(args.seed), []
    for model in args.models:
        cells += time_model(model, draw_work(rng, args.cells, args.streams, args.tokens), flags)
    for share, cell in sorted(cells):
        print(f"{share:6.1%}{cell}")


if __name__ == "__main__":
    main()
