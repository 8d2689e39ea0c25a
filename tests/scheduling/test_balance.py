import numpy as np
import pytest

from moesaic.core.layout import Layout
from moesaic.scheduling.balance import rebalance


def first_placement(experts, ranks, redundant):
    layout = Layout(dp=ranks, expert_parallel=True, redundant_experts=redundant)
    return np.array([layout.first_experts(experts, rank) for rank in range(ranks)])


def busiest_over_mean(placed, demand):
    rows = placed.tolist()
    loads = [sum(demand[e] / sum(e in other for other in rows) for e in row) for row in rows]
    return max(loads) * len(loads) / sum(loads)


@pytest.mark.parametrize("seed", range(300))
def test_any_demand_gives_a_valid_placement_that_is_no_worse(seed):
    rng = np.random.default_rng(seed)
    experts, ranks = rng.integers(1, 33), rng.integers(2, 10)
    placed = first_placement(experts, ranks, rng.integers(0, 20))
    for _ in range(4):
        demand = (rng.pareto(1, experts) * rng.choice([1, 1000])).astype(np.int64)
        old, placed = placed.copy(), rebalance(placed, demand)
        assert set(placed.flat) == set(range(experts))
        for before, after in zip(old.tolist(), placed.tolist(), strict=True):
            assert len(set(after)) == len(after)
            assert all(before.index(e) == after.index(e) for e in set(before) & set(after))
        if demand.any():
            assert busiest_over_mean(placed, demand) <= busiest_over_mean(old, demand)


@pytest.mark.parametrize(("experts", "ranks"), [(32, 4), (128, 8), (256, 16), (512, 64)])
@pytest.mark.parametrize("seed", range(3))
def test_a_skewed_demand_is_evened_out_and_then_left_alone(experts, ranks, seed):
    demand = np.random.default_rng(seed).permutation(10**6 // np.arange(1, experts + 1))
    first = first_placement(experts, ranks, ranks)
    placed = rebalance(first, demand)
    assert busiest_over_mean(placed, demand) <= 1.15 < busiest_over_mean(first, demand)
    assert rebalance(placed, demand) is placed
