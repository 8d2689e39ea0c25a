"""Keeps a router connected to the shards of the groups that Serve is running."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from moesaic.checkpoint.revision import differing, pinned_adapters, pinned_files
from moesaic.core.errors import UnavailableError
from moesaic.core.settings import Settings
from moesaic.core.shard import ShardKey
from moesaic.router.router import Router
from moesaic.rpc.shard_client import ShardClient

logger = logging.getLogger(__name__)

Groups = Mapping[str, Mapping[str, Any]]  # the `group_metadata` of each, by its name

_RECONNECT_S = 1.0
_OF_THE_MODEL = (
    "model",
    "revision",
    "hf_overrides",
    "runner",
    "convert",
    "pooler_config",
    "language_model_only",
    "max_image_tokens",
    "min_pixels",
    "max_pixels",
)


def group_metadata(settings: Settings, addresses: Sequence[str], secret: str) -> dict[str, Any]:
    """What a group publishes through Serve once it is ready."""
    return {
        "config": settings.model_dump_json(),
        "takes": _inputs(settings),
        "shards": addresses,
        "secret": secret,
    }


def _inputs(settings: Settings) -> dict[str, Any]:
    """The settings and files that give tokens and patches their meaning.

    A router and a group must agree on them, since old and new run together in an update.
    """
    adapters = {f"the adapter {name}": x.digest for name, x in pinned_adapters(settings).items()}
    own = {name: getattr(settings, name) for name in _OF_THE_MODEL}
    return own | {"enable_lora": settings.enable_lora or None} | pinned_files(settings) | adapters


class ShardWatcher:
    """Connects a router to each group that Serve lists, and lets go of those that leave.

    A group leaves the list before it is asked to stop: routing ends first, then it drains. But a
    router that has no other shard keeps one that is leaving, so long as some group runs. Either it
    is still connecting to that group, or that has another model and a router of its own.
    """

    def __init__(self, router: Router, settings: Settings) -> None:
        self.has_own_group = asyncio.Event()  # one of its own config, and not of the last
        self._router = router
        self._config, self._inputs = settings.model_dump_json(), _inputs(settings)
        self._links: dict[ShardKey, asyncio.Task[None]] = {}
        self._reached: set[ShardKey] = set()
        self._groups: Groups = {}
        self._listed: dict[str, Groups] = {}  # by deployment

    def update(self, groups: Groups, deployment: str = "") -> None:
        self._listed[deployment] = groups
        groups = {id_: each for own in self._listed.values() for id_, each in own.items()}
        for group in groups.keys() - self._groups.keys():
            if differences := differing(self._inputs, groups[group]["takes"]):
                logger.info("This router leaves out a group that differs in %s.", differences)
        self._groups = groups
        wanted = {
            ShardKey(group, index): address
            for group, metadata in groups.items()
            if metadata["takes"] == self._inputs
            for index, address in enumerate(metadata["shards"])
        }
        for key in self._links.keys() - wanted.keys():
            self._links.pop(key).cancel()
            # A group that is stopped is still connected when it leaves. One that failed is not.
            if key in self._reached and key not in self._router.connected_shards:
                self._router.metrics.lost_groups.add(key.group)
            self._reached.discard(key)
        for key in wanted.keys() - self._links.keys():
            self._links[key] = asyncio.create_task(self._stay_connected(key, wanted[key]))
        self._let_go()

    def _let_go(self) -> None:
        if not self._groups or not self._router.shard_keys.isdisjoint(self._links):
            for key in self._router.connected_shards - self._links.keys():
                self._router.remove_shard(key)

    async def _stay_connected(self, key: ShardKey, address: str) -> None:
        """Connect to a shard, and again whenever the connection breaks."""
        while True:
            if key not in self._router.connected_shards:
                with suppress(UnavailableError):
                    secret = self._groups[key.group]["secret"]
                    self._router.add_shard(key, await ShardClient.connect(address, secret))
                    self._reached.add(key)
            if key in self._router.shard_keys:  # a new one must first reach the server's state
                if self._groups[key.group]["config"] == self._config:
                    self.has_own_group.set()
                self._let_go()
            await asyncio.sleep(_RECONNECT_S)
