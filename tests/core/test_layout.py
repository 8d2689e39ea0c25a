import random
from dataclasses import replace

import pytest

from moesaic.cluster.reservation import bundle_sizes, sizes_to_ask_for
from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.model_config import ExpertsConfig, ModelConfig
from moesaic.core.settings import Settings

DENSE = ModelConfig("Toy", "float32", 515, (), 64, 2, 64, 99, 12, 2, 8, 1e-6, 1e4, None, False, 1)


def with_experts(count, width=40):
    return replace(DENSE, experts=ExpertsConfig(count, 1, width, True, frozenset({0})))


def test_neighbours_share_a_kv_head():
    heads = [Layout(tp=4).slices(DENSE, rank).kv_heads for rank in range(4)]
    assert heads == [range(1), range(1), range(1, 2), range(1, 2)]


@pytest.mark.parametrize("seed", range(50))
def test_the_ranks_slices_cover_the_model(seed):
    rng = random.Random(seed)
    config = replace(with_experts(rng.randint(1, 40)), vocab_size=rng.randint(1, 900))
    layout = Layout(rng.choice([1, 2, 4, 6]), rng.randint(1, 5), rng.random() < 0.7, seed % 9)
    layout.check(config)
    group = [layout.slices(config, rank) for rank in range(layout.size)]
    shard = group[-layout.tp :]
    for name, total in (("heads", 12), ("mlp", 99), ("vocab", shard[0].padded_vocab_size)):
        assert [n for slices in shard for n in getattr(slices, name)] == list(range(total))
    assert shard[0].padded_vocab_size >= config.vocab_size
    assert all({head // 6 for head in each.heads} == set(each.kv_heads) for each in shard)
    held = {(expert, n) for each in group for expert in each.experts for n in each.expert_inner}
    assert len(held) == config.experts.count * 40
    assert {len(set(each.experts)) for each in group} == {len(group[0].experts)}


@pytest.mark.parametrize(
    ("layout", "config", "message"),
    [
        (Layout(tp=4), replace(DENSE, num_kv_heads=3), "3 KV heads. These sizes can: 1, 3, 6, 12"),
        (Layout(tp=8), DENSE, "--tensor-parallel-size 8 cannot split 12"),
        (Layout(tp=2, expert_parallel=True), DENSE, "Toy has none"),
        (Layout(dp=8), with_experts(4, width=7), "Pass --enable-expert-parallel"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(layout, config, message):
    with pytest.raises(StartupError, match=message):
        layout.check(config)


@pytest.mark.parametrize(
    "values",
    [{"enable_eplb": True}, {"num_redundant_experts": 2}, {"all2all_backend": "flashinfer"}],
)
def test_a_setting_for_spread_experts_needs_them(values):
    with pytest.raises(StartupError, match="needs --enable-expert-parallel"):
        Settings.parse({"model": "m", "data_parallel_size": 2, **values})


@pytest.mark.parametrize(
    ("layout", "room", "sizes"),
    [
        (Layout(4, 4), [8, 0, 8], [4, 4, 4, 4]),
        (Layout(2, 3), [3, 3], [2, 2, 1, 1]),
        (Layout(16, 1), [8, 8, 8], [8, 8]),
        (Layout(2, 2), [3], None),
        (Layout(), [], None),
    ],
)
def test_a_shard_stays_on_one_node_where_it_fits(layout, room, sizes):
    assert bundle_sizes(layout, room) == sizes


@pytest.mark.parametrize(
    ("room", "sizes"), [([], [8, 8]), ([0], [8, 8]), ([0, 4], [4] * 4), ([0, 16], [16])]
)
def test_an_autoscaler_is_asked_for_no_more_than_a_node_holds(room, sizes):
    assert sizes_to_ask_for(Layout(tp=16), room) == sizes
