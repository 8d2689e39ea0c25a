"""A rehearsed rank holds and computes what the first rank of a real group does."""

import json
from unittest import mock

import pytest
import torch

from moesaic import cli
from moesaic.bench import engine_driver
from moesaic.bench.rehearsal import load_rank
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.engine.engine import Engine
from moesaic.layers.moe import RoutedExperts
from tests.support.checkpoints import save_hybrid, save_tiny_checkpoint, tiny_model
from tests.support.engines import prefill_plan, random_prompts
from tests.support.plain_head import random_head
from tests.support.rank_jobs import run_plans, weights
from tests.support.ranks import layout_flags, layout_settings, start_ranks

LIMITS = {"max_num_seqs": 16, "max_num_batched_tokens": 48, "kv_cache_tokens": 1024}
FLAGS = [f"--{name}={value}" for name, value in LIMITS.items()]
FLAGS += ["--ceilings", "1", "1", "--rounds=1", "--gpu-memory-utilization=0.1", "--json"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_tiny_checkpoint("qwen3_moe", folder, num_experts=32, num_experts_per_tok=4)


def rehearsed(folder, layout, **more):
    options = LIMITS | layout_settings(layout) | more
    return load_rank(Settings(model=str(folder), device="cpu", **options), 8)


def work_of_the_experts(rank, plan):
    """For each layer: the rows received, and the pairs of a token and an expert among them."""
    seen, run = [], RoutedExperts.forward

    def note(experts, out, tokens, spread):
        seen.append((len(out), int((tokens.expert_ids >= 0).sum())))
        run(experts, out, tokens, spread)

    with mock.patch.object(RoutedExperts, "forward", note):
        run_plans(rank, [(plan, True)])
    return seen


@pytest.mark.parametrize("layout", ["dp2+ep", pytest.param("tp2xdp2", marks=pytest.mark.slow)])
def test_it_has_a_real_ranks_weights_and_its_experts_get_the_groups_mean(folder, layout):
    plans = [prefill_plan(random_prompts([15, 15], 200, seed)) for seed in (0, 1)]
    with start_ranks(folder, layout, enforce_eager=True, **LIMITS) as ranks:
        real = ranks.on_leaders(work_of_the_experts, plans)
        held = ranks.on_all(weights)[0]
    rank = rehearsed(folder, layout, enforce_eager=True).rank
    torch.testing.assert_close(weights(rank, None), held, atol=0, rtol=0)
    means = torch.tensor(real).float().mean(0)
    assert work_of_the_experts(rank, plans[0]) == list(map(tuple, means.tolist()))


def test_a_lone_token_of_a_lone_shard_is_sent_once(folder):
    rank = rehearsed(folder, "tp4+ep", enforce_eager=True).rank
    work = [each for n in range(40) for each in work_of_the_experts(rank, prefill_plan([[n]]))]
    assert {rows for rows, _ in work} == {4}
    assert sum(pairs for _, pairs in work) / len(work) == pytest.approx(4 / 4, abs=0.5)


def test_streams_get_distinct_tokens_that_the_rank_can_embed(folder):
    engine, tokens = rehearsed(folder, "tp4"), []
    engine_driver.submit(engine, [[1]] * 16, 4)
    while engine.has_work:
        tokens += [token for update in engine.step() for token in update.token_ids]
    assert engine.stats().decode_graph_steps == 3
    assert max(tokens) < len(engine.rank.runner.model.embedding)
    assert len(set(tokens)) > len(tokens) / 2


def bench(capsys, folder, *flags):
    assert cli.run(["bench", str(folder), "--rehearse", *FLAGS, *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("layout", ["dp32+ep", "tp2xdp4+ep"])
def test_measured_and_modelled_times_are_apart(capsys, folder, device_type, layout):
    flags = *layout_flags(layout), f"--device={device_type}", "--work=16:17:6"
    report = bench(capsys, folder, *flags, "--gpus-per-node=4", "--enable-eplb")
    [row], tp = report["workloads"], 2 if "tp2" in layout else 1
    assert (report["rehearsed_rank_of"], report["late_compiles"]) == (layout, 0)
    step, links = row["measured_step_ms"], row["modelled_link_ms"]
    assert row["measured_tokens_per_gpu_s"] == pytest.approx(16e3 / tp / step)
    assert row["modelled_tokens_per_gpu_s"] == pytest.approx(16e3 / tp / (step + links))
    size = 32 if tp == 1 else 8
    plan = ["plan", str(folder), f"--gpus={size}", f"--work={16 * size // tp}:17:6", "--json"]
    assert cli.run([*plan, "--gpus-per-node=4", f"--dtype={report['dtype']}"]) == 0
    [planned] = (x for x in json.loads(capsys.readouterr().out)["layouts"] if x["layout"] == layout)
    assert (planned["exchanges"], planned["link_ms"]) == (row["exchanges"], links)


def test_halves_double_the_exchanges_and_hide_some_of_their_time(capsys, folder):
    flags = "--device=cpu", "--work=16:3:6", "--enable-dbo", "--dbo-decode-token-threshold=16"
    report = bench(capsys, folder, *flags, *layout_flags("dp16+ep"), "--work=8:3:6")
    halved, whole = report["workloads"]
    assert (halved["exchanges"], whole["modelled_hidden_link_ms"]) == (2 * whole["exchanges"], None)
    exposed = halved["modelled_link_ms"] - halved["modelled_hidden_link_ms"]
    assert 0 < exposed < halved["modelled_link_ms"]
    total = halved["measured_step_ms"] + exposed
    assert halved["modelled_tokens_per_gpu_s"] == pytest.approx(16e3 / total)


def test_forced_drafts_count_their_passes(capsys, tmp_path):
    model = tiny_model("qwen3_5_moe")
    save_hybrid(model, random_head(model), tmp_path)
    flags = *layout_flags("tp2"), "--device=cpu", "--language-model-only", "--work=2:5:16"
    flags += ("--max-num-batched-tokens=16", "--max-num-seqs=2")
    [plain] = bench(capsys, tmp_path, *flags)["workloads"]
    [row] = bench(capsys, tmp_path, *flags, "--speculative-tokens=2", "--force-tokens=3")[
        "workloads"
    ]
    # A pass embeds, runs two sublayers and gathers its logits.
    assert row["exchanges"] == plain["exchanges"] + 2 * 4
    assert row["measured_tokens_per_gpu_s"] * row["measured_step_ms"] / 1e3 > 2.5


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--rehearse", "--groups=2"], "runs one rank"),
        (["--rehearse", "--work=1:8:1"], "OUT over 1"),
        (["--rehearse", "--tensor-parallel-size=3"], "cannot split"),
        (["--tensor-parallel-size=2"], "pass --rehearse"),
        (["--rehearse", "--enable-dbo", *layout_flags("tp2+ep")], "would not use --enable-dbo"),
        (["--gpus-per-node=4"], "needs --rehearse"),
    ],
)
def test_what_cannot_be_rehearsed_is_refused(capsys, folder, flags, said):
    assert cli.run(["bench", str(folder), *FLAGS, *flags]) == 1
    assert said in capsys.readouterr().err


def test_no_setting_makes_a_server_run_one_rank_alone(folder):
    with pytest.raises(StartupError, match="needs a group of ranks"):
        Engine.load(Settings(model=str(folder), tensor_parallel_size=2))
