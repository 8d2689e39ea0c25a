"""NCCL EP's dispatcher in real processes, with a stand-in for the library."""

from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from moesaic.engine import startup
from moesaic.graphs.cpu import CpuRecorder
from moesaic.graphs.cuda import CudaRecorder
from moesaic.kernels.token_formats import Fp8Tokens, TokenFormat
from moesaic.parallel import trials
from moesaic.quant.block_fp8 import BlockFp8
from moesaic.runner.memory import plan_memory
from tests.parallel.test_dispatch import EXPERTS, dispatcher_line, experts_by_transformers, prefill
from tests.support import fake_nccl_ep
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import assert_matches, prefill_plan, random_prompts, tiny_engine
from tests.support.rank_jobs import greedy, run_plans, run_turns
from tests.support.ranks import RankError, start_ranks

SHAPE = {"max_position_embeddings": 4096}
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 32}
APART = {"nodes": ("a", "b")}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_checkpoint("granitemoe", tmp_path_factory.mktemp("model"), **SHAPE)


@pytest.fixture(scope="module")
def alone(folder):
    return tiny_engine(folder, enforce_eager=True, max_num_batched_tokens=600).rank


def counts(_rank, _):
    return fake_nccl_ep.COUNTS.copy()


def test_a_graph_sends_a_token_only_to_its_experts_ranks(folder, alone):
    with start_ranks(folder, "dp2+ep", set_up=fake_nccl_ep.install, **APART, **SMALL) as ranks:
        assert dispatcher_line(ranks) == "All-to-all: NCCL EP, since the group spans 2 nodes"
        for length in (3, 29):
            before = ranks.on_all(counts)
            [prompt, _], steps = prefill(ranks, alone, (length, 0))
            sent = [
                b["rows"] - a["rows"] for a, b in zip(before, ranks.on_all(counts), strict=True)
            ]
            abroad = torch.cat(experts_by_transformers(prompt)) >= EXPERTS // 2
            assert sent == [abroad.any(1).sum(), 0]
            assert steps[0].shape.mode == "piecewise"
    assert sent[0] < len(abroad)


@pytest.mark.slow
def test_ranks_without_tokens_and_steps_too_large_for_it(folder, alone):
    options = {"nodes": ("a", "a", "b", "b"), "enforce_eager": True, "enable_eplb": True}
    options |= {"max_num_batched_tokens": 600}
    with start_ranks(folder, "tp2xdp2+ep", set_up=fake_nccl_ep.install, **options) as ranks:
        for lengths in ((1, 0), (5, 17), (64, 1), (512, 3), (513, 2), (2, 2)):
            before = ranks.on_all(counts)
            prefill(ranks, alone, lengths)
            assert (ranks.on_all(counts) == before) == (max(lengths) > 512)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("weights", "eagerly, its results differ"),
        slow("graph", "in a graph, its results differ"),
        slow("old", "it needs NCCL 2.32.3"),
    ],
)
def test_all_ranks_fall_back_if_it_fails_on_one(folder, alone, fault, reason):
    options = {"set_up": partial(fake_nccl_ep.install, fault=fault), "enforce_eager": True}
    with start_ranks(folder, "dp2+ep", **options, **APART, **SMALL) as ranks:
        assert "gloo, since NCCL EP failed on rank " in dispatcher_line(ranks)
        assert reason in dispatcher_line(ranks)
        prefill(ranks, alone, (5, 17))


PLANS_ON_A_GPU = []  # in a rank's process


def noting_plans(index, fault):
    def plan(spec, settings, on_gpu, budget, **rest):
        PLANS_ON_A_GPU.append(plan_memory(spec, settings, on_gpu=True, budget=2**35, **rest))
        return plan_memory(spec, settings, on_gpu=on_gpu, budget=budget, **rest)

    fake_nccl_ep.install(index, fault)
    startup.plan_memory = plan


def has_room_for_it(_rank, _):
    return {"NCCL EP" in each.parts for each in PLANS_ON_A_GPU}


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "tried"), [(None, True), ("weights", True), ("old", False)])
def test_it_gets_memory_only_where_it_is_tried(folder, fault, tried):
    options = {"set_up": partial(noting_plans, fault=fault), "enforce_eager": True}
    with start_ranks(folder, "dp2+ep", **options, **APART, **SMALL) as ranks:
        assert ranks.on_all(has_room_for_it) == [{tried}] * 2


def never_finishing(index):
    fake_nccl_ep.install(index)
    launch_aside = trials.launch_aside
    trials.launch_aside = lambda *given: launch_aside(*given) and (lambda: False)
    trials.Trial._comes_true = lambda _, condition, meanwhile: condition()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("set_up", "backend", "message"),
    [
        (never_finishing, "auto", r"holds the GPU\. Pass --all2all-backend collective"),
        (partial(fake_nccl_ep.install, fault="old"), "nccl_ep", "nccl_ep cannot be used.*2.32.3"),
    ],
)
def test_a_start_that_cannot_go_on_says_why(folder, set_up, backend, message):
    with (
        pytest.raises(RankError, match=message),
        start_ranks(folder, "dp2+ep", set_up=set_up, all2all_backend=backend, **APART, **SMALL),
    ):
        pass


def with_fp8_tokens(index, fault=None):
    BlockFp8.token_format = lambda _self, _like: Fp8Tokens
    if fault != "absent":
        fake_nccl_ep.install(index, fault)


@pytest.mark.slow
def test_fp8_tokens_give_the_collective_dispatchers_logits(tmp_path):
    folder = save_tiny_checkpoint("qwen3_moe", tmp_path, hidden_size=256, moe_intermediate_size=128)
    steps = [[(prefill_plan([prompt]), False)] for prompt in random_prompts([30, 7])]
    logits, options = [], {"quantization": "fp8", **APART, **SMALL}
    for fault, chosen in ((None, "NCCL EP"), ("scales", "gloo"), ("absent", "gloo")):
        set_up = partial(with_fp8_tokens, fault=fault)
        with start_ranks(folder, "dp2+ep", set_up=set_up, **options) as ranks:
            assert dispatcher_line(ranks).startswith(f"All-to-all of FP8 tokens: {chosen}")
            logits.append([step.logits for [step] in ranks.on_leaders(run_plans, steps)])
    torch.testing.assert_close(logits[0], logits[2], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("layout", "set_up"),
    [
        ("dp2+ep", fake_nccl_ep.install),
        slow("tp2xdp2+ep", fake_nccl_ep.install),
        slow("dp2+ep", None),
        slow("dp2", None),
    ],
)
def test_halves_give_transformers_logits_beside_a_shard_that_falls_idle(folder, layout, set_up):
    scripts = [random_prompts([1 + n % 2 for n in range(count)], seed=count) for count in (20, 3)]
    turns = [
        [[greedy(str(n), prompt, tokens) for n, prompt in enumerate(prompts)]]
        for prompts, tokens in zip(scripts, (4, 2), strict=True)
    ]
    options = {"enable_dbo": True, "dbo_decode_token_threshold": 16, "set_up": set_up}
    options |= {"max_num_seqs": 20, "max_num_batched_tokens": 32}
    options["nodes"] = ("a", "a", "b", "b") if "tp2" in layout else ("a", "b")
    with start_ranks(folder, layout, **options) as ranks:
        assert "Decode steps of 16 rows or more run in halves" in ranks.logs
        before = ranks.on_all(counts)
        results = ranks.on_leaders(run_turns, turns)
        after = ranks.on_all(counts)
    for prompts, own in zip(scripts, results, strict=True):
        assert_matches(tiny_model("granitemoe", **SHAPE), prompts, own)
    if set_up:  # the second handle's, in three steps of two layers
        assert {b[2] - a[2] for a, b in zip(before, after, strict=True)} == {3 * 2}


@pytest.mark.slow
def test_adapters_travel_with_their_tokens_and_their_steps_run_whole(tmp_path):
    from tests.support.adapters import Adapters  # PEFT imports Triton

    (model := tiny_model("qwen3_moe")).save_pretrained(tmp_path / "base")
    adapters = Adapters(model, tmp_path)
    options = adapters.settings | APART | {"set_up": fake_nccl_ep.install, "max_num_seqs": 16}
    options |= {"enable_dbo": True, "dbo_decode_token_threshold": 16}
    names = (["", "odd"], [""])
    turns = [[adapters.requests([1] * 16, 2, seed, each)] for seed, each in enumerate(names)]
    with start_ranks(tmp_path / "base", "dp2+ep", **options) as ranks:
        results = ranks.on_leaders(run_turns, turns)
    for [requests], own in zip(turns, results, strict=True):
        adapters.check(requests, own)


def round_trips_alone(rank, _):
    """Return what comes back from experts that multiply by their weights, and what should."""
    from moesaic.kernels import nccl_ep

    nccl_ep.require_usable()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with (device := rank.runner.device):
        hidden, sums = (torch.zeros((5, 2048), dtype=torch.bfloat16) for _ in range(2))
        ids, weights = torch.arange(10, dtype=torch.int32).view(5, 2), torch.full((5, 2), 1.5)
    ids[3] = -1  # padding
    tokens, patience = TokenFormat(hidden, 2), timedelta(seconds=30)
    [handle] = nccl_ep.open_handles(dist.group.WORLD, 16, tokens, 8, patience, 1)

    def round_trip(_):
        handle.dispatch(hidden, ids, weights, None)
        handle.complete()
        factors = handle.inbox.weights.sum(2, keepdim=True)
        handle.results.copy_(handle.inbox.hidden).mul_(factors)
        handle.combine(sums)
        handle.complete()

    round_trip(None)
    replay = (CudaRecorder() if device.type == "cuda" else CpuRecorder()).capture(round_trip)
    pairs = []
    for _ in range(trials.ROUNDS):
        hidden.random_(-8, 9)
        replay()
        pairs.append((sums.cpu().clone(), (3 * hidden * (ids[:, :1] >= 0)).cpu()))
    return pairs


def test_a_lone_rank_gets_its_tokens_back_in_a_graph(folder, device_type):
    """That is all that one card can show of the real library: ranks on it have no RDMA."""
    set_up = fake_nccl_ep.install if device_type == "cpu" else None
    if set_up is None:
        require_the_real_library()
    with start_ranks(folder, "tp1", device_type, set_up=set_up, enforce_eager=True) as ranks:
        [pairs] = ranks.on_all(round_trips_alone)
    assert [actual.equal(expected) for actual, expected in pairs] == [True] * trials.ROUNDS


def require_the_real_library():
    try:
        pytest.importorskip("moesaic.kernels.nccl_ep").require_usable()
    except RuntimeError as error:
        pytest.skip(f"NCCL EP cannot start: {error}")


@pytest.mark.gpu
def test_the_real_library_matches_nccl(tmp_path):
    """The start itself compares them, and forcing it makes a difference an error."""
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL EP needs a card for each rank")
    require_the_real_library()
    folder = save_tiny_checkpoint("qwen3_moe", tmp_path, hidden_size=2048)
    steps = [[(prefill_plan([prompt]), False)] for prompt in random_prompts([30, 7])]
    logits, options = [], {"dtype": "bfloat16", "enable_dbo": True, "max_num_seqs": 64}
    for backend in ("nccl_ep", "collective"):
        with start_ranks(folder, "dp2+ep", "cuda", all2all_backend=backend, **options) as ranks:
            logits.append(torch.cat([step.logits for [step] in ranks.on_leaders(run_plans, steps)]))
    assert (logits[0] - logits[1]).std() < logits[1].std() / 10
