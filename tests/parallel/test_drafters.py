"""Real rank processes draft just what one rank does."""

from dataclasses import replace

import pytest

from moesaic.core.sequence import SamplingParams, SequenceRequest
from tests.support.checkpoints import tiny_model
from tests.support.drafters import Design, Drafter
from tests.support.engines import random_prompts, tiny_engine
from tests.support.rank_jobs import run_turns
from tests.support.ranks import start_ranks

LIMITS = {"max_num_seqs": 3, "max_num_batched_tokens": 32, "kv_cache_tokens": 256}
HOT = SamplingParams(temperature=4)
EAGLE = Design("eagle3", keys={"draft_vocab_size": 450}, own_embedding=True)
DSPARK = Design("dspark", keys={"draft_vocab_size": 450}, layer={"attention_bias": True})


@pytest.mark.parametrize(
    ("layout", "design"),
    [
        ("tp2", EAGLE),
        pytest.param("tp4", DSPARK, marks=pytest.mark.slow),
        pytest.param("dp2+ep", EAGLE, marks=pytest.mark.slow),
        pytest.param("tp2xdp2+ep", Design("dflash"), marks=pytest.mark.slow),
    ],
    ids=lambda value: getattr(value, "method", value),
)
def test_the_same_drafts_are_accepted(tmp_path, device_type, layout, design):
    (target := tiny_model("qwen3_moe")).save_pretrained(folder := tmp_path / "target")
    options = LIMITS | {"speculative_model": Drafter(design, target).save(tmp_path / "drafter")}
    turns = [
        [
            [
                SequenceRequest(str(n), ids, 30, replace(HOT, seed=n))
                for n, ids in enumerate(prompts)
            ]
            for prompts in [random_prompts([40 - 30 * shard, 3], seed=shard)]
        ]
        for shard in range(1 + ("dp2" in layout))
    ]
    with start_ranks(folder, layout, device_type, **options) as ranks:
        results = ranks.on_leaders(run_turns, turns)
    alone = tiny_engine(folder, enforce_eager=True, **options).rank
    for own, shard in zip(turns, results, strict=True):
        for actual, expected in zip(shard, run_turns(alone, own), strict=True):
            assert (actual.token_ids, actual.step_sizes) == (
                expected.token_ids,
                expected.step_sizes,
            )
            assert max(actual.step_sizes) > 1
