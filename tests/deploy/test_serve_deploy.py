"""The real `serve deploy`, on a head and a worker that the cluster files' commands start."""

import json
import signal
import sys
from contextlib import ExitStack, closing
from functools import partial
from itertools import product

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.clients import grpc_client
from tests.support.ray_cluster import KEY, ROOT, ray_cluster
from tests.support.served_models import SMOL
from tests.support.server import Api
from tests.support.tools import CHART, render, run
from tests.support.traffic import PROMPT, TOKENS, LongStream, traffic

CPU_CONFIG = (ROOT / "deploy" / "serve" / "cpu.yaml").read_text()
QUICK_SCALING = {"upscale_delay": 1, "downscale_delay": 5, "log_format": "json"}


def greedy(model):
    ids = torch.tensor([PROMPT])
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for _ in range(TOKENS):
        ids = torch.cat([ids, reference(ids).logits[:, -1:].argmax(-1)], 1)
    return tuple(ids[0, len(PROMPT) :].tolist())


def status(cluster):
    return yaml.safe_load(cluster.cli("status"))["applications"]["moesaic"]


def running(cluster):
    return sorted(s.value for s in cluster.metrics() if s.name == "moesaic_sequences_running")


def open_stream(cluster, stack):
    return stack.enter_context(closing(LongStream(cluster, 65000)))


def fill_every_group(cluster, stack):
    """A router sends a stream to its least busy group, and passing traffic only delays that."""
    streams = [open_stream(cluster, stack) for _ in range(4)]
    while min(running(cluster)[0] for _ in range(30)) == 0:
        streams.pop(0).close()
        streams.append(open_stream(cluster, stack))
    return streams


@pytest.mark.slow
def test_updates_under_load_fail_no_request(cluster, tiny):
    first_answer, second_answer = greedy(SMOL), greedy(tiny["model"])
    cluster.deploy(CPU_CONFIG)
    cluster.wait_for(lambda: cluster.replicas("Group", "STARTING"))
    health, seen = cluster.request("GET", "/-/healthz")[0], cluster.application()
    assert (health, seen["status"]) == (503, "DEPLOYING") or cluster.replicas("Group", "RUNNING")
    cluster.wait_until_quiet()
    assert status(cluster)["status"] == "RUNNING"
    cluster.wait_for(lambda: cluster.request("GET", "/-/healthz")[0] == 200)
    assert Api(ports=(cluster.port, cluster.grpc_port)).request("GET", "/v1/models")[0] == 401
    [proxy_config] = cluster.folder.glob("**/haproxy*.cfg")
    assert "hard-stop-after 3600s" in proxy_config.read_text()
    [old_group], old_routers = cluster.replicas("Group"), cluster.replicas("Router")
    prompt_tokens = cluster.metric("moesaic_prompt_tokens_total")

    with traffic(cluster, SMOL, KEY) as load:
        load.wait_for_more()
        cluster.deploy(CPU_CONFIG, **{"max-num-seq": 4})
        cluster.wait_for_outcome("DEPLOY_FAILED")
        assert "no such setting; the nearest is max_num_seqs" in status(cluster)["message"]
        load.wait_for_more()

        with closing(LongStream(cluster, 8000)) as stream:
            cluster.deploy(CPU_CONFIG, max_model_len=4096, enforce_eager=True)
            cluster.wait_for(lambda: cluster.replicas("Router", "RUNNING") - old_routers)
            assert cluster.replicas("Group", "RUNNING") - {old_group}, "routers changed first"
            cluster.wait_for(lambda: old_group in cluster.replicas("Group", "STOPPING"))
            assert len(cluster.replicas("Group", "RUNNING")) == 1
            cluster.wait_for(lambda: not old_routers & cluster.replicas("Router", "RUNNING"))
            cluster.wait_for(lambda: len(old_routers & cluster.replicas("Router")) == 1)
            stream.goes_on(10)
        cluster.wait_until_quiet()
        assert (
            json.loads(cluster.request("GET", "/v1/models")[1])["data"][0]["max_model_len"] == 4096
        )
        assert set(load.answers) == {first_answer}

        # Another model has another tokenizer, so no old router may meet a new group.
        cluster.deploy(CPU_CONFIG, **tiny, **QUICK_SCALING)
        cluster.wait_until_quiet()
        load.wait_for_more()
    assert set(load.answers) == {first_answer, second_answer}
    assert load.answers[-1] == second_answer

    # Six routers and three groups have served, and each token counts once.
    prompt_tokens += len(load.answers) * len(PROMPT) + 1
    cluster.wait_for(lambda: cluster.metric("moesaic_requests_open") == 0)
    cluster.wait_for(lambda: cluster.metric("moesaic_prompt_tokens_total") >= prompt_tokens)
    assert {cluster.metric("moesaic_prompt_tokens_total") for _ in range(6)} == {prompt_tokens}
    assert cluster.metric("moesaic_group_restarts_total") == 0


@pytest.mark.slow
def test_load_alone_scales_up_and_down_and_long_streams_survive(cluster, tiny):
    cluster.deploy(CPU_CONFIG, **tiny, **QUICK_SCALING)
    cluster.wait_until_quiet()
    assert running(cluster) == [0]
    with ExitStack() as stack:
        first, *others = [open_stream(cluster, stack) for _ in range(4)]
        cluster.wait_for(lambda: running(cluster) == [0, 4])
        cluster.wait_for(
            lambda: all(running(cluster) == [0, 4] for _ in range(4))
        )  # on either router
        others.pop().close()  # so that the next stream starts at once, wherever it lands
        second = open_stream(cluster, stack)
        while running(cluster)[0] == 0:
            second.close()
            second = open_stream(cluster, stack)
        for stream in others:
            stream.close()

        cluster.wait_for(lambda: cluster.replicas("Group", "STOPPING"))
        cluster.wait_for(lambda: running(cluster) == [1])
        first.goes_on(500)
        second.goes_on(500)
        assert len(cluster.replicas("Group", "STOPPING")) == 1
    cluster.wait_for(lambda: len(cluster.replicas("Group")) == 1)
    assert cluster.metric("moesaic_group_restarts_total") == 0


def test_logs_are_json_with_the_request_id_and_no_prompt(cluster, tiny):
    cluster.deploy(CPU_CONFIG, **tiny, **QUICK_SCALING)
    cluster.wait_until_quiet()
    client = Api(ports=(cluster.port, cluster.grpc_port))
    client.headers = cluster.headers | {"X-Request-Id": 'my "id"'}
    reply = client.post("/v1/completions", {"prompt": [1, 2], "max_tokens": 1, "user": "a secret"})
    assert client.request("POST", "/v1/completions", {"prompt": "a secret"})[0] == 400
    for address, key in product((cluster, cluster.fallback), (KEY, "a secret")):
        with grpc_client(address) as stub:
            call = stub.Generate.future(
                pb.GenerateRequest(model="a secret", text="a secret"),
                metadata=[("authorization", f"Bearer {key}")],
                wait_for_ready=True,  # the fallback proxy may start after the application
                timeout=120,
            )
            assert call.code().name == ("NOT_FOUND" if key == KEY else "UNAUTHENTICATED")

    def own_lines():
        lines = [line for line in cluster.log_file.read_text().splitlines() if "my " in line]
        return len(lines) == 2 and list(map(json.loads, lines))

    lines = {line["outcome"]: line for line in cluster.wait_for(own_lines)}
    assert {line["request_id"] for line in lines.values()} == {'my "id"'}
    assert (f"cmpl-{lines['ok']['reply_id']}", lines["ok"]["prompt_tokens"]) == (reply["id"], 2)
    assert "invalid" in lines
    logs = cluster.all_logs()
    assert "a secret" not in logs
    assert KEY not in logs
    assert "UnauthenticatedError" not in logs


@pytest.mark.slow
def test_a_full_cluster_and_a_node_that_shuts_down(tiny):
    tiny = tiny | {"groups": 2, "max_num_seqs": 16, "placement_timeout": 2, "drain_timeout": 25}
    with ray_cluster() as cluster:
        worker = cluster.add_worker(cpus=1)
        cluster.add_worker(cpus=1)
        cluster.deploy(CPU_CONFIG, **tiny)
        cluster.wait_until_quiet()
        old = cluster.replicas("Group")
        with traffic(cluster, SMOL, KEY) as load:
            # With another name, a router that came too early would refuse the traffic.
            cluster.deploy(CPU_CONFIG, **tiny | {"served_model_name": "other"})
            cluster.wait_for_outcome("DEPLOY_FAILED")
            assert "set max_surge_percent to 0" in json.dumps(status(cluster))
            assert cluster.replicas("Group", "RUNNING") == old

            # Each old group drains for far longer than three placement timeouts.
            with ExitStack() as stack:
                streams = fill_every_group(cluster, stack)
                cluster.deploy(CPU_CONFIG, **tiny | {"max_surge_percent": 0, "drain_timeout": 300})
                cluster.wait_until_quiet()
                assert all(b'"code":"unavailable"' in stream.end for stream in streams)
            assert not cluster.replicas("Group") & old

            cluster.add_worker(cpus=1)
            old = cluster.replicas("Group")
            with ExitStack() as stack:
                streams = fill_every_group(cluster, stack)
                worker.process.send_signal(signal.SIGTERM)  # as Kubernetes ends a pod
                cluster.wait_for(lambda: cluster.replicas("Group", "STOPPING"))
                for stream in streams:
                    stream.goes_on(200)
            worker.wait()
            cluster.wait_for(lambda: cluster.replicas("Group", "RUNNING") - old)
            load.wait_for_more()
        assert cluster.metric("moesaic_group_restarts_total") == 0


@pytest.mark.slow
def test_open_requests_go_on_while_a_whole_cluster_shuts_down(tiny):
    """As KubeRay ends the old cluster of an upgrade. The chart gives Ray 15 s beyond the drain."""
    with ray_cluster(RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S="315") as cluster, ExitStack() as stack:
        worker = cluster.add_worker(cpus=1)
        cluster.deploy(CPU_CONFIG, **tiny | {"routers": 1, "max_groups": 1, "drain_timeout": 300})
        cluster.wait_until_quiet()
        stream = open_stream(cluster, stack)
        for node in (cluster.head, worker):
            node.process.send_signal(signal.SIGTERM)
        for deployment in ("Group", "Router"):
            cluster.wait_for(partial(cluster.replicas, deployment, "STOPPING"))
        stream.goes_on(2000)


@pytest.mark.slow
def test_the_charts_config_answers_its_own_helm_test(cluster):
    """The API server takes any Serve config, so only Ray can judge the chart's."""
    documents = render("-f", CHART / "examples" / "cpu.yaml", "--set=secrets.apiKeys=keys")
    [service] = documents["RayService"]
    cluster.deploy(service["spec"]["serveConfigV2"])
    cluster.wait_until_quiet()
    [test] = documents["Pod"][0]["spec"]["containers"]
    assert {each["name"] for each in test["env"]} == {"HTTP", "GRPC", "KEY"}
    env = {"HTTP": cluster.url, "GRPC": cluster.grpc_address, "KEY": KEY}
    assert "both answered" in run(sys.executable, *test["command"][1:], env=env)

    [head] = service["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"]
    agent = Api(ports=(cluster.agent_port, 0))
    assert agent.request("GET", head["livenessProbe"]["httpGet"]["path"])[0] == 200
