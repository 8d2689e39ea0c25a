"""A GPU's sleep, on a stand-in for CUDA's driver that holds to the order of its calls."""

import ctypes
import random
from types import SimpleNamespace

import psutil
import pytest
import torch

from moesaic.core.control import ServerState
from moesaic.core.errors import InvalidRequestError
from moesaic.engine import sleep
from moesaic.runner import host_memory
from moesaic.runner.virtual_memory import MappedRegion, Segments

GARBAGE, OUT_OF_MEMORY = 0xAB, 2


class Driver:
    """Addresses are the host's. Memory that is not mapped, or newly mapped, holds garbage."""

    def __init__(self, room):
        self.room, self.reserved, self.mapped, self.usable, self.handles = room, {}, {}, {}, {}

    def cuMemAddressReserve(self, address, size, *_):
        memory = torch.full((size.value,), GARBAGE, dtype=torch.uint8)
        address._obj.value, self.reserved[memory.data_ptr()] = memory.data_ptr(), memory

    def cuMemAddressFree(self, address, _):
        assert address.value not in self.mapped
        del self.reserved[address.value]

    def cuMemCreate(self, handle, size, properties, _):
        assert ctypes.sizeof(properties._obj) == 32
        if sum(self.mapped.values()) + size.value > self.room:
            return OUT_OF_MEMORY
        handle._obj.value, self.handles[7] = 7, size.value

    def cuMemRelease(self, handle):
        del self.handles[handle.value]

    def cuMemMap(self, address, size, _, handle, __):
        assert address.value not in self.mapped
        assert self.handles[handle.value] == size.value == len(self.reserved[address.value])
        self.mapped[address.value] = size.value

    def cuMemSetAccess(self, address, *_):
        self.usable[address.value] = self.mapped[address.value]

    def cuMemUnmap(self, address, size):
        assert self.mapped.pop(address.value) == self.usable.pop(address.value) == size.value
        self.reserved[address.value].fill_(GARBAGE)

    def cuMemsetD8_v2(self, address, value, size):
        ctypes.memset(self._usable(address, size), value, size.value)

    def cuMemcpyDtoH_v2(self, host, address, size):
        ctypes.memmove(host, self._usable(address, size), size.value)

    def cuMemcpyHtoD_v2(self, address, host, size):
        ctypes.memmove(self._usable(address, size), host, size.value)

    def cuCtxSynchronize(self):
        pass

    def _usable(self, address, size):
        first, end = address.value, address.value + size.value
        assert any(start <= first and end <= start + n for start, n in self.usable.items())
        return first


@pytest.mark.parametrize("seed", range(20))
def test_only_what_is_needed_goes_to_the_host_and_comes_back(seed):
    rng, driver = random.Random(seed), Driver(room=2**20)
    segments = Segments(driver, 0)
    region = MappedRegion(segments, torch.device("cpu"))
    blocks = [driver.reserved[segments.allocate(rng.choice([64, 4096]))] for _ in range(3)]
    most = 0
    for _ in range(3):
        unneeded = []
        for block in blocks:  # which may overlap, and reach either end
            block.random_(1, GARBAGE, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
            places = [0, len(block), *rng.sample(range(len(block)), 3)]
            unneeded += [block[slice(*sorted(rng.sample(places, 2)))] for _ in range(seed % 3)]
        for each in unneeded:
            each.zero_()
        expected = torch.cat(blocks)
        for each in unneeded:
            each.fill_(1)
        most, backup = max(most, expected.count_nonzero()), region.backup_for(unneeded)
        assert len(backup) == most
        region.release(unneeded, backup)
        assert not driver.mapped
        assert not driver.handles
        region.restore()
        assert torch.equal(torch.cat(blocks), expected)


def test_no_address_is_left_behind():
    segments = Segments(driver := Driver(room=100), 0)
    awake, asleep = segments.allocate(40), segments.allocate(40)
    assert segments.allocate(40) is None
    segments.free(awake)
    segments.unmap()
    segments.free(asleep)
    assert not driver.reserved


def test_ranks_that_sleep_together_do_not_count_on_the_same_host_memory(monkeypatch):
    size, cpu, asleep = 2**26, torch.device("cpu"), ServerState(asleep={"weights"}, sleep_level=1)

    def region(_):
        segments = Segments(None, 0)
        segments.sizes = {0: size}
        return MappedRegion(segments, cpu)

    def used():
        return psutil.Process().memory_info().rss

    monkeypatch.setattr(sleep, "new_region", region)
    first, second = ranks = [sleep.Sleep(cpu, enabled=True) for _ in range(2)]
    for each in ranks:
        capacity = SimpleNamespace(page_groups=())
        each.runner = SimpleNamespace(caches=None, capacity=capacity)
    limit = used() + 1.5 * size
    monkeypatch.setattr(host_memory, "has_room_for", lambda nbytes: used() + nbytes <= limit)
    change = first.prepare(ServerState(), asleep)
    with pytest.raises(InvalidRequestError, match="the host has no room"):
        second.prepare(ServerState(), asleep)
    del change  # as after a refusal
    assert second.prepare(ServerState(), asleep)
