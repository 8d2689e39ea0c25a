"""The example's training loop against a real server, whose group is then killed."""

import json
import os
import re
import signal
import sys
from types import SimpleNamespace

import grpc
import pytest

from moesaic.rpc.v1 import admin_pb2 as pb
from moesaic.rpc.v1.admin_pb2_grpc import AdminServiceStub
from tests.support.admin import ADMIN, KEY, METADATA
from tests.support.checkpoints import tiny_model
from tests.support.clients import grpc_channel
from tests.support.served_models import EAGER_FLAGS, SMOL
from tests.support.server import is_alive, serve, wait_until
from tests.support.tools import ROOT, run
from tests.support.trainer import Trainer, saved

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

STEPS, NO_FIELDS = 3, {}
ENVIRONMENT = os.environ | {"MOESAIC_ADMIN_KEYS": KEY}


@pytest.fixture(scope="module")
def server():
    flags = *EAGER_FLAGS, "--kv-cache-tokens=4096", "--enable-sleep-mode"
    with serve(SMOL, *flags, env=ENVIRONMENT, timeout_s=900) as server:
        yield server


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_trainers_weights_go_with_the_server(tmp_path, number):
    folder, received = saved(model := tiny_model("llama"), tmp_path / "model"), tmp_path / "shm"
    received.mkdir()
    (other := received / "of another program").touch()
    flags = *EAGER_FLAGS, "--load-format=dummy", f"--received-weights-dir={received}"
    with serve(folder, *flags, env=ENVIRONMENT, timeout_s=900) as server:
        server.headers |= ADMIN

        def request(path, body, _=None):
            return server.request("GET" if body is None else "POST", path, body)

        def do(path, body=NO_FIELDS):
            return json.loads(request(path, body)[1])

        Trainer(SimpleNamespace(request=request, do=do)).update(model.state_dict())
        assert list(received.rglob("*.safetensors"))
        assert str(received) not in server.request("GET", "/server_info")[1]
        server.process.send_signal(number)
        wait_until(lambda: list(received.iterdir()) == [other])


def train(server, *flags):
    """The example itself fails unless the server's logprobs equal its own."""
    example = sys.executable, ROOT / "examples/rl_rollouts.py", server.url, f"--steps={STEPS}"
    print(printed := run(*example, *flags, env=ENVIRONMENT))
    versions = re.findall(r"^(\S+): reward", printed, re.MULTILINE)
    assert versions[1:] == [f"step-{n + 1}" for n in range(STEPS)]
    assert min(map(float, re.findall(r"moves them by (\S+)", printed))) > 0.05


def scores(server):
    body = {"prompt": "A cat is a small animal.", "max_tokens": 0, "echo": True, "logprobs": 0}
    reply = server.post("/v1/completions", body)
    return reply["weight_version"], reply["choices"][0]["logprobs"]["token_logprobs"][1:]


def test_both_apis_need_the_key(server):
    assert server.request("POST", "/sleep")[0] == 401
    with grpc_channel(server) as channel:
        admin = AdminServiceStub(channel)
        with pytest.raises(grpc.RpcError) as refusal:
            admin.Sleep(pb.SleepRequest())
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert not admin.IsSleeping(pb.IsSleepingRequest(), metadata=METADATA).is_sleeping


def test_the_example_trains_through_folders(server):
    train(server)


def test_the_example_trains_through_broadcasts_and_a_new_group_has_the_result(server):
    _, untrained = scores(server)
    train(server, "--broadcast")
    version, trained = scores(server)
    assert trained != pytest.approx(untrained, abs=0.01)
    [rank] = server.processes_named("ray::Rank")
    rank.kill()
    wait_until(lambda: not is_alive(rank) and server.answers(), 600, period_s=1)
    assert scores(server) == (version, pytest.approx(trained, abs=1e-4))
