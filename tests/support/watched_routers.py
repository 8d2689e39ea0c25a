"""Preloaded on the fault soak's router nodes. Routers use its relays, and list their requests."""

import os
from dataclasses import replace
from pathlib import Path

from moesaic.router.router import Router
from moesaic.rpc.shard_client import ShardClient
from tests.support.link_relay import relayed

_connect, _generate = ShardClient.connect, Router.generate


async def connect(address, *rest):
    links, transfers = map(int, os.environ["SOAK_RELAYS"].split())
    client = await _connect(await relayed(links, address), *rest)
    if client.info.role == "prefill":
        client.lender = replace(client.lender, address=await relayed(transfers, address))
    return client


def generate(router, request, *rest):
    with Path(os.environ["SOAK_REQUESTS"], str(os.getpid())).open("a") as file:
        print(request.handling.cache_salt, file=file)
    return _generate(router, request, *rest)


ShardClient.connect, Router.generate = staticmethod(connect), generate
