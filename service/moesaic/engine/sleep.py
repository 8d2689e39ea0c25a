"""Frees a rank's device memory while the server sleeps."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from moesaic.core.control import ServerState, Tag
from moesaic.core.errors import InvalidRequestError
from moesaic.engine.control import Change
from moesaic.host.memory import GIB
from moesaic.runner.runner import Runner
from moesaic.runner.virtual_memory import Region, new_region

_FREED: tuple[Tag, ...] = ("weights", "kv_cache")  # the second has the runner's buffers too


class Sleep:
    """Make it before the model has memory, and give it the `runner` afterwards."""

    runner: Runner

    def __init__(self, device: torch.device, *, enabled: bool) -> None:
        self._device = device
        self._regions = {tag: new_region(device) for tag in _FREED if enabled}

    def allocating(self, tag: Tag) -> AbstractContextManager[None]:
        return self._regions[tag].allocating() if self._regions else nullcontext()

    def prepare(self, old: ServerState, new: ServerState) -> Change | None:
        freed = [tag for tag in _FREED if tag in new.asleep - old.asleep]
        if freed and not self._regions:
            raise InvalidRequestError("request", "needs a server with --enable-sleep-mode")
        going = [self._release(tag, new.sleep_level) for tag in freed]
        coming = [self._regions[tag] for tag in _FREED if tag in old.asleep - new.asleep]
        if wanted := sum(region.device_bytes for region in coming):
            torch.cuda.empty_cache()
            if wanted > (free := torch.cuda.mem_get_info(self._device)[0]):
                raise InvalidRequestError(
                    "request",
                    f"waking takes {wanted / GIB:.1f} GiB, and a GPU has {free / GIB:.1f} free",
                )
        return partial(self._change, going, coming) if going or coming else None

    def _release(self, tag: Tag, level: int) -> Change:
        """Take the host's memory now: ranks that only asked for room would all count the same."""
        region, unneeded = self._regions[tag], self._unneeded(tag, level)
        try:
            return partial(region.release, unneeded, region.backup_for(unneeded))
        except (MemoryError, OSError):
            raise InvalidRequestError(
                "level", "the host has no room for what its ranks would keep there. 2 needs least"
            ) from None

    def _unneeded(self, tag: Tag, level: int) -> list[Tensor]:
        caches, groups = self.runner.caches, range(len(self.runner.capacity.page_groups))
        if tag == "weights":
            return list(self.runner.model.parameters()) if level == 2 else []
        return [*caches.states, *(each for group in groups for each in caches.pages_of(group))]

    def _change(self, going: Sequence[Change], coming: Sequence[Region]) -> None:
        if on_gpu := self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # it also gives this thread the driver's context
        for release in going:
            release()
        for region in coming:
            region.restore()
        if going and on_gpu:
            torch.cuda.empty_cache()  # the eager steps' scratch
