"""`moesaic serve` with both roles, under a real Prometheus, while each role fails."""

import json
import random

import pytest

from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.prometheus import assert_comes_to, dashboard_queries, scraping
from tests.support.server import serve, wait_until

pytestmark = pytest.mark.slow

FLAGS = (
    "--device=cpu --enforce-eager --log-format=json --kv-offloading-size=0.1 --prefill-groups=1 "
    '--prefill-config={"tensor-parallel-size":2} --prefill-threshold=64'
)


def complete(server, salt):
    prompt = random.Random(0).choices(range(3, 256), k=200)
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
    reply = server.post("/v1/completions", body | {"ignore_eos": True, "cache_salt": salt})
    return reply["choices"][0]["token_ids"]


def roles(server):
    return sorted(each.labels["role"] for each in server.metrics() if each.name == "moesaic_role")


def kill_a_rank(server, role):
    lines = map(json.loads, server.log.splitlines())
    *_, last = (each for each in lines if each["message"] == f"A {role} group is ready")
    [rank] = [each for each in server.processes() if each.pid == last["rank_pids"][-1]]
    rank.kill()
    wait_until(lambda: role not in roles(server))


def test_each_role_stands_in_for_the_other_until_it_is_replaced(tmp_path):
    model = save_tiny_checkpoint("qwen3_moe", tmp_path / "model")
    with serve(model, *FLAGS.split(), timeout_s=600) as server:
        expected = complete(server, "first")
        assert server.metric("moesaic_transfers_total") == 1
        for role in ("prefill", "decode"):
            kill_a_rank(server, role)
            assert complete(server, f"without {role}") == expected
            wait_until(lambda: roles(server) == ["decode", "prefill"], 600, 0.5)

        with scraping(server, tmp_path) as prometheus:
            assert complete(server, "last") == expected
            assert server.metric("moesaic_transfers_total") == 1  # of the new decode group
            queries = list(dashboard_queries("roles"))
            assert len(queries) > 5
            assert_comes_to(
                lambda: [q for q in queries if not prometheus.values(f"({q}) >= 0")], []
            )
        assert server.metric("moesaic_failed_transfers_total") == 0
    assert server.process.returncode == 0
