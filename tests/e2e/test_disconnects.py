"""A client that leaves frees its pages, however it was connected."""

import json
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection

import grpc
import pytest

from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.clients import grpc_client
from tests.support.server import wait_until

MAX_TOKENS = 700
LONG = {"max_tokens": MAX_TOKENS, "ignore_eos": True}


def over_http(server, n, *, stream):
    body = {"prompt": "Hi", "n": n, "stream": stream, **LONG}
    return closing(server.send("POST", "/v1/completions", body))


@contextmanager
def over_grpc(server, n, *, stream):
    with grpc_client(server) as stub:
        method = stub.GenerateStream if stream else stub.Generate.future
        call = method(pb.GenerateRequest(text="Hi", n=n, **LONG))
        yield
        call.cancel()


def is_idle(server):
    gauges = ("requests_open", "sequences_running", "sequences_waiting", "cache_pages_used")
    return all(server.metric(f"moesaic_{gauge}") == 0 for gauge in gauges)


@contextmanager
def ending_early(server):
    """What the block starts must be freed long before it could have finished."""
    wait_until(partial(is_idle, server))
    steps = server.metric("moesaic_steps_total")
    yield
    wait_until(partial(is_idle, server))
    assert server.metric("moesaic_steps_total") - steps < MAX_TOKENS / 2


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("connect", [over_http, over_grpc])
def test_leaving_in_mid_decode(smol, connect, stream, n):
    cancelled = smol.metric("moesaic_requests_total", outcome="cancelled")
    with ending_early(smol), connect(smol, n, stream=stream):
        wait_until(lambda: smol.metric("moesaic_sequences_running") == n)
        assert smol.metric("moesaic_cache_pages_used") >= n
    assert smol.metric("moesaic_requests_total", outcome="cancelled") == cancelled + 1


def test_leaving_after_a_body_that_came_later_than_its_headers(smol):
    body = json.dumps({"prompt": "Hi", **LONG}).encode()
    with ending_early(smol), closing(HTTPConnection(smol.host, smol.port)) as connection:
        connection.request("POST", "/v1/completions", headers={"Content-Length": len(body)})
        assert smol.is_healthy()  # by now the proxy has read the headers
        connection.send(body)
        wait_until(lambda: smol.metric("moesaic_sequences_running") == 1)


def test_200_requests_that_leave_at_once(smol):
    with ending_early(smol):
        for i in range(200):
            with (over_http, over_grpc)[i % 2](smol, 1, stream=i % 4 < 2):
                pass
        reply = smol.post("/v1/completions", {"prompt": "Hi", "max_tokens": 1})
    assert reply["usage"]["completion_tokens"] == 1


def test_a_grpc_deadline_ends_the_work(smol, stub):
    with ending_early(smol), pytest.raises(grpc.RpcError) as caught:
        stub.Generate(pb.GenerateRequest(text="Hi", **LONG), timeout=0.5)
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
