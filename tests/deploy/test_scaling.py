import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from moesaic.cluster import group
from moesaic.cluster.scaling import LOAD, group_load, wanted_groups
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.core.shard import ShardStats

IDLE = ShardStats(total_pages=100)
SEATS = 10


def wanted(*groups, target=None):
    """Each group is a list of its shards' statistics, or None if it has not reported."""
    loads = {
        name: group_load(Settings(model="m"), [(stats, SEATS) for stats in shards])
        for name, shards in enumerate(groups)
        if shards
    }
    context = SimpleNamespace(
        running_replicas=range(len(groups)),
        aggregated_metrics={LOAD: loads} if loads else None,
        target_num_replicas=target or len(groups),
    )
    return wanted_groups(context)[0]


@pytest.mark.parametrize(
    ("field", "at_target"),
    [("waiting", 8), ("running", 8), ("used_pages", 80), ("used_states", 40)],
)
def test_each_kind_of_pressure_adds_a_group_past_its_target(field, at_target):
    def shard(value):
        return ShardStats(total_pages=100, total_states=50, **{field: value})

    assert wanted([shard(at_target)]) == 1
    assert wanted([shard(at_target + 1)]) == 2
    assert wanted([shard(at_target + 1), IDLE]) == 1  # the other shard has room
    # The same work on two groups must not remove the one that it added.
    assert wanted([shard(at_target // 2)], [shard(at_target // 2 + 1)]) == 2
    assert wanted([shard(at_target // 2)], [shard(at_target // 2)]) == 1


def test_missing_figures_change_nothing():
    assert wanted(None, None) == 2
    assert wanted(target=3) == 3
    assert wanted([IDLE], [IDLE]) == 1


def test_a_group_that_is_loading_is_not_asked_for_again():
    assert wanted([ShardStats(running=SEATS)], target=2) == 2


def test_a_start_that_hangs_ends_with_the_setting_to_change():
    async def hang(*_):
        await asyncio.Event().wait()

    with mock.patch.object(group, "_start", hang), pytest.raises(StartupError, match="--startup-"):
        asyncio.run(group._start_in_time([], Settings(model="m", startup_timeout=1), "secret"))
