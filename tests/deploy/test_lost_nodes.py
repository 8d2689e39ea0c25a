"""A service outlives its head, a router node and a failed update, on real Ray and Redis."""

import shutil
import signal
import time
from contextlib import ExitStack, closing

import pytest

from tests.support.faults import ROUTER
from tests.support.ray_cluster import (
    KEY,
    ROOT,
    ROUTER_HOSTS,
    kill,
    ray_cluster,
    ray_cluster_with_redis,
)
from tests.support.served_models import SMOL
from tests.support.traffic import LongStream, traffic

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

CPU_CONFIG = (ROOT / "deploy" / "serve" / "cpu.yaml").read_text()
SPREAD_CONFIG = (ROOT / "deploy" / "serve" / "router-nodes.yaml").read_text()
RANK = "ray::Rank"


def test_serving_goes_on_while_the_head_is_down_and_after_it_returns(tiny, tmp_path):
    tiny = tiny | {"device": "cpu", "max_num_seqs": 16, "step_timeout": 20}
    with ray_cluster_with_redis(tmp_path) as cluster, ExitStack() as stack:
        workers = [cluster.add_worker(cpus=1) for _ in range(2)]
        first, second = nodes = [cluster.add_router_node(host) for host in ROUTER_HOSTS]
        cluster.deploy(SPREAD_CONFIG, **tiny)
        cluster.wait_until_quiet()
        for node in nodes:
            assert len(node.processes_named(ROUTER)) == 1
            cluster.wait_for(node.api.answers)
        groups, routers = cluster.replicas("Group"), cluster.replicas("Router")
        with traffic(first.api, SMOL, KEY) as load, traffic(second.api, SMOL, KEY) as other:
            streams = [stack.enter_context(closing(LongStream(n.api, 65000))) for n in nodes]
            counted = first.api.metric("moesaic_prompt_tokens_total")

            kill(cluster.head)
            # Ray's workers exit after 60 s without their head, unless they are told to wait.
            back_at = time.monotonic() + 75
            while time.monotonic() < back_at:
                load.wait_for_more(), other.wait_for_more()
            assert second.api.metric("moesaic_prompt_tokens_total") > counted
            assert first.agent.request("GET", "/api/healthz")[0] == 200  # the chart's probes

            workers[0].processes_named(RANK)[0].kill()  # with nobody to replace it
            for stream in streams:
                stream.goes_on(50)

            cluster.restart_head()
            cluster.wait_for(lambda: len(cluster.replicas("Group", "RUNNING") - groups) == 1)
            cluster.wait_until_quiet()
            assert len(cluster.replicas("Group") & groups) == 1
            assert cluster.replicas("Router") == routers
            cluster.wait_for(lambda: len(shards(second.api)) == 2)  # routers follow the new head
            for stream in streams:
                stream.goes_on(50)
        assert len(set(load.answers + other.answers)) == 1
        stack.close()

        [frozen] = second.processes_named(ROUTER)
        frozen.send_signal(signal.SIGSTOP)
        cluster.wait_for(lambda: "A router has been frozen" in cluster.log_file.read_text())
        cluster.wait_for(lambda: len(cluster.replicas("Router", "RUNNING") - routers) == 1)

        kill(second)
        cluster.wait_for(lambda: len(cluster.replicas("Router", "RUNNING")) == 1)
        cluster.wait_for(first.api.answers)
        third = cluster.add_router_node(ROUTER_HOSTS[1])
        cluster.wait_until_quiet()
        assert [len(node.processes_named(ROUTER)) for node in (first, third)] == [1, 1]
        cluster.wait_for(third.api.answers)


def shards(api):
    return [each for each in api.metrics() if each.name == "moesaic_sequences_running"]


def test_router_nodes_are_refused_without_their_proxies(tiny):
    with ray_cluster() as cluster:
        cluster.deploy(CPU_CONFIG, **tiny, router_nodes=2)
        cluster.wait_for_outcome("DEPLOY_FAILED")
        assert "needs proxy_location: EveryNode" in cluster.application()["message"]


def test_a_router_node_without_the_heads_keys_serves_nobody(tiny, tmp_path):
    with ray_cluster() as cluster:
        cluster.add_worker(cpus=1)
        shutil.copytree(ROOT / "deploy", tmp_path / "moesaic" / "deploy")  # with no .env
        node = cluster.add_router_node(ROUTER_HOSTS[0], HOME=str(tmp_path))
        cluster.deploy(SPREAD_CONFIG, **tiny, device="cpu", groups=1, routers=1, router_nodes=1)
        cluster.wait_for_outcome("DEPLOY_FAILED")
        said = "differs from the head in MOESAIC_API_KEYS and VLLM_API_KEY"
        assert said in str(cluster.application())
        assert not node.api.answers()


def test_what_dies_after_three_failed_starts_is_replaced(tiny):
    tiny = tiny | {"routers": 1, "max_groups": 1, "placement_timeout": 1}
    with ray_cluster() as cluster:
        cluster.deploy(CPU_CONFIG, **tiny)
        cluster.wait_for_outcome("DEPLOY_FAILED")  # for want of a worker
        worker = cluster.add_worker(cpus=1)
        cluster.wait_for(lambda: cluster.application()["status"] == "RUNNING")
        cluster.wait_for(cluster.answers)

        cluster.deploy(CPU_CONFIG, **tiny, tensor_parallel_size=2)  # which never has room
        cluster.wait_for_outcome("DEPLOY_FAILED")
        for kind, victims in (
            ("Group", lambda: worker.processes_named(RANK)),
            ("Router", lambda: cluster.head.processes_named(ROUTER)),
        ):
            old = cluster.replicas(kind, "RUNNING")
            for each in victims():
                each.kill()
            cluster.wait_for(lambda kind=kind, old=old: cluster.replicas(kind, "RUNNING") - old)
            cluster.wait_for(cluster.answers)
        assert cluster.application()["status"] == "DEPLOY_FAILED"

        cluster.deploy(CPU_CONFIG, **tiny, max_model_len=999, max_surge_percent=0)
        cluster.wait_until_quiet()
        assert '"max_model_len":999' in cluster.request("GET", "/v1/models")[1]
