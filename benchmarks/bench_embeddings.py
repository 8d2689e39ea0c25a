"""The speed of embeddings: python -m benchmarks.bench_embeddings rates|router ...

rates CONFIG INPUTS:TOKENS ...  A prefill's rate, and beside it an embedding's, in the engine and
                                through a server. CONFIG is a folder with a config.json.
router                          The CPU time of a request, with a shard that answers at once.
"""

import gc
import http.client
import json
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from moesaic.bench import engine_driver
from moesaic.bench.workload import RunRound, Workload, time_rounds
from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.hub import locate_model
from moesaic.commands.arguments import workload
from moesaic.core.sequence import FinishReason, SequenceRequest, SequenceUpdate
from moesaic.core.settings import Settings
from tests.support.pooling import PAIR_TEMPLATE
from tests.support.router_stack import RouterStack
from tests.support.scripted_shard import INFO, ScriptedShard
from tests.support.served import TEXT
from tests.support.served_models import SMOL
from tests.support.server import serve

ROUNDS = 3
READ_BYTES = 2**16  # at once, or the client's cost for a long reply would count much
SIZE = 4096  # of an embedding, for `router`


def rate(run_round: RunRound, work: Workload, folder: Path) -> float:
    seconds, _ = time_rounds(run_round, work, read_config(folder).vocab_size, ROUNDS)
    return work.streams * work.input_len / seconds


def engine_rates(folder: Path, works: list[Workload], runner: str) -> list[float]:
    settings = {"load_format": "dummy", "speculative_tokens": 0, "kv_offloading_size": 0}
    engine = engine_driver.load_engine(Settings(model=str(folder), runner=runner, **settings))
    return [rate(partial(engine_driver.run_round, engine), work, folder) for work in works]


def rates(folder: Path, works: list[Workload]) -> None:
    found = {}
    for name, runner in (("Prefill", "generate"), ("Embedding, engine", "pooling")):
        # In a process of its own, which gives all of the card back.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            found[name] = apart.submit(engine_rates, folder, works, runner).result()
    with serve(folder, "--load-format=dummy", "--runner=pooling") as server:

        def over_http(prompts: list[list[int]], _: int) -> list[list[float]]:
            start = time.perf_counter()
            server.post("/v1/embeddings", {"input": prompts, "encoding_format": "base64"})
            return [[time.perf_counter() - start]]

        found["Embedding, HTTP"] = [rate(over_http, work, folder) for work in works]
    for n, work in enumerate(works):
        print(f"{work.streams} inputs of {work.input_len} tokens:")
        for name, each in found.items():
            print(f"  {name}: {each[n]:,.0f} tokens/s, {each[n] / found['Prefill'][n]:.1%}")


class InstantShard(ScriptedShard):
    def __init__(self, size: int) -> None:
        super().__init__(replace(INFO, vocab_size=49152, max_model_len=8192, max_num_seqs=256))
        self._vector = np.random.default_rng(0).random(size, np.float32).tobytes()

    def submit(self, requests: Sequence[SequenceRequest]) -> None:
        ended = partial(SequenceUpdate, finish_reason=FinishReason.STOP, vector=self._vector)
        self._on_step([ended(each.id, ()) for each in requests])


def time_request(stack: RouterStack, name: str, path: str, **body: Any) -> None:
    """The time includes the shard's end of the connection, and a plain client's."""
    gc.freeze()  # as a server's router does
    data = json.dumps(body).encode()
    connection = http.client.HTTPConnection("127.0.0.1", stack.port)
    costs: list[float] = []
    while len(costs) < ROUNDS or sum(costs) < 0.2:
        start = time.process_time()
        connection.request("POST", path, data)
        reply = connection.getresponse()
        text = reply.read(READ_BYTES)
        while reply.read(READ_BYTES):
            pass
        costs.append(time.process_time() - start)
        assert reply.status == 200, text
    tokens = json.loads(text[: text.index(b"}}") + 2] + b"}")["usage"]["prompt_tokens"]
    print(f"{name}: {1e3 * np.median(costs):,.1f} ms for {tokens:,} tokens")


def router() -> None:
    rng, words = random.Random(0), TEXT.split()

    def texts(count: int, length: int) -> list[str]:
        return [" ".join(rng.choices(words, k=length)) for _ in range(count)]

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copytree(
            locate_model(Settings(model=SMOL), with_weights=False),
            folder,
            dirs_exist_ok=True,
            ignore=shutil.ignore_patterns("*.safetensors"),
        )
        wide = {
            "hidden_size": SIZE,
            "head_dim": 64,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
        }
        with RouterStack(folder, runner="pooling", hf_overrides=wide) as stack:
            stack.add_shard(shard=InstantShard(SIZE))
            embed = partial(time_request, stack, path="/v1/embeddings", encoding_format="base64")
            embed("Embed 1 x 10 words", input=texts(1, 10))
            embed("Embed 2,048 x 10 words", input=texts(2048, 10))
            embed("The same as floats", input=texts(2048, 10), encoding_format="float")
            embed("Embed 16,384 x 10 words", input=texts(16384, 10))
            embed("Embed 256 x 1,000 words", input=texts(256, 1000))
            embed("Embed 256 x 1,024 ids", input=Workload(256, 1024, 1).prompts(49152))
            embed("Cut 10 MB to 512 tokens", input=texts(1, 1_900_000), truncate_prompt_tokens=512)
        scoring = {"hf_overrides": {"classifier_from_token": ["no", "yes"]}}
        with RouterStack(folder, runner="pooling", chat_template=PAIR_TEMPLATE, **scoring) as stack:
            stack.add_shard(shard=InstantShard(1))
            rerank = partial(time_request, stack, path="/v1/rerank", query=texts(1, 10)[0])
            rerank("Rerank 1 x 10 words", documents=texts(1, 10))
            rerank("Rerank 2,048 x 10 words", documents=texts(2048, 10))
            rerank("Rerank 256 x 1,000 words", documents=texts(256, 1000))
            rerank("The same, cut", documents=texts(256, 1000), truncate_prompt_tokens=512)


if __name__ == "__main__":
    if sys.argv[1] == "router":
        router()
    else:
        rates(Path(sys.argv[2]), [workload(f"{each}:1") for each in sys.argv[3:]])
