"""Adapters under each way of spreading a model."""

from unittest import mock

import pytest

from moesaic.engine.engine import Engine
from tests.support.adapters import Adapters
from tests.support.checkpoints import tiny_model
from tests.support.engines import run_all
from tests.support.rank_jobs import plan_ahead
from tests.support.ranks import start_ranks

MOVING = {"enable_eplb": True, "eplb_step_interval": 2}
ROUNDS = 100


def run_and_count(rank, turns):
    """All shards step equally often. A round in which none runs need not be a turn's last."""
    engine, results = Engine(rank), []
    for requests in turns:
        with mock.patch.object(engine, "step", wraps=engine.step) as step:
            results += run_all(engine, requests)
        assert step.call_count <= ROUNDS
        for _ in range(ROUNDS - step.call_count):
            engine.step()
    return results, rank.balancer and rank.balancer.moves


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("llama", "tp4", {}),  # with fewer KV heads than ranks
        ("qwen3_next", "tp2", {}),
        ("gpt_oss", "dp2", {}),
        ("deepseek_v3", "tp2xdp2+ep", {}),
        ("qwen3_moe", "dp2+ep", MOVING),
    ],
)
def test_ranks_match_peft(family, layout, options, tmp_path, device_type):
    (model := tiny_model(family)).save_pretrained(tmp_path / "base")
    adapters = Adapters(model, tmp_path)
    options = options | adapters.settings | {"max_loras": 2, "max_num_seqs": 4}
    with start_ranks(tmp_path / "base", layout, device_type, set_up=plan_ahead, **options) as ranks:
        # Shards put other adapters in their slots, and at last one of them has none.
        turns = [
            [adapters.requests(), adapters.requests([20, 4], seed=1, names=["odd"])],
            [
                adapters.requests(seed=2, names=["odd", "", "wide", "few"]),
                adapters.requests([9], seed=3, names=[""]),
            ],
        ][: ranks.layout.dp]
        outcomes = ranks.on_leaders(run_and_count, turns)
    for (first, second), (results, _) in zip(turns, outcomes, strict=True):
        adapters.check(first + second, results)
    if "enable_eplb" in options:
        assert sum(moves for _, moves in outcomes)
