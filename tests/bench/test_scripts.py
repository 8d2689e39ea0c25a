import re
import sys

import pytest

from benchmarks import bench_replies, profile_steps
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.dialects import published
from tests.support.tools import run
from tests.support.toy_tokenizer import save_toy_tokenizer


def test_a_trace_charges_each_moment_once():
    spans = [(9, 12, "a"), (0, 4, "a"), (1, 2, "hidden"), (3, 7, "b")]
    assert profile_steps.charge(spans) == ({"a": 7, "b": 3}, {"a": 2})


def test_a_trace_tells_gaps_between_steps_from_those_within():
    step = [(0, 0, "_embed"), (0, 900, "layer"), (920, 970, "sample")]
    starts = 0, 5000, 6000, 7000  # the first step is slow, and left out
    spans = [(at + start, at + end, name) for at in starts for start, end, name in step]
    assert profile_steps.summary("Decode", spans, 2).splitlines() == [
        "Decode: 1.00 ms a step, 5.0% of it idle",
        "       900 us  layer",
        "        50 us  sample",
        "        30 us  idle before _embed",
        "        20 us  idle before sample",
    ]


@pytest.mark.slow
def test_the_router_is_timed_beside_the_bare_engine(tmp_path):
    save_tiny_checkpoint("qwen3_moe", tmp_path, vocab_size=50000)
    output = run(sys.executable, "-m", "benchmarks.bench_router", tmp_path, "3:20:6")
    assert re.findall(r"^(.*): [\d,]+ tokens/s", output, re.M) == ["Bare engine", "HTTP", "gRPC"]


@pytest.mark.slow
def test_a_long_chats_turns_are_timed_through_every_api(tmp_path):
    save_tiny_checkpoint("qwen3_moe", tmp_path)
    save_toy_tokenizer(tmp_path, chat_template=published("qwen3"))
    output = run(sys.executable, "-m", "benchmarks.bench_long_chats", tmp_path)
    assert len(re.findall(r"_turn_ms +[\d.,]+ +[\d.,]+$", output, re.M)) == 5


@pytest.mark.slow
def test_output_tokens_are_timed_through_every_api(tmp_path):
    save_tiny_checkpoint("qwen3_moe", tmp_path)
    save_toy_tokenizer(tmp_path, chat_template=published("qwen3"))
    output = run(sys.executable, "-m", "benchmarks.bench_replies", tmp_path, "--streams=2")
    assert re.findall(r"^(\w+)(?: +[\d.,]+){3}$", output, re.M) == list(bench_replies.CASES)


@pytest.mark.slow
def test_a_sweep_ranks_each_shapes_prefill_and_decode(tmp_path):
    save_tiny_checkpoint("qwen3_moe", tmp_path)
    sizes = "--cells=3", "--streams=8", "--tokens=1024", "--device=cpu", "--enforce-eager"
    output = run(sys.executable, "-m", "benchmarks.bench_sweep", tmp_path, *sizes)
    shares = [float(share) for share in re.findall(r"^ *([\d.]+)%", output, re.M)]
    assert (len(shares), shares) == (6, sorted(shares))
