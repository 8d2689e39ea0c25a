"""Real rank processes that draft give the tokens of a single rank that does not."""

import random
from unittest import mock

import pytest

from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.scheduling.draft_policy import DraftPolicy
from tests.support.checkpoints import save_hybrid
from tests.support.engines import tiny_engine
from tests.support.rank_jobs import greedy, plan_ahead, run_requests
from tests.support.ranks import start_ranks
from tests.support.trained import save_trained, sentences, trained

OPTIONS = {"max_num_seqs": 6, "max_num_batched_tokens": 32, "kv_cache_tokens": 192}
STEPS = 220


def run_and_watch(rank, script):
    """Also return each step's plan and shape. Shards vote at random in the later steps."""
    rng, steps, launch = random.Random(rank.topology.world.rank), [], rank.runner.launch

    def watch(plan, shape, masks):
        steps.append((plan, shape))
        return launch(plan, shape, masks)

    with (
        mock.patch.object(rank.runner, "launch", watch),
        mock.patch.object(
            DraftPolicy, "vote", lambda _, __, n: rng.choice([0, 1, 3, 3, 3]) if n > 20 else 3
        ),
    ):
        return *run_requests(rank, script), steps


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_hybrid(*trained("qwen3_5_moe"), tmp_path_factory.mktemp("model"))


def run_group(folder, layout, device, scripts, **options):
    options = OPTIONS | {"speculative_tokens": 3} | options
    scripts = [(script + [[]] * STEPS)[:STEPS] for script in scripts]
    with start_ranks(folder, layout, device, set_up=plan_ahead, **options) as ranks:
        results = ranks.on_leaders(run_and_watch, scripts)
    alone = tiny_engine(folder, enforce_eager=True, enable_prefix_caching=False).rank
    for script, (tokens, _, steps) in zip(scripts, results, strict=True):
        assert tokens == run_requests(alone, script)[0]
        assert [shape for _, shape in steps] == [shape for _, shape in results[0][2]]
    return results


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("tp2", {}),
        ("dp2", {"enforce_eager": True}),
        ("dp2+ep", {"enable_eplb": True, "eplb_step_interval": 8}),
        ("tp2xdp2+ep", {}),
        ("tp2+ep", {"speculative_method": "ngram"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_traffic_with_prefix_hits_and_preemption(folder, device_type, layout, options):
    scripts = []
    for seed in range(1 + ("dp2" in layout)):
        long, *others = sentences([60, 1, 4, 30], seed)
        sampling = SamplingParams(seed=seed, frequency_penalty=0.3)
        seeded = [SequenceRequest(f"choice {n}", long, 30, sampling, n) for n in range(2)]
        scripts.append([seeded, *([greedy(str(len(ids)), ids, 50)] for ids in others)])
    results = run_group(folder, layout, device_type, scripts, **options)
    for _, stats, steps in results:
        assert min(stats.accepted) > 0
        assert any(plan.commands for plan, _ in steps)
    assert sum(stats.preemptions for _, stats, _ in results) > 0


def test_every_rank_drafts_from_the_same_earlier_replies(folder, device_type):
    """A rank with other drafts would add the wrong sums to its peer's."""
    noise = SamplingParams(temperature=5)
    first, again = (SequenceRequest(id_, [1], 16, noise, cache_salt=b"salt") for id_ in "ab")
    script = [[first], *[[]] * 18, [again]]
    [(_, stats, _)] = run_group(folder, "tp2", device_type, [script], speculative_method="ngram")
    assert sum(stats.accepted) > 7


@pytest.mark.parametrize("layout", ["tp2", "dp2+ep"])
def test_sparse_latent_attention_with_prefix_hits(tmp_path, device_type, layout):
    folder, scripts = save_trained("deepseek_v32", tmp_path), []
    for seed in range(1 + ("dp2" in layout)):
        long, short = sentences([60, 4], seed)
        scripts.append(
            [
                [greedy("long", long, 30)],
                [greedy("short", short, 50)],
                [greedy("fork", long[:50], 9)],
            ]
        )
    for _, stats, steps in run_group(folder, layout, device_type, scripts):
        assert min(stats.accepted) > 0
        assert any(row.start == 48 for plan, _ in steps for row in plan.prefills)


def test_one_shard_prefills_while_one_verifies_and_one_idles(folder, device_type):
    """The first one then runs to the context's last token, while its peer still drafts."""
    long, short = sentences([190, 4])
    scripts = [[[], [], [greedy("long", long, 2)]], [[greedy("short", short, 60)]], []]
    results = run_group(folder, "dp3+ep", device_type, scripts)
    together = zip(*([plan for plan, _ in steps] for *_, steps in results), strict=True)
    assert any(a.prefills and b.drafts == 3 and not c.num_rows for a, b, c in together)
