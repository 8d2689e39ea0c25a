"""The chart, against Helm and a real API server that holds KubeRay's CRD."""

import json
import os
import re
import shlex
from itertools import product
from pathlib import Path

import pytest
import yaml

from moesaic import __version__
from moesaic.cluster.nodes import ROUTER_RESOURCE
from moesaic.core.settings import Settings
from moesaic.host.memory import LIMIT_VARIABLE
from tests.support.kubernetes import kubernetes
from tests.support.ray_cluster import CLUSTER_FILES, start_commands
from tests.support.server import wait_until
from tests.support.tools import CHART, EXAMPLES, ROOT, render, run, tool

BESIDE_THE_CLONE = ROOT.parent / "shared" / "kuberay" / "ray.io_rayservices.yaml"
KUBERAY = Path(os.environ.get("KUBERAY_CRD", BESIDE_THE_CLONE))
examples = pytest.mark.parametrize("values", EXAMPLES, ids=lambda path: path.stem)


def open_crd(kind):
    """Stands in for one of the Prometheus operator's, and accepts any fields."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    if not KUBERAY.exists():
        pytest.skip(f"{KUBERAY} is absent; KUBERAY_CRD names KubeRay's ray.io_rayservices.yaml")
    with kubernetes(tmp_path_factory.mktemp("kubernetes")) as api:
        api.kubectl("apply", "--server-side", "-f", KUBERAY)
        for kind in ("PodMonitor", "PrometheusRule"):
            api.kubectl("apply", "-f", "-", input=json.dumps(open_crd(kind)))
        wait_until(lambda: api.answers("get", "rayservices,podmonitors,prometheusrules"))
        yield api


def parts(service):
    """Return the settings, the head's pod and the group of workers."""
    cluster = service["spec"]["rayClusterConfig"]
    args = yaml.safe_load(service["spec"]["serveConfigV2"])["applications"][0]["args"]
    return (
        Settings.parse(args),
        cluster["headGroupSpec"]["template"],
        cluster["workerGroupSpecs"][0],
    )


def rendered(*arguments):
    return parts(render(*arguments)["RayService"][0])


@examples
def test_lint(values):
    assert "0 chart(s) failed" in run(tool("helm"), "lint", "--strict", CHART, "-f", values)


@examples
def test_install_and_upgrade(api, values):
    where = f"--namespace={values.stem}"
    release = ("llm", CHART, "-f", values, where)
    api.kubectl("create", "namespace", values.stem)
    notes = api.helm("install", *release)
    assert f"http://llm-moesaic-http.{values.stem}:8000" in notes

    def stored():
        return json.loads(api.kubectl("get", "rayservice", "llm-moesaic", where, "-o=json"))

    before = stored()
    api.helm("upgrade", *release, "--set=settings.max-model-len=1048576,settings.max_groups=9")
    after = stored()
    assert parts(after)[0].max_model_len == 1048576
    # Otherwise KubeRay would replace the whole cluster.
    assert after["spec"]["rayClusterConfig"] == before["spec"]["rayClusterConfig"]

    manifest = api.helm("get", "manifest", "llm", where)
    strictly = ("--dry-run=server", "--validate=strict", where, "-f", "-")
    api.kubectl("apply", *strictly, input=manifest)
    # The CRD checks only a pod's field names. As real pods, they face all the rules.
    _, head, _ = parts(after)
    level = "privileged" if values.stem in ("multi-node", "roles") else "restricted"  # RDMA
    api.kubectl("label", "namespace", values.stem, f"pod-security.kubernetes.io/enforce={level}")
    others = [each["template"] for each in after["spec"]["rayClusterConfig"]["workerGroupSpecs"]]
    for pod in (head, *others, render("-f", values)["Pod"][0]):
        pod["metadata"]["name"] = "pod"
        api.create(pod | {"apiVersion": "v1", "kind": "Pod"}, *strictly[:3])


def test_after_an_upgrade_clients_reach_only_the_new_head(api):
    where = "--namespace=upgraded"
    api.kubectl("create", "namespace", "upgraded")
    objects = render("-f", CHART / "examples/one-gpu.yaml", where, "--set=service.httpPort=80")
    [service] = objects["RayService"]
    _, head, workers = parts(service)
    pods = product(("old", "new"), {"head": head, "worker": workers["template"]}.items())
    for number, (cluster, (kind, pod)) in enumerate(pods, 1):
        labels = {"ray.io/cluster": cluster, "ray.io/node-type": kind, "ray.io/serve": "true"}
        metadata = {"name": f"{cluster}-{kind}", "labels": pod["metadata"]["labels"] | labels}
        spec = pod["spec"] | {"nodeName": "node"}
        api.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, where)
        ready = {"podIP": f"192.0.2.{number}", "conditions": [{"type": "Ready", "status": "True"}]}
        patch = ("--subresource=status", "--type=merge", "-p", json.dumps({"status": ready}))
        api.kubectl("patch", "pod", metadata["name"], *patch, where)
    api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}})
    for each in objects["Service"]:
        api.create(each, where)

    def reached():
        found = json.loads(api.kubectl("get", "endpointslices", "-o=json", where))["items"]
        return {
            (each["metadata"]["ownerReferences"][0]["name"], port["port"], end["targetRef"]["name"])
            for each in found
            for port in each["ports"] or ()
            for end in each["endpoints"] or ()
            if end["conditions"]["ready"]
        }

    services = ("llm-moesaic-http", 8000), ("llm-moesaic-grpc", 9000)
    old, new = ({(*each, head) for each in services} for head in ("old-head", "new-head"))
    with api.finding_endpoints():
        wait_until(lambda: reached() == old | new)
        # KubeRay waits this long, and then deletes the old pods. They stay for their grace period.
        assert service["spec"]["rayClusterDeletionDelaySeconds"] == 0
        api.kubectl("delete", "pods", "-l=ray.io/cluster=old", "--wait=false", where)
        wait_until(lambda: reached() == new)
    draining = json.loads(api.kubectl("get", "pod", "old-head", "-o=json", where))["metadata"]
    assert draining["deletionGracePeriodSeconds"] > parts(service)[0].drain_timeout


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"])
def test_kernels_are_built_on_the_pods_own_disk(variable):
    pod = rendered("--set=storage.create=true")[2]["template"]["spec"]
    [container] = pod["containers"]
    [folder] = [Path(each["value"]) for each in container["env"] if each["name"] == variable]
    [mount] = [m for m in container["volumeMounts"] if folder.is_relative_to(m["mountPath"])]
    assert {"name": mount["name"], "emptyDir": {}} in pod["volumes"]


def test_a_workers_host_tier_follows_its_memory_request():
    [container] = rendered()[2]["template"]["spec"]["containers"]
    [stated] = [each for each in container["env"] if each["name"] == LIMIT_VARIABLE]
    assert stated["valueFrom"]["resourceFieldRef"]["resource"] == "requests.memory"


def test_the_api_server_is_strict(api):
    error = api.helm("install", "bad", CHART, "--set=workers.affinity.nodAffinity.a=1", fails=True)
    assert "nodAffinity" in error


def test_the_rarer_options_install_too(api):
    options = (
        "flashinfer.imexClaimTemplate=rack,workers.runtimeClassName=nvidia,image.pullSecrets={pull},"
        "storage.existingClaim=models,service.type=NodePort,env.LARGE=2000000000,env.ON=true"
    )
    name = "7b.release-whose-name-is-as-long-as-helm-will-allow"
    api.helm("install", name, CHART, "--set", options)
    [service] = json.loads(api.kubectl("get", "rayservices", "-o=json"))["items"]
    assert len(service["metadata"]["name"]) <= 47
    pod = parts(service)[2]["template"]
    assert pod["spec"]["resourceClaims"] == [{"name": "imex", "resourceClaimTemplateName": "rack"}]
    assert {"name": "LARGE", "value": "2000000000"} in pod["spec"]["containers"][0]["env"]
    pod["metadata"]["name"] = "pod"
    pod |= {"apiVersion": "v1", "kind": "Pod"}
    del pod["spec"]["runtimeClassName"]  # admission would look it up
    api.create(pod, "--dry-run=server")


@pytest.mark.parametrize(
    ("values", "least"),
    [
        ("", 1),
        ("settings.groups=2,settings.max-groups=8", 2),
        ("settings.tensor_parallel_size=2,settings.groups=3,workers.ranksPerPod=4", 2),
        (
            "settings.tensor-parallel-size=2,settings.data_parallel_size=16,workers.ranksPerPod=8",
            4,
        ),
        ("settings.tensor_parallel_size=2,settings.prefill_groups=2", 6),
        ("settings.prefill-groups=2,settings.prefill_config.data-parallel-size=4", 9),
    ],
)
def test_the_pods_follow_from_the_layout(values, least):
    settings, head, workers = rendered(f"--set={values}")
    assert workers["replicas"] == least
    pod = workers["template"]["spec"]
    gpus = pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert gpus * least >= sum(own.groups * own.layout.size for own in settings.roles)
    assert "nvidia.com/gpu" not in json.dumps(head)
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}} in pod["volumes"]
    assert pod["terminationGracePeriodSeconds"] > settings.drain_timeout


def test_values_as_people_type_them_render_alike(tmp_path):
    clean = CHART / "examples" / "multi-node.yaml"
    text = re.sub(r"(_size|_percent|routers|PerPod): (\d+)", r'\1: "\2"', clean.read_text())
    text = re.sub(r"(?m)^  [a-z_]+:", lambda key: key[0].replace("_", "-"), text)
    (typed := tmp_path / "typed.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    assert 'tensor-parallel-size: "2"' in text
    assert rendered("-f", typed) == rendered("-f", clean)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("settings.max_num_seq=8", "max_num_seq"),
        ("settings.port=8001", "port"),
        ("settings.groups=0", "groups"),
        ("settings.device=auto", "device"),
        ("settings.groups=2,settings.max_groups=1", "max_groups is 1"),
        (
            "settings.prefill_groups=2,settings.prefill_config.max_groups=1",
            "config.max_groups is 1",
        ),
        ("settings.max_groups=2,settings.max-groups=3", "given twice"),
        ("settings.data_parallel_size=12,workers.ranksPerPod=8", "ranksPerPod is 8"),
        ("settings.router_nodes=2,settings.routers=2", "redis.address"),
        ("settings.router_nodes=2,redis.address=redis:6379", "settings.routers is below"),
        ("rdma.enabled=true", "rdma.resources"),
        ("secrets.tls=certificate", "ingress.http.host"),
        ("storage.accessMode=ReadOnlyMany", "accessMode"),
        ("worker.ranksPerPod=8", "worker"),
    ],
)
def test_wrong_values_are_refused(values, named):
    assert named in run(tool("helm"), "template", CHART, "--set", values, fails=True)


def test_an_override_is_taken_as_it_is(tmp_path):
    operator = {"podSelector": {"matchLabels": {"app": "mine"}}}
    head = {"resources": {"requests": {"memory": "64Gi"}}}
    values = {"image": {"tag": 20261225}, "head": head, "networkPolicy": {"operator": operator}}
    (path := tmp_path / "values.yaml").write_text(yaml.dump(values))
    [container] = rendered("-f", path)[1]["spec"]["containers"]
    assert (container["image"], container["resources"]["limits"]) == ("moesaic:20261225", {})
    assert render("-f", path)["NetworkPolicy"][0]["spec"]["ingress"][1]["from"] == [operator]


def test_the_head_starts_as_in_the_cluster_files():
    env = {
        each["name"]: each.get("value") for each in rendered()[1]["spec"]["containers"][0]["env"]
    }
    wanted = dict(
        re.findall(r"(RAY_(?:SERVE|preload)\w+)=(\S+)", start_commands(CLUSTER_FILES[0])[0])
    )
    assert len(wanted) == 3
    assert wanted.items() <= env.items()


def test_router_pods_are_guarded_as_the_head_is_and_alone_take_clients():
    objects = render("-f", CHART / "examples" / "router-pods.yaml")
    [service] = objects["RayService"]
    cluster = service["spec"]["rayClusterConfig"]
    ranks, routers = cluster["workerGroupSpecs"]
    head_env, ranks_env, routers_env = (
        {each["name"]: each for each in group["template"]["spec"]["containers"][0]["env"]}
        for group in (cluster["headGroupSpec"], ranks, routers)
    )
    assert "MOESAIC_API_KEYS" in head_env.keys() - ranks_env.keys()
    assert {name: routers_env[name] for name in head_env} == head_env
    assert "RAY_gcs_rpc_server_reconnect_timeout_s" in ranks_env.keys() & routers_env.keys()
    [flag] = shlex.split(routers["rayStartParams"]["resources"])  # KubeRay hands it to a shell
    assert list(json.loads(flag)) == [ROUTER_RESOURCE]
    assert yaml.safe_load(service["spec"]["serveConfigV2"])["proxy_location"] == "EveryNode"
    assert {each["spec"]["selector"]["ray.io/group"] for each in objects["Service"]} == {"routers"}
    budgets = [each["spec"]["selector"]["matchLabels"] for each in objects["PodDisruptionBudget"]]
    assert sorted(each["ray.io/group"] for each in budgets) == ["ranks", "routers"]


def test_only_the_apis_are_open_to_others():
    [policy] = render()["NetworkPolicy"]
    [rule] = [rule for rule in policy["spec"]["ingress"] if "from" not in rule]
    ports = {each["name"]: each for each in rendered()[1]["spec"]["containers"][0]["ports"]}
    assert {ports[each["port"]]["containerPort"] for each in rule["ports"]} == {8000, 9000}


def test_the_rules_select_their_own_release(tmp_path):
    objects = render("-f", CHART / "examples" / "one-node.yaml", "--namespace=team")
    (rules := tmp_path / "rules.yaml").write_text(yaml.dump(objects["PrometheusRule"][0]["spec"]))
    run(tool("promtool"), "check", "rules", rules)
    assert set(re.findall(r'job=~?"[^"]*"', rules.read_text())) == {'job="team/llm-moesaic"'}
    boards = {path.name: path.read_text() for path in CHART.glob("monitoring/dashboards/*")}
    assert objects["ConfigMap"][0]["data"] == boards


def test_the_versions_agree():
    import ray

    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__
    version = render()["RayService"][0]["spec"]["rayClusterConfig"]["rayVersion"]
    assert version.split(".")[:2] == ray.__version__.split(".")[:2]
