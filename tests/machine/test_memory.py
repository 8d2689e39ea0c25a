"""The host tier's size, on machines that are made of files."""

from types import SimpleNamespace

import pytest
import torch

from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.engine.tier_size import tier_bytes
from moesaic.host import memory
from moesaic.host.memory import GIB, LIMIT_VARIABLE, has_room_for
from moesaic.runner.host_memory import HostMemory

EIGHT_CARDS = {
    f"sys/bus/pci/devices/{n}/{name}": value
    for n, kind in enumerate(["0x030200"] * 8 + ["0x068000"] * 4)  # and their switches
    for name, value in (("vendor", "0x10de"), ("class", kind))
}
V1, V2 = "sys/fs/cgroup/memory/", "sys/fs/cgroup/"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It has 1,024 GiB and eight GPUs, of which the container sees `gpus`."""
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    whole = SimpleNamespace(total=1024 * GIB, available=1000 * GIB)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: whole)
    monkeypatch.delenv(LIMIT_VARIABLE, raising=False)

    def make(files, gpus=1):
        cards = {f"dev/nvidia{name}": "" for name in (*range(gpus), "ctl", "-uvm")}
        for name, text in (EIGHT_CARDS | cards | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return make


def size(ranks=1, on_gpu=True, **settings):
    return tier_bytes(Settings(model="any", **settings), ranks, on_gpu=on_gpu) / GIB


@pytest.mark.parametrize(
    ("files", "gpus", "expected"),
    [
        ({V2 + "memory.max": "max"}, 1, 64),  # seven other containers may do the same
        ({V1 + "memory.limit_in_bytes": 9223372036854771712}, 8, 64),
        ({V2 + "memory.max": 120 * GIB}, 1, 60),
        ({V2 + "memory.max": 900 * GIB}, 1, 64),  # and each may have such a limit
        ({V1 + "memory.stat": f"cache 0\nhierarchical_memory_limit {40 * GIB}"}, 1, 20),
        ({V2 + "memory.max": 200 * GIB}, 4, 25),  # other groups may come to the other three
        ({V2 + "memory.max": 200 * GIB, V2 + "memory.high": 100 * GIB}, 1, 50),
        ({V1 + "memory.limit_in_bytes": 16 * GIB, "proc/self/cgroup": "4:memory:/docker/x"}, 1, 4),
        ({V2 + "memory.max": 8 * GIB}, 1, 0),
        ({V2 + "job/memory.max": 60 * GIB, "proc/self/cgroup": "0::/job/step/task"}, 1, 30),
    ],
)
def test_the_default_is_a_share_of_the_tightest_limit(machine, files, gpus, expected):
    machine(files, gpus)
    assert size() == expected


def test_the_default_follows_a_stated_limit_and_the_ranks(machine, monkeypatch):
    machine({})
    monkeypatch.setenv(LIMIT_VARIABLE, str(96 * GIB))
    assert (size(), size(ranks=2)) == (48, 24)
    assert size(on_gpu=False) == size(enable_prefix_caching=False) == 0


@pytest.mark.parametrize("limit", [16, 30, 100, 256, 5000])
@pytest.mark.parametrize("gpus", [1, 2, 8])
@pytest.mark.parametrize("utilization", [0.9, 0.45, 0.1])
def test_groups_on_all_the_gpus_leave_half_of_the_container_and_of_the_machine(
    machine, limit, gpus, utilization
):
    machine({V2 + "memory.max": limit * GIB}, gpus)
    ranks = gpus * int(1 / utilization)
    for in_a_group in (1, gpus):
        taken = ranks * size(in_a_group, gpu_memory_utilization=utilization)
        assert taken <= min(limit / 2, max(limit - 12 * ranks, 0))
        assert taken * 8 / gpus <= 1024 / 2


def test_a_size_is_for_a_shard_and_must_fit_the_node(machine):
    machine({V2 + "memory.max": 100 * GIB})
    assert size(4, False, kv_offloading_size=40, tensor_parallel_size=2) == 20
    assert size(kv_offloading_size=0) == 0
    with pytest.raises(StartupError, match=r"needs 90\.0 GiB on this node"):
        size(4, kv_offloading_size=45, tensor_parallel_size=2)
    with pytest.raises(StartupError, match="needs the prefix cache"):
        size(kv_offloading_size=1, enable_prefix_caching=False)


@pytest.mark.parametrize(
    ("folder", "limit", "usage", "prefix"),
    [(V2, "max", "current", ""), (V1, "limit_in_bytes", "usage_in_bytes", "total_")],
    ids=["v2", "v1"],
)
def test_files_in_the_page_cache_leave_room(machine, folder, limit, usage, prefix):
    stat = f"{prefix}active_file {10 * GIB}\n{prefix}inactive_file {20 * GIB}"
    values = {limit: 100 * GIB, usage: 99 * GIB, "stat": stat}
    machine({f"{folder}memory.{name}": value for name, value in values.items()})
    assert has_room_for(15 * GIB)
    assert not has_room_for(17 * GIB)


def test_memory_that_cannot_be_reserved_leaves_the_tier_empty(machine, caplog):
    machine({})
    tier = HostMemory([(2**30, 2**30)], torch.device("cpu"))
    tier.start_pinning(is_serving=lambda: False)
    tier.wait()
    assert tier.ready == (0,)
    assert "stays empty" in caplog.text


def test_the_tier_takes_nothing_of_a_container_that_is_nearly_full(machine, caplog):
    machine({V2 + "memory.max": 100 * GIB, V2 + "memory.current": 90 * GIB})
    tier = HostMemory([(100, 4096)], torch.device("cpu"))
    tier.start_pinning(is_serving=lambda: False)
    tier.wait()
    assert (tier.ready, tier.growing) == ((0,), False)
    assert "nearly full" in caplog.text
