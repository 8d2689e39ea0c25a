import json
import random
import shlex
from collections import Counter

import pytest
import torch.distributed as dist

from moesaic import cli
from moesaic.bench.exchanges import Exchange, Group, Kind
from moesaic.checkpoint.config import read_config
from moesaic.commands.flags import settings_from_flags
from moesaic.core.layout import Layout
from moesaic.parallel import collectives
from tests.support import ranks as rank_support
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import prefill_plan
from tests.support.rank_jobs import run_plans, weights
from tests.support.ranks import start_ranks
from tests.support.real_shapes import config_folder


def plan(capsys, folder, *flags):
    assert cli.run(["plan", str(folder), "--json", *flags]) == 0
    return {row["layout"]: row for row in json.loads(capsys.readouterr().out)["layouts"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_checkpoint("qwen3_moe", tmp_path_factory.mktemp("model"))


def test_weights_and_bytes_sent_are_those_of_real_ranks(capsys, folder):
    flags = ("--gpus=4", "--gpus-per-node=2", "--dtype=float32", "--work=16:8:8")
    row = plan(capsys, folder, *flags)["tp2xdp2+ep"]
    steps = [(prefill_plan([[1]] * 8), False), (prefill_plan([], decodes=8), False)]
    with start_ranks(folder, "tp2xdp2+ep", max_num_batched_tokens=8) as ranks:
        [(_, decode), _] = ranks.on_leaders(run_plans, [steps] * 2)
        held = [sum(each.nbytes for each in rank.values()) for rank in ranks.on_all(weights)]
    assert row["all_to_all_bytes"] == decode.bytes_sent
    assert row["weights_gib"] * 2**30 == max(held)


def test_nccl_ep_takes_memory_only_where_it_would_run(capsys):
    def cache_gib(*flags):
        rows = plan(capsys, config_folder("qwen3-30b-a3b"), "--gpus=4", *flags)
        return rows["dp4+ep"]["cache_gib"]

    without = cache_gib("--gpus-per-node=2", "--all2all-backend=collective")
    assert cache_gib() == without
    assert 0.75 < without - cache_gib("--gpus-per-node=2") < 1


def test_flashinfers_bytes_match_a_simulation_of_even_routing(folder):
    rng, tokens = random.Random(0), 20000
    trips = sum(len({e // 2 for e in rng.sample(range(6), 2)} - {0}) for _ in range(tokens))
    modelled = Group(read_config(folder), Layout(1, 3, True), 2, 8).all_to_all_bytes(tokens)
    assert modelled == pytest.approx(2 * trips * (2 * 64 * 2 + 2 * 8), rel=0.02)


CALLS = Counter()  # in a rank's process


def note_torchs_calls(_index):
    def noting(kind, call, size_of):
        def noted(*tensors, group, **options):
            CALLS[Exchange(kind, group.size(), size_of(group.size(), *tensors))] += 1
            return call(*tensors, group=group, **options)

        return noted

    dist.all_reduce = noting(Kind.ALL_REDUCE, dist.all_reduce, lambda _, tensor: tensor.nbytes)
    dist.all_to_all_single = noting(
        Kind.ALL_TO_ALL, dist.all_to_all_single, lambda ranks, out, _: out.nbytes / ranks
    )
    collectives._all_gather = noting(
        Kind.ALL_GATHER, collectives._all_gather, lambda _, out, part: part.nbytes
    )
    collectives._reduce_scatter = noting(
        Kind.REDUCE_SCATTER, collectives._reduce_scatter, lambda _, part, whole: part.nbytes
    )
    rank_support._return_every_rows_logits = lambda _: None  # which only tests do
    collectives.Collectives.require_same = lambda *_: None  # which only the CPU calls


def calls_in_a_decode_step(rank, rows):
    run_plans(rank, [(prefill_plan([[1]] * rows), False)])
    CALLS.clear()
    run_plans(rank, [(prefill_plan([], decodes=rows), False)])
    return CALLS


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek_v3", "tp2"),
        ("qwen3_5_moe", "tp2+ep"),
        slow("qwen3_moe", "tp2xdp2+ep"),  # no shared expert
        slow("deepseek_v3", "dp2"),
        slow("olmo2", "tp2"),  # a norm over all heads
        slow("nemotron_h", "tp4"),  # a norm over ranks
        slow("gemma4", "tp2"),
        slow("deepseek_v4", "tp2+ep"),
    ],
)
def test_the_exchanges_counted_are_those_that_real_ranks_ask_of_torch(tmp_path, family, layout):
    folder = save_tiny_checkpoint(family, tmp_path)
    options = {"max_num_seqs": 16, "max_num_batched_tokens": 16, "language_model_only": True}
    with start_ranks(folder, layout, set_up=note_torchs_calls, **options) as ranks:
        group = Group(read_config(folder), ranks.layout, 4, 8)
        for rows in (4, 16):
            calls = ranks.on_leaders(calls_in_a_decode_step, [rows] * ranks.layout.dp)
            assert calls[0] == group.exchanges(rows)


def test_deepseek_v3_sums_once_a_sublayer_and_pays_for_the_network_between_nodes():
    spec = read_config(config_folder("deepseek-v3"))
    hidden = Exchange(Kind.ALL_REDUCE, 8, 2 * 7168)
    assert Group(spec, Layout(8), 2, 8, fuses_sums=False).exchanges(1)[hidden] == 2 * 61 + 1
    assert hidden.seconds(8) == pytest.approx(15e-6, rel=0.01)
    # A rank sends each of 24 peers on other nodes an FP8 token, and takes back a 16-bit result.
    group = Group(spec, Layout(1, 32, True), 2, 8, all2all_backend="collective")
    on_the_wire = 58 * 24 * 128 * (7168 + 56 * 4 + 64 + 2 * 7168) / 50e9
    assert on_the_wire < group.seconds(group.exchanges(128)) < 1.1 * on_the_wire
    assert on_the_wire / 8 < group.seconds(group.exchanges(128), forwards=True) < on_the_wire / 4


def test_nccl_ep_is_modelled_near_its_published_rate_and_halves_hide_all_but_its_starts():
    spec = read_config(config_folder("deepseek-v3"))
    group = Group(spec, Layout(1, 32, True), 2, 8)
    _, combine = group.all_to_all(128)
    # Its README has 50 GB/s at these sizes, on 32 H100s, counting a row for each chosen expert.
    assert combine.seconds(8) == pytest.approx(128 * 8 * 2 * 7168 / 50e9, rel=0.1)
    assert [each.kind for each in group.all_to_all(257)] == [Kind.ALL_TO_ALL] * 6
    halves = group.exchanges(256, halved=True)
    assert halves == group.exchanges(128) + group.exchanges(128)
    exposed = group.seconds(halves) - group.hidden_seconds(256, 1, 1)
    assert exposed == pytest.approx(58 * 4 * combine.start_s)
    assert group.hidden_seconds(256, 0, 1e-3) == pytest.approx(1e-3)


def test_only_layouts_that_fit_are_listed(capsys):
    folder = config_folder("qwen3-30b-a3b")
    roomy, tight = (plan(capsys, folder, "--gpus=4", *more) for more in ([], ["--gpu-memory=24"]))
    assert roomy["one rank"]["weights_gib"] * 2**30 == 2 * 30_532_122_624  # the published count
    assert {"one rank", "tp2", "dp2+ep"} <= roomy.keys() - tight.keys()
    assert "tp4" in tight
    assert all(row["groups"] == 1 and row["memory_gib"] <= 21.6 for row in tight.values())
    assert cli.run(["plan", str(folder), "--gpus=1", "--gpu-memory=24"]) == 1
    assert "weights 56.87" in capsys.readouterr().err


def test_streams_that_cannot_all_run_get_no_floor(capsys, folder):
    rows = plan(capsys, folder, "--gpus=2", "--work=300:8:8")
    assert rows["tp2"]["step_floor_ms"] is None
    assert rows["dp2"]["step_floor_ms"] > 0


def test_an_override_is_planned_for_and_passed_on(capsys, folder):
    deeper = ("--gpus=1", "--hf-overrides", '{"num_hidden_layers": 9}')
    [own], [overridden] = (plan(capsys, folder, *flags).values() for flags in (deeper[:1], deeper))
    assert overridden["weights_gib"] > own["weights_gib"]
    assert cli.run(["plan", str(folder), *deeper]) == 0
    assert shlex.join(deeper[1:]) in capsys.readouterr().out.splitlines()[-1]


def test_the_table_is_marked_and_ends_in_a_command_that_parses(capsys, folder):
    assert cli.run(["plan", str(folder), "--gpus=6", "--gpu=H200", "--max_num_seqs=99"]) == 0
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first.endswith("6 x H200. Modelled, not measured.")
    argv = shlex.split(last.removeprefix("The first: moesaic"))
    settings = settings_from_flags(cli._parser(argv).parse_args(argv))
    assert (settings.groups * settings.layout.size, settings.max_num_seqs) == (6, 99)
