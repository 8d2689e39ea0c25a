"""What a server adds to the engine: python -m benchmarks.bench_router CONFIG [STREAMS:IN:OUT]

CONFIG is a folder with a config.json. The weights are random, and the tokenizer is Granite's,
with made-up words for the model's further tokens. Without a workload, only the launch is timed.
"""

import asyncio
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from moesaic.bench import engine_driver, server_driver
from moesaic.bench.workload import RunRound, Workload, time_rounds
from moesaic.checkpoint.config import read_config
from moesaic.client import AsyncClient
from moesaic.commands.arguments import workload
from moesaic.core.settings import Settings
from tests.support.real_shapes import with_a_real_tokenizer
from tests.support.server import serve

IDLE_WORK, IDLE_ROUNDS, BUSY_ROUNDS = Workload(1, 16, 1), 50, 3


def figures(run_round: RunRound, work: Workload, vocab_size: int) -> tuple[float, float]:
    """Return output tokens a second, and the milliseconds to an idle server's first token."""
    idle, _ = time_rounds(run_round, IDLE_WORK, vocab_size, IDLE_ROUNDS)
    busy, _ = time_rounds(run_round, work, vocab_size, BUSY_ROUNDS)
    return work.streams * work.output_len / busy, 1e3 * idle


def bare_figures(folder: Path, work: Workload) -> tuple[float, float]:
    engine = engine_driver.load_engine(
        Settings(
            model=str(folder), load_format="dummy", language_model_only=True, speculative_tokens=0
        )
    )
    engine_driver.require_room(engine, work)
    return figures(partial(engine_driver.run_round, engine), work, engine.info.vocab_size)


@contextmanager
def grpc_rounds(address: str) -> Iterator[RunRound]:
    """All rounds share a connection, as a program's calls would."""

    async def connect() -> AsyncClient:
        return AsyncClient(address)

    async def stream(ids: list[int], output_len: int, start: float) -> list[float]:
        arrivals: list[float] = []
        async for part in client.stream(ids, max_tokens=output_len, temperature=0, ignore_eos=True):
            arrivals += [time.perf_counter() - start] * len(part.choices[0].token_ids)
        assert len(arrivals) == output_len
        return arrivals

    async def run_round(prompts: list[list[int]], output_len: int) -> list[list[float]]:
        start = time.perf_counter()
        return await server_driver.gather_streams(stream(ids, output_len, start) for ids in prompts)

    with asyncio.Runner() as loop:
        client = loop.run(connect())
        yield lambda *args: loop.run(run_round(*args))
        loop.run(client.close())


def show(name: str, rate: float, first_ms: float, bare_rate: float) -> None:
    share = rate / bare_rate
    print(f"{name}: {rate:,.0f} tokens/s, {share:.1%}. Idle, a first token: {first_ms:.1f} ms")


def main(config: Path, work: Workload | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = with_a_real_tokenizer(config, Path(scratch), whole_vocabulary=True)
        if work:
            # In a process of its own, which gives all of the card back.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
                bare_rate, first_ms = apart.submit(bare_figures, folder, work).result()
            show("Bare engine", bare_rate, first_ms, bare_rate)
        launched = time.perf_counter()
        with serve(
            folder, "--load-format=dummy", "--language-model-only", "--speculative-tokens=0"
        ) as server:
            print(f"Launch to ready: {time.perf_counter() - launched:.1f} s")
            if work:
                vocab_size = read_config(folder).vocab_size
                over_http = partial(server_driver.run_round, server.url, {}, str(folder))
                show("HTTP", *figures(over_http, work, vocab_size), bare_rate)
                with grpc_rounds(server.grpc_address) as over_grpc:
                    show("gRPC", *figures(over_grpc, work, vocab_size), bare_rate)


if __name__ == "__main__":
    main(Path(sys.argv[1]), workload(sys.argv[2]) if sys.argv[2:] else None)
