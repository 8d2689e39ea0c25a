"""Requests that stay open while a server stops or fails, and what must hold afterwards."""

import json
from contextlib import closing

from moesaic.cluster.local.ports import is_free
from tests.support.server import wait_until

ENDLESS = 60000
SHORT = {"prompt": [1, 2, 3], "max_tokens": 4, "temperature": 0, "return_token_ids": True}


def open_request(server, max_tokens, *, stream):
    body = {"prompt": [1], "max_tokens": max_tokens, "stream": stream, "return_token_ids": True}
    return closing(server.send("POST", "/v1/completions", body))


def wait_for_sequences(server, count):
    wait_until(lambda: server.metric("moesaic_sequences_running") == count)


def read_chunks(connection):
    lines = connection.getresponse().read().decode().splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def assert_ends_in_an_error(connection):
    *chunks, last = read_chunks(connection)
    assert last["error"]["code"] == "unavailable"
    assert all(chunk["choices"][0]["finish_reason"] is None for chunk in chunks)


def assert_nothing_is_left(server):
    assert server.processes() == []
    assert not server.folder.exists()
    assert is_free(server.port)
    assert is_free(server.grpc_port)
    assert "Traceback" not in server.log
