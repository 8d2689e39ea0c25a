"""What `LLM` and `run-batch` cost: python -m benchmarks.bench_offline {time,memory} [CONFIG]

`time` prints the CPU time of the calling process, which holds the router, and not the ranks'.
`memory` prints the peak resident memory of `run-batch`, and fails if it grows by 20%.
CONFIG is a folder with a config.json, or else a model of one small layer. The weights are random,
and the tokenizer is Granite's.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

from moesaic import LLM, SamplingParams
from moesaic.cli import run
from moesaic.offline.batch import local
from moesaic.offline.batch.run import Connection
from tests.support.offline import CONFIG, completion_line, write_lines
from tests.support.real_shapes import with_a_real_tokenizer

WORDS = "the of and to in is that for it with as was on be by at this have from or one had".split()  # noqa: SIM905
WORK = (2000, 16, 1), (256, 16, 128), (200, 1024, 1), (12, 4096, 1)  # requests, tokens in and out
SETTINGS = {"load_format": "dummy", "speculative_tokens": 0, "kv_offloading_size": 0}
FLAGS = [*(f"--{name}={value}" for name, value in SETTINGS.items()), "--log-level=error"]
# On the CPU a cache takes its memory as it fills, and both runs must fill it to be compared.
SMALL_CACHE = "--kv-cache-tokens=65536"


def prompts(count: int, length: int) -> list[str]:
    """Each word is a token."""
    return [" ".join(random.choices(WORDS, k=length)) for _ in range(count)]


def batch_words(model: Path, texts: list[str], tokens: int) -> list[str]:
    body = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    lines = (completion_line(f"line-{n}", text, **body) for n, text in enumerate(texts))
    source, output = write_lines(model / "in.jsonl", lines), model / "out.jsonl"
    return ["run-batch", f"-i={source}", f"-o={output}", "--overwrite", f"--model={model}", *FLAGS]


@contextmanager
def timing(name: str, work: tuple[int, int, int]) -> Iterator[None]:
    cpu, wall = time.process_time(), time.perf_counter()
    yield
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    count, length, tokens = work
    print(
        f"{name:18} {count:>5}:{length}:{tokens:<4} {1e6 * cpu / count:8,.0f} µs a request "
        f"{1e6 * cpu / count / (length + tokens):6.1f} µs a token {count / wall:8,.1f} requests/s",
        flush=True,
    )


def time_both(model: Path) -> None:
    with LLM(model, **SETTINGS, log_level="error") as llm:
        llm.generate(prompts(8, 16), use_tqdm=False)
        for work in WORK:
            count, length, tokens = work
            params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
            scored = SamplingParams(**vars(params) | {"logprobs": 5})
            chats = [[{"role": "user", "content": text}] for text in prompts(count, length)]
            calls = {
                "generate": partial(llm.generate, prompts(count, length), params),
                "chat": partial(llm.chat, chats, params),
                "generate, logprobs": partial(llm.generate, prompts(count, length), scored),
            }
            for name, call in list(calls.items())[: 2 + (tokens > 1)]:
                with timing(name, work):
                    call(use_tqdm=False)

    class Timed(local.LocalTarget):
        """From when the model is ready, and the input indexed, to the last result."""

        @asynccontextmanager
        async def connect(self) -> AsyncIterator[Connection]:
            async with super().connect() as connection:
                with timing("run-batch", work):
                    yield connection

    with mock.patch.object(local, "LocalTarget", Timed):
        for work in WORK:
            if run(batch_words(model, prompts(*work[:2]), work[2])):
                sys.exit("run-batch has failed.")


def peak_mib(words: list[str]) -> list[float]:
    """Return the peak of the command, and that of its rank."""
    peaks: dict[int, float] = {}
    with subprocess.Popen([sys.executable, "-m", "moesaic", *words]) as command:
        while command.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # one has just ended
                for each in (own := psutil.Process(command.pid), *own.children()):
                    status = Path(f"/proc/{each.pid}/status").read_text()
                    peaks[each.pid] = int(status.split("VmHWM:")[1].split()[0]) / 1024
            time.sleep(0.02)
    if command.returncode:
        sys.exit("run-batch has failed.")
    return [peaks.pop(command.pid), max(peaks.values())]


def compare_memory(model: Path) -> None:
    peaks = []
    for lines in (10_000, 100_000):
        peaks.append(peak_mib([*batch_words(model, prompts(lines, 16), 1), SMALL_CACHE]))
        print(f"{lines:,} lines: {peaks[-1][0]:.0f} MiB, and {peaks[-1][1]:.0f} in the rank")
    if any(large > 1.2 * small for small, large in zip(*peaks, strict=True)):
        sys.exit("Memory has grown by over 20%.")


def main() -> None:
    if not (measure := {"time": time_both, "memory": compare_memory}.get(" ".join(sys.argv[1:2]))):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as folder:
        config = CONFIG | {"vocab_size": 49155, "max_position_embeddings": 8192}
        (Path(small) / "config.json").write_text(json.dumps(config))
        source = Path(sys.argv[2] if sys.argv[2:] else small)
        measure(with_a_real_tokenizer(source, Path(folder), whole_vocabulary=bool(sys.argv[2:])))


if __name__ == "__main__":
    main()
