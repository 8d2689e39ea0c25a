"""A group lives and dies together."""

import ipaddress
import re
import signal
import time

import psutil
import pytest

from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.lifecycle import (
    ENDLESS,
    SHORT,
    assert_ends_in_an_error,
    assert_nothing_is_left,
    open_request,
    read_chunks,
    wait_for_sequences,
)
from tests.support.ranks import layout_flags
from tests.support.served_models import QUICK_FLAGS
from tests.support.server import serve, wait_until

STEP_TIMEOUT_S = 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_tiny_checkpoint("qwen3_moe", folder, max_position_embeddings=65536)


def second_rank(server):
    """It listens on fewer ports than rank 0, which also holds the store."""

    def listens(rank):
        return sum(each.status == psutil.CONN_LISTEN for each in rank.net_connections())

    return min(server.processes_named("ray::Rank"), key=listens)


def replace_group(server, harm):
    old = server.processes_named("ray::Rank")
    harm(second_rank(server))
    wait_until(lambda: not server.is_healthy())
    wait_until(lambda: not set(old) & set(server.processes()))
    wait_until(server.is_healthy)
    assert len(server.processes_named("ray::Rank")) == len(old) == 2


@pytest.mark.parametrize("layout", ["dp2+ep", pytest.param("tp2", marks=pytest.mark.slow)])
def test_a_rank_that_dies_or_stalls_is_named_and_its_group_replaced(folder, layout):
    flags = (
        *QUICK_FLAGS,
        *layout_flags(layout),
        f"--step-timeout={STEP_TIMEOUT_S}",
        "--max-retries=0",
        "--drain-timeout=300",  # or a slow machine cuts the last stream short
    )
    with serve(folder, *flags) as server:
        expected = server.post("/v1/completions", SHORT)["choices"]
        sockets = [
            each for p in server.processes_named("ray::Rank") for each in p.net_connections()
        ]
        addresses = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
        assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)

        time.sleep(STEP_TIMEOUT_S + 3)  # idling is no stall
        assert server.post("/v1/completions", SHORT)["choices"] == expected
        replace_group(server, psutil.Process.kill)  # while idle, after two requests of four steps

        with open_request(server, ENDLESS, stream=True) as stream:
            wait_for_sequences(server, 1)
            replace_group(server, psutil.Process.suspend)
            assert_ends_in_an_error(stream)

        assert server.post("/v1/completions", SHORT)["choices"] == expected
        died, stalled = re.findall(r"Rank \d.*", server.log)
        assert died == "Rank 1 has failed at step 9: its process died."
        assert re.match(r"Rank 1 has stalled at step \d+: its process has not answered", stalled)

        with open_request(server, 200, stream=True) as stream:  # an idle shard drains first
            wait_until(lambda: server.metric("moesaic_steps_total") > 10)
            server.signal(signal.SIGTERM)
            assert read_chunks(stream)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.wait() == 0
        assert_nothing_is_left(server)


@pytest.mark.slow
def test_one_group_serves_while_another_is_replaced(folder):
    with serve(folder, *QUICK_FLAGS, *layout_flags("tp2+ep"), "--groups=2") as server:

        def shards():
            return {s.labels["group"] for s in server.metrics() if s.name == "moesaic_steps_total"}

        wait_until(lambda: len(shards()) == 2)
        first, expected = shards(), server.post("/v1/completions", SHORT)["choices"]
        second_rank(server).kill()
        wait_until(lambda: len(shards()) == 1)
        survivor = shards()
        assert survivor < first
        assert server.post("/v1/completions", SHORT)["choices"] == expected
        wait_until(lambda: len(shards()) == 2)
        assert survivor < shards()
        assert server.metric("moesaic_group_restarts_total") == 1
        assert len(server.processes_named("ray::Rank")) == 4
