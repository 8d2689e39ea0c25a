"""Tells each of a shard's routers what the others have sent it, so that all of them route alike."""

import asyncio
from collections.abc import Collection, Sequence, Sized
from typing import Protocol

from moesaic.core.adapters import salted
from moesaic.core.sequence import SequenceRequest
from moesaic.core.shard import ShardInfo
from moesaic.router.dispatch.prefixes import PrefixRecord, block_keys
from moesaic.rpc.internal import shard_pb2 as pb

_PERIOD_S = 0.01  # changes within it share a frame


class Reader(Protocol):
    """A router's link."""

    @property
    def open_ids(self) -> Sized: ...

    def send(self, frame: pb.ShardFrame) -> None: ...


class Bulletins:
    """Lives on the event loop of the shard's server, which keeps `readers` up to date."""

    def __init__(self, info: ShardInfo, readers: Collection[Reader]) -> None:
        self._info, self._readers, self._record = info, readers, PrefixRecord(info)
        self._prompts: list[tuple[Reader, pb.Blocks]] = []  # since the last bulletin
        self._told: dict[Reader, int] = {}  # the load of the others
        self._is_due = False

    def greet(self, reader: Reader) -> None:
        """Tell a new router of all that the shard should have."""
        self._publish(absent=reader)
        if keys := self._record.all_keys():
            self._tell(reader, [pb.Blocks(keys=keys)])

    def note_prompts(self, sender: Reader, requests: Sequence[SequenceRequest]) -> None:
        for earlier, request in zip([None, *requests], requests, strict=False):
            if earlier is not None and request.shares_prompt(earlier):
                continue
            salt = salted(request.cache_salt, request.adapter)
            if keys := block_keys(request.prompt_ids, request.images, salt):
                self._record.add(keys)
                self._prompts.append((sender, pb.Blocks(keys=keys)))
        self.note_load()

    def forget_prompts(self) -> None:
        self._record, self._prompts = PrefixRecord(self._info), []

    def note_load(self) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(_PERIOD_S, self._publish)

    def _publish(self, absent: Reader | None = None) -> None:
        prompts, self._prompts, self._is_due = self._prompts, [], False
        self._told = {reader: self._told.get(reader, 0) for reader in self._readers}
        for reader in self._readers:
            news = [blocks for sender, blocks in prompts if sender is not reader]
            self._tell(reader, [] if reader is absent else news)

    def _tell(self, reader: Reader, prompts: list[pb.Blocks]) -> None:
        load = sum(len(other.open_ids) for other in self._readers if other is not reader)
        if prompts or load != self._told[reader]:
            self._told[reader] = load
            reader.send(pb.ShardFrame(bulletin=pb.Bulletin(others_load=load, prompts=prompts)))
