import json
import subprocess
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moesaic.bench import engine_driver, floors
from moesaic.bench.adapters import add_random_adapters
from moesaic.bench.report import bench_engine
from moesaic.bench.workload import Workload, measure, time_rounds
from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.declaration import declare_model
from moesaic.cli import run
from moesaic.commands.arguments import workload
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.runner.results import PendingResult
from tests.support.checkpoints import save_hybrid, save_tiny_checkpoint, tiny_model
from tests.support.engines import generate, tiny_engine
from tests.support.plain_head import random_head
from tests.support.real_shapes import config_folder
from tests.support.server import MOESAIC, free_port, serve
from tests.support.toy_tokenizer import save_toy_tokenizer

WORK = ["--work", "3:20:6", "--work", "1:40:1", "--rounds", "1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_tiny_checkpoint("qwen3_moe", tmp_path_factory.mktemp("model")))


def bench(*args, exit_code=0):
    done = subprocess.run([*MOESAIC, "bench", *args], capture_output=True, text=True)
    assert done.returncode == exit_code, done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr if exit_code else done.stdout


def test_streams_take_random_adapters_in_turn(folder):
    options = {"load_format": "dummy", "enforce_eager": True, "max_num_seqs": 4, "max_loras": 3}
    engine = tiny_engine(folder, enable_lora=True, max_model_len=64, **options)
    names = add_random_adapters(engine, workload("4:8:2:adapters=3").adapters)
    engine_driver.run_round(engine, [[5] * 8] * 4, 2, adapters=names)
    assert engine.stats().adapter_loads == 3
    plain, adapted = (generate(engine, [[5] * 8], 1, adapter=x)[0] for x in ("", names[0]))
    assert not torch.equal(plain.logits[0], adapted.logits[0])
    with pytest.raises(StartupError, match="--max-loras"):
        engine_driver.require_room(engine, workload("4:8:2:adapters=4"))


def test_figures_from_a_known_clock():
    def run_round(prompts, output_len):
        return [[0.1 * (1 + i) + 0.01 * t for t in range(output_len)] for i in range(len(prompts))]

    timing = measure(run_round, Workload(3, 8, 11), 100, rounds=2)
    assert timing.output_tokens_per_s == pytest.approx(33 / 0.4)
    assert (timing.prefill_ms, timing.decode_step_ms) == pytest.approx((300, 10))
    assert (timing.first_token_ms.p50, timing.inter_token_ms.p99) == pytest.approx((200, 10))


def test_steady_arrivals_are_timed_from_when_each_was_sent():
    def run_round(prompts, output_len):
        return [[0.5 * i + 0.1 + 0.01 * t for t in range(output_len)] for i in range(len(prompts))]

    timing = measure(run_round, workload("3:8:11:rate=2"), 100, rounds=2)
    assert timing.output_tokens_per_s == pytest.approx(33 / 1.2)
    assert (timing.first_token_ms.p99, timing.decode_step_ms) == pytest.approx((100, 10))


def test_steady_arrivals_need_not_fit_at_once_and_none_comes_early(folder):
    engine = tiny_engine(folder, max_num_seqs=2, max_model_len=64, enforce_eager=True)
    engine_driver.require_room(engine, work := workload("5:8:3:rate=50:logprobs"))
    arrivals = engine_driver.run_round(engine, work.prompts(99), 3, work.sampling, (), 0.02)
    assert [len(times) for times in arrivals] == [3] * 5
    assert all(times[0] > 0.02 * number for number, times in enumerate(arrivals))


def test_the_compute_floor_counts_what_torch_counts_in_transformers(tmp_path):
    model = tiny_model("qwen3_moe")
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(30)[None], logits_to_keep=1)
    # transformers also multiplies the pairs that the causal mask then hides.
    hidden_pairs = 4 * (30 * 29 // 2) * 3 * 4 * 32
    config = read_config(save_tiny_checkpoint("qwen3_moe", tmp_path))
    # And it takes every token through the last feed-forward.
    [last] = (ops for name, ops in counter.get_flop_counts().items() if name.endswith(".2.mlp"))
    expected = counter.get_total_flops() - hidden_pairs - sum(last.values()) * 29 / 30
    assert floors.prefill_flops(config, Workload(1, 30, 1)) == pytest.approx(expected, rel=1e-3)


def test_the_memory_floor_of_llama_is_its_weights_less_the_embedding_plus_the_cache():
    config = read_config(config_folder("llama-3.1-8b"))
    expected = 2 * (8_030_261_248 - 128_256 * 4096) + 64 * 1088 * 128 * 1024
    actual = floors.decode_bytes(config, Workload(64, 1024, 128), 2, 0)
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["deepseek-v2-lite", "deepseek-v3.2", "qwen3-30b-a3b-fp8"])
def test_with_every_expert_read_the_memory_floor_is_the_weights_less_the_embedding(name):
    config = read_config(config_folder(name))
    model = declare_model(config, config.part())
    expected = model.weight_bytes(2) - model.embedding.nbytes
    actual = floors.decode_bytes(config, Workload(0, 1, 1), 2, config.moe.routing.experts)
    assert actual == pytest.approx(expected, rel=1e-3)  # less the norms and the scales


def test_a_sparse_step_reads_all_the_indexers_keys_but_only_the_chosen_latents():
    config = read_config(config_folder("deepseek-v3.2"))
    sizes = [floors.decode_bytes(config, Workload(n, 9000, 2000), 2, 8) for n in (0, 1)]
    assert sizes[1] - sizes[0] == pytest.approx(61 * 2 * (10000 * 128 + 2048 * 576))


def test_a_shared_prefix_is_read_once_and_never_computed():
    config = read_config(config_folder("llama-3.1-8b"))
    shared, apart = workload("64:16640:128:shared=16384"), workload("64:16640:128")
    saved = floors.decode_bytes(config, apart, 2, 0) - floors.decode_bytes(config, shared, 2, 0)
    assert saved == pytest.approx(63 * 16384 * 128 * 1024)
    assert 0.01 < floors.prefill_flops(config, shared) / floors.prefill_flops(config, apart) < 0.03


def test_options_reach_the_engine(folder, monkeypatch):
    engine = engine_driver.load_engine(Settings(model=folder, device="cpu", kv_cache_tokens=512))
    work, requests, add = workload("4:200:2:chat:shared=160"), [], engine.add
    monkeypatch.setattr(engine, "add", lambda new: (requests.extend(new), add(new)))
    engine_driver.require_room(engine, work)
    time_rounds(partial(engine_driver.run_round, engine, sampling=work.sampling), work, 100, 1)
    assert len({tuple(each.prompt_ids[:160]) for each in requests}) == 1
    assert len({tuple(each.prompt_ids[160:]) for each in requests}) == 8
    assert {each.sampling.top_k for each in requests} == {20}


def test_the_engine_alone(folder):
    decode, prefill = json.loads(
        bench(folder, "--device", "cpu", "--speculative-tokens=0", "--json", *WORK)
    )["workloads"]
    assert 2 <= decode["experts_read"] <= 6
    ratio = decode["decode_floor_ms"] / decode["inter_token_ms_p50"]
    assert decode["decode_floor_ratio"] == pytest.approx(ratio)
    assert (prefill["input_len"], prefill["decode_step_ms"]) == (40, None)


@pytest.mark.parametrize(("method", "tokens"), [("mtp", 3.0), ("ngram", 2.5), ("mtp", 1.0)])
def test_tokens_a_step_can_be_forced(tmp_path, monkeypatch, device_type, method, tokens):
    monkeypatch.setattr(PendingResult, "overlaps", True)  # plan ahead, as on a GPU
    model = tiny_model("qwen3_5")
    options = {"speculative_tokens": 3, "speculative_method": method, "adaptive_speculation": False}
    options |= {"max_num_seqs": 2, "max_num_batched_tokens": 16, "kv_cache_tokens": 512}
    options |= {"gpu_memory_utilization": 0.1}  # it may share the card
    folder = save_hybrid(model, random_head(model), tmp_path)
    settings = Settings(model=str(folder), device=device_type, **options)
    work, ceilings = workload("2:4:31:chat"), floors.Ceilings(1e12, 1e12)
    report = bench_engine(settings, [work], 1, ceilings, tokens)
    [row] = report["workloads"]
    assert row["tokens_per_step"] == report["forced_tokens_per_step"] == tokens
    assert row["ms_per_step"] == pytest.approx(2e3 * tokens / row["decode_tokens_per_s"])
    if tokens == 3:
        with pytest.raises(StartupError, match="needs --speculative-tokens 4, and there is 3"):
            bench_engine(settings, [work], 1, ceilings, 4.5)


def test_no_server_can_force_tokens(capsys):
    assert not [name for name in Settings.model_fields if "force_t" in name or "accept" in name]
    for command in (["serve", "m"], ["bench", "m", "--url", "127.0.0.1:1"]):
        assert run([*command, "--force-tokens", "3"]) == 1
        assert "--force-tokens" in capsys.readouterr().err


@pytest.mark.slow
def test_a_server(folder):
    with serve(folder, "--device", "cpu") as server:
        table = bench(folder, "--url", server.url, "--ceilings", "3", "800", *WORK)
        # Two rounds of each workload, and of the first one's prefill.
        assert server.metric("moesaic_output_tokens_total") == 2 * (3 * 6 + 3 + 1)
    lines = {name: cells for name, *cells in map(str.split, filter(None, table.splitlines()))}
    assert lines["streams"] == ["3", "1"]
    assert lines["matmul_tflops"] == ["800.00"]


def test_errors_name_their_cause(folder):
    assert "--max-model-len 518" in bench(folder, "--work", "1:510:8", exit_code=1)
    assert "--max-num-seqs 3" in bench(folder, "--max-num-seqs", "2", *WORK, exit_code=1)
    assert "needs --faults" in bench(folder, "--groups", "2", exit_code=1)
    assert "No answer from" in bench(folder, "--url", f"127.0.0.1:{free_port()}", exit_code=1)


@pytest.mark.slow
@pytest.mark.parametrize(("faults", "work"), [(3, "8:16:48"), (20, "32:64:64")])
@pytest.mark.timeout(1800)
def test_faults_lose_no_request_and_change_no_text(tmp_path, faults, work):
    save_toy_tokenizer(save_tiny_checkpoint("qwen3_moe", tmp_path))
    flags = "--device=cpu", "--enforce-eager", "--kv-cache-tokens=16384", "--step-timeout=6"
    report = json.loads(bench(tmp_path, f"--faults={faults}", f"--work={work}", "--json", *flags))
    print(report)
    assert (report["lost"], report["differing"]) == (0, 0)
    assert report["requests"] > report["continued"] >= faults
