"""LoRA adapters, as routers and shards name them."""

from collections.abc import Mapping
from hashlib import blake2b
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

NO_ADAPTER = -1  # as a slot
# Ends a sequence whose adapter a shard lacks, in the place of a grammar's error.
ADAPTER_GONE = "its adapter is not loaded"
MAX_ADAPTERS = 4096  # that are served at once. Every change of the server lists them all.


class Adapter(BaseModel):
    """An adapter's files, pinned by content."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    path: str  # a folder, or a name on the hub
    commit: str | None = None  # on the hub
    digest: str
    optional: bool = False  # a new group that can no longer read it starts without it


class AdapterLoad(NamedTuple):
    """A command to copy an adapter to the device. Slots are numbered across a group's shards."""

    slot: int
    digest: str


def served(
    at_start: Mapping[str, Adapter], changes: Mapping[str, Adapter | None]
) -> dict[str, Adapter]:
    """Return the adapters by name. A change to None has unloaded one."""
    return {name: each for name, each in {**at_start, **changes}.items() if each is not None}


def salted(salt: bytes, adapter: str) -> bytes:
    """Return the cache salt under an adapter, by its name or digest. The base's is unchanged."""
    if not adapter:
        return salt
    return blake2b(adapter.encode(), digest_size=16, key=salt, person=b"adapter").digest()
