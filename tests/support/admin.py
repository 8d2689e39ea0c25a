"""A router with an admin key."""

import json
import os
from unittest import mock

from moesaic.core.shard import ShardKey
from moesaic.engine.engine import Engine
from moesaic.engine.loop import EngineLoop
from moesaic.rpc.shard_client import ShardClient
from moesaic.rpc.shard_server import ShardServer
from moesaic.rpc.v1.admin_pb2_grpc import AdminServiceStub
from tests.support.router_stack import LoopThread, RouterStack
from tests.support.scripted_shard import SECRET

KEY = "sesame"
ADMIN = {"authorization": f"Bearer {KEY}"}
METADATA = [*ADMIN.items()]


class AdminStack(RouterStack):
    def __init__(self, folder, **settings):
        with mock.patch.dict(os.environ, MOESAIC_ADMIN_KEYS=KEY):
            super().__init__(folder, **settings)
        self.admin = AdminServiceStub(self.channel)

    @property
    def state(self):
        return self.router.control.state

    def do(self, path, body=b""):
        """Post, or with a body of None get, and return the JSON of a reply that must be good."""
        status, text = self.request(path, body, ADMIN)
        assert status == 200, text
        return json.loads(text)

    def refusal(self, path, body=b""):
        status, text = self.request(path, body, ADMIN)
        assert status == 400, text
        return json.loads(text)["error"]["message"]

    def load(self, folder, **fields):
        return self.do("/update_weights", {"update_info": {"path": str(folder)}} | fields)

    def connect(self, key, other):
        """Connect to a shard of another stack."""
        connection = self.run(ShardClient.connect(other.addresses[key], SECRET))
        self.call(self.router.add_shard, ShardKey(key), connection)

    def add_ranks(self, ranks, group="group"):
        """Serve the shards of `start_ranks`, each from its first rank's process."""
        for shard, address in enumerate(ranks.on_leaders(_serve, [None] * ranks.layout.dp)):
            connection = self.run(ShardClient.connect(address, SECRET))
            self.call(self.router.add_shard, ShardKey(group, shard), connection)

    def sample(self, prompt, count=4, **fields):
        """Return the reply to a greedy completion of token ids."""
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "logprobs": 0}
        return self.do("/v1/completions", body | _AS_IDS | fields)


_AS_IDS = {"ignore_eos": True, "return_token_ids": True}
_running = []


def _serve(rank, _):
    _running[:] = thread, server = LoopThread(), ShardServer(EngineLoop(Engine(rank)), SECRET)
    return thread.run(server.start("127.0.0.1"))


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]
