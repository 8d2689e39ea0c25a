"""A local server keeps to itself."""

import ipaddress
import os
import re
import select
import socket
from contextlib import suppress

import psutil

from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.clients import grpc_client
from tests.support.served_models import QUICK_FLAGS
from tests.support.server import free_port, launch, wait_until


def ip(address):
    return address.ip.removeprefix("::ffff:")


def sockets(server):
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            yield from process.net_connections("inet")


def listening(server):
    return {each.laddr for each in sockets(server) if each.status == psutil.CONN_LISTEN}


def test_a_second_server_is_private(smol, tiny_checkpoint, tmp_path):
    """It shares nothing with the first server, another Ray, the user's home or the network."""
    peers = set()

    def note_peers_until_ready():
        peers.update(ip(each.raddr) for each in sockets(server) if each.raddr)
        return "ready in" in server.log or server.process.poll() is not None

    with socket.create_server(("127.0.0.1", free_port())) as other_ray:
        address = "{}:{}".format(*other_ray.getsockname())
        env = os.environ | {"RAY_ADDRESS": address, "HOME": str(tmp_path)}
        # Another loopback address, as a stand-in for one of a machine's network interfaces.
        with launch(tiny_checkpoint, *QUICK_FLAGS, env=env, host="127.0.0.2") as server:
            wait_until(note_peers_until_ready, timeout_s=300)
            for each, name in ((server, str(tiny_checkpoint)), (smol, "test")):
                request = {"prompt": [1], "max_tokens": 1}
                assert each.post("/v1/completions", request)["model"] == name
                with grpc_client(each) as stub:
                    assert stub.GetModelInfo(pb.GetModelInfoRequest()).model == name
            public = {address for address in listening(server) if ip(address) != "127.0.0.1"}
            assert public == {(server.host, server.port), (server.host, server.grpc_port)}
            # The part of Ray that asks cloud metadata services, too briefly to be sampled.
            assert not any("dashboard.py" in " ".join(p.cmdline()) for p in server.processes())
        assert select.select([other_ray], [], [], 0)[0] == [], "it tried to join RAY_ADDRESS"
    assert peers
    assert [peer for peer in peers if not ipaddress.ip_address(peer).is_loopback] == []
    assert list(tmp_path.iterdir()) == []
    assert smol.is_healthy()


def test_everything_listens_on_loopback(smol):
    addresses = listening(smol)
    assert {smol.port, smol.grpc_port} < {address.port for address in addresses}
    assert {ip(address) for address in addresses} == {"127.0.0.1"}


def test_ray_listens_on_the_ports_that_it_is_given(smol):
    [raylet] = [each for each in smol.processes() if each.name() == "raylet"]
    assert "--listen-port=0 " in " ".join(raylet.cmdline())  # the agent's, fixed by default
    held = {
        int(port)
        for name, port in raylet.environ().items()
        if re.fullmatch("RAY_SERVE_(FALLBACK|HAPROXY)_.*_PORT", name)
    }
    assert len(held) == 3
    assert held < {address.port for address in listening(smol)}


def test_only_the_rank_loads_torch(smol):
    with_torch = [
        process
        for process in smol.processes()
        if any("libtorch" in region.path for region in process.memory_maps())
    ]
    assert with_torch == smol.processes_named("ray::Rank")
    assert len(with_torch) == 1


def test_its_processes_keep_the_priority_that_it_was_started_with(smol):
    assert {each.nice() for each in smol.processes()} == {psutil.Process().nice()}
