"""Preloaded on the fault soak's router nodes. Routers use its relay, and list their requests."""

import os
from pathlib import Path

from moesaic.router.router import Router
from moesaic.rpc.shard_client import ShardClient
from tests.support.link_relay import relayed

_connect, _generate = ShardClient.connect, Router.generate


async def connect(address, *rest):
    return await _connect(await relayed(int(os.environ["SOAK_RELAY"]), address), *rest)


def generate(router, request, *rest):
    with Path(os.environ["SOAK_REQUESTS"], str(os.getpid())).open("a") as file:
        print(request.handling.cache_salt, file=file)
    return _generate(router, request, *rest)


ShardClient.connect, Router.generate = staticmethod(connect), generate
