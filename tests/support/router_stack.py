"""A real router, with both APIs on loopback, in front of scripted shards. No Ray and no model."""

import asyncio
import json
import socket
import threading
import time
import urllib.error
import urllib.request
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from inspect import isasyncgenfunction
from pkgutil import resolve_name

import grpc
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from moesaic.core.settings import Settings
from moesaic.core.shard import ShardKey
from moesaic.router.api.http import create_app
from moesaic.router.metrics.ledger import Ledger
from moesaic.router.router import Router
from moesaic.rpc.public_service import SERVICER_FUNCTIONS, PublicService
from moesaic.rpc.shard_client import ShardClient
from moesaic.rpc.shard_server import ShardServer
from moesaic.rpc.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.scripted_shard import INFO, SECRET, ScriptedShard

MODEL = "toy/model"
PATIENCE_S = 30  # only a failing test waits this long


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


class LoopThread:
    """An event loop beside the test, so that tests can use blocking clients."""

    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def spawn(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine):
        return self.spawn(coroutine).result(PATIENCE_S)

    def call(self, function, *args):
        async def on_loop():
            return function(*args)

        return self.run(on_loop())

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class _AsServeCallsIt:
    """Serve passes the context by name, and keeps the status that was set before a raise."""

    def __init__(self, service):
        self._service = service

    def __getattr__(self, name):
        method = getattr(self._service, name)

        async def unary(request, context):
            try:
                return await method(request, grpc_context=context)
            except Exception:
                await context.abort(context.code(), context.details())

        async def stream(request, context):
            try:
                async with aclosing(method(request, grpc_context=context)) as messages:
                    async for message in messages:
                        await context.write(message)
            except grpc.aio.InternalError:
                pass  # the client left during a write
            except Exception:
                await context.abort(context.code(), context.details())

        return stream if isasyncgenfunction(method) else unary


class RouterStack(LoopThread):
    def __init__(self, model_folder, local=False, **settings):
        super().__init__()
        self.router = Router(
            Settings(model=MODEL, **settings), model_folder, Ledger().record, local=local
        )
        self.servers, self.addresses = {}, {}
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._http = uvicorn.Server(uvicorn.Config(create_app(self.router), log_config=None))
        self._serving = self.spawn(self._http.serve([listener]))
        self.grpc_address = self.run(self._start_grpc())
        self.channel = grpc.insecure_channel(self.grpc_address)
        self.grpc = InferenceServiceStub(self.channel)
        client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE_S
        )
        self.openai = client
        self.complete = partial(client.completions.create, model=MODEL, prompt="Hi")
        self.chat = partial(
            client.chat.completions.create,
            model=MODEL,
            messages=[{"role": "user", "content": "Hi"}],
        )

    async def _start_grpc(self):
        self._grpc_server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
        for path in SERVICER_FUNCTIONS:
            resolve_name(path)(_AsServeCallsIt(PublicService(self.router)), self._grpc_server)
        port = self._grpc_server.add_insecure_port("127.0.0.1:0")
        await self._grpc_server.start()
        return f"127.0.0.1:{port}"

    def add_shard(self, key="shard-0", shard=None, **info):
        shard = shard or ScriptedShard(replace(INFO, **info))
        self.servers[key] = ShardServer(shard, SECRET)
        address = self.addresses[key] = self.run(self.servers[key].start("127.0.0.1"))
        self.call(
            self.router.add_shard,
            ShardKey(*key) if isinstance(key, tuple) else ShardKey(key),
            self.run(ShardClient.connect(address, SECRET)),
        )
        return shard

    def request(self, path, body=None, headers=()):
        """Return the status and the text. A body that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, dict(headers))
        try:
            response = urllib.request.urlopen(request, timeout=PATIENCE_S)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def post_without_reading(self, path, body, headers=()):
        """Return the open socket. Closing it is a client that leaves."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
        head += "".join(f"{name}: {text}\r\n" for name, text in dict(headers).items()) + "\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(head.encode() + data)
        return connection

    def metric(self, name, **labels):
        """The sum of the samples with these labels, or None if there are none."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.request("/metrics")[1])
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.openai.close()
        self.channel.close()
        self._http.should_exit = True
        self.run(self.router.close())
        self.run(self._grpc_server.stop(1))
        for server in self.servers.values():
            self.run(server.stop(0))
        self._serving.result(PATIENCE_S)
        self.close()
