"""Real ranks whose copies end out of step, or fail, give the texts of one rank without a tier."""

import pytest

from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import tiny_engine
from tests.support.host_tier import SMALL_CACHE, TIER, disturb_copies, run_chats, wait_for_memory
from tests.support.ranks import start_ranks


@pytest.mark.parametrize(
    ("layout", "family", "options"),
    [
        ("tp2", "qwen3_5_moe", {"state_slots": 7, "speculative_tokens": 2}),
        pytest.param("tp2xdp2+ep", "gpt_oss", {}, marks=pytest.mark.slow),
        pytest.param("dp2+ep", "deepseek_v32", {}, marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_chats_that_overflow_the_cache(tmp_path, device_type, layout, family, options):
    folder = save_tiny_checkpoint(family, tmp_path)
    options = SMALL_CACHE | TIER | {"enforce_eager": True} | options
    with start_ranks(folder, layout, device_type, set_up=disturb_copies, **options) as ranks:
        ranks.on_all(wait_for_memory)
        results = ranks.on_leaders(run_chats, range(ranks.layout.dp))
    alone = tiny_engine(folder, enforce_eager=True, max_num_seqs=8).rank
    for seed, (texts, stats) in enumerate(results):
        assert texts == run_chats(alone, seed)[0]
        assert stats.used_pages == stats.used_states == stats.copying == 0
        assert stats.host_hit_tokens > 0
        assert stats.host_total_bytes == pytest.approx(2**30 * TIER["kv_offloading_size"], rel=0.05)
    assert sum(stats.failed_copies for _, stats in results) > 0
