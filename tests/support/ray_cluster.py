"""A Ray cluster on loopback, started by the commands of a shipped cluster file."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.request import Request, urlopen

import psutil
import yaml
from huggingface_hub.constants import HF_HOME

from moesaic.cluster.haproxy_config import PUBLIC_HOST_VARIABLE
from moesaic.cluster.local.environment import (
    _ON_A_BUSY_MACHINE,
    _isolation,
    _own_paths,
    _own_ports,
)
from moesaic.core.settings import Settings
from tests.support.server import Api, free_port, running, wait_until
from tests.support.tools import ROOT, tool

CLUSTER_FILES = sorted((ROOT / "deploy" / "cluster").iterdir())
SERVE_FILES = sorted((ROOT / "deploy" / "serve").iterdir())
KEY = "sk-test-key"
ROUTER_HOSTS = "127.0.0.2", "127.0.0.3"
ROUTER_NODE_VARIABLES = (
    "RAY_SERVE_ENABLE_HA_PROXY=1 RAY_SERVE_THROUGHPUT_OPTIMIZED=1 "
    "RAY_preload_python_modules=moesaic.cluster.proxy"
)
_PATCHES = "moesaic.cluster.local.serve_patches"
# What `ray up` would leave on the head. With it Ray asks no cloud, and has no worker to manage.
_BOOTSTRAP = {
    "cluster_name": "test",
    "provider": {"type": "local", "head_ip": "127.0.0.1", "worker_ips": []},
}
# The variable that keeps Ray on loopback also makes `ray start` refuse a worker. This is `ray` with
# that one refusal lifted: the code that finds a node's address still sees the variable.
_RAY_FOR_WORKERS = """
from types import SimpleNamespace
from ray.scripts import scripts
constants = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
scripts.ray_constants = SimpleNamespace(**constants)
scripts.main()
"""


def start_commands(cluster_file):
    """Return the head's and a worker's, without the `ray stop`, which kills processes by name."""
    config = yaml.safe_load(cluster_file.read_text())
    (stop, head), (also_stop, worker) = (
        config[f"{role}_start_ray_commands"] for role in ("head", "worker")
    )
    assert stop == also_stop == "ray stop"
    assert "ray stop" not in head + worker
    return head, worker


def kill(node):
    """As when its machine fails: with no drain."""
    for each in node.processes():
        with suppress(psutil.NoSuchProcess):
            each.kill()


class RayCluster(Api):
    def __init__(self, folder, stack):
        from ray.autoscaler._private.util import prepare_config

        super().__init__()
        self.folder, self._stack = folder, stack
        self.headers["Authorization"] = f"Bearer {KEY}"
        self._gcs_port, self._dashboard_port, self.agent_port = (free_port() for _ in range(3))
        self.dashboard = f"http://127.0.0.1:{self._dashboard_port}"
        self.log_file = folder / "moesaic.log"
        (folder / "ray_bootstrap_config.yaml").write_text(yaml.dump(prepare_config(_BOOTSTRAP)))
        deploy = shutil.copytree(ROOT / "deploy", folder / "moesaic" / "deploy")
        (deploy / ".env").write_text(f"MOESAIC_API_KEYS=one, another\nVLLM_API_KEY={KEY}\n")
        ports = Settings(model="m", port=self.port, grpc_port=self.grpc_port)
        self._env = {
            **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
            **_isolation(),
            **_ON_A_BUSY_MACHINE,
            **_own_paths(folder),
            **stack.enter_context(_own_ports(ports)),
            PUBLIC_HOST_VARIABLE: self.host,
            "HOME": str(folder),
            "HF_HOME": HF_HOME,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "MOESAIC_LOG_FILE": str(self.log_file),
            "RAY_HEAD_IP": "127.0.0.1",
            "RAY_TMPDIR": str(folder),
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "300",
        }
        # The proxy of Serve's own that HAProxy falls back on.
        self.fallback = Api(ports=(0, int(self._env["RAY_SERVE_FALLBACK_PROXY_GRPC_PORT"])))
        self._commands = start_commands(CLUSTER_FILES[0])

    def start_head(self, *, preload=True, **variables):
        """It has no CPUs to give, so every rank is on a worker."""
        self._env |= variables
        patched = "moesaic.cluster.proxy," * preload + _PATCHES
        self.head = self._start(
            self._commands[0].replace("moesaic.cluster.proxy", patched),
            f"--port={self._gcs_port} --dashboard-port={self._dashboard_port} --num-cpus=0",
            f"--ray-client-server-port={free_port()}",
            f"--dashboard-agent-listen-port={self.agent_port}",
        )

    def restart_head(self):
        (self.folder / "ray" / "ray_current_cluster").unlink()  # as on a new machine
        self.start_head()
        # `ray start` finds the old dashboard's address in Redis, so it does not wait for the new.
        self.wait_for(self._reports)

    def _reports(self):
        with suppress(OSError):
            return self.application()

    def add_worker(self, cpus):
        address = f"--address=127.0.0.1:{self._gcs_port}"
        ray = shlex.join(["python", "-c", _RAY_FOR_WORKERS])
        return self._start(
            self._commands[1],
            f"{address} --num-cpus={cpus} --dashboard-agent-listen-port=0",
            ray=ray,
        )

    def add_router_node(self, host, *preloaded, **variables):
        """Return the node and its two ports, at another loopback address."""
        (folder := Path(tempfile.mkdtemp(dir=self.folder, prefix=""))).chmod(0o700)
        ports = Settings(model="m", port=self.port, grpc_port=self.grpc_port)
        own = _own_paths(folder) | self._stack.enter_context(_own_ports(ports))
        own = {name: value for name, value in own.items() if "DIRECT_INGRESS" not in name}
        command = self._commands[1].replace("ray start", f"{ROUTER_NODE_VARIABLES} ray start")
        agent_port = free_port()
        modules = ",".join(["moesaic.cluster.proxy", _PATCHES, *preloaded])
        node = self._start(
            command.replace("moesaic.cluster.proxy", modules),
            f"--address=127.0.0.1:{self._gcs_port} --num-cpus=0",
            f"--dashboard-agent-listen-port={agent_port}",
            shlex.quote('--resources={"router": 1}'),
            ray=shlex.join(["python", "-c", _RAY_FOR_WORKERS]),
            **own | {PUBLIC_HOST_VARIABLE: host} | variables,
        )
        node.api, node.agent = Api(host, (self.port, self.grpc_port)), Api(ports=(agent_port, 0))
        node.api.headers = self.headers
        return node

    def _start(self, command, *flags, ray="ray", **variables):
        """A later flag overrides an earlier one. KubeRay too runs `ray start` with --block."""
        line = (
            f"{command.replace('ray start', f'exec {ray} start')} {' '.join(flags)} --block "
            "--node-ip-address=127.0.0.1 --object-store-memory=90000000 "
            "--min-worker-port=0 --max-worker-port=0"
        )
        node = self._stack.enter_context(running("bash", "-c", line, env=self._env | variables))
        self._stack.callback(kill, node)
        node.wait_for_line("Ray runtime started")
        return node

    def cli(self, *arguments):
        command = ["serve", *map(str, arguments), "--address", self.dashboard]
        done = subprocess.run(command, env=self._env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def deploy(self, text, **args):
        """Run `serve deploy` on a config, with this cluster's addresses and some other args."""
        config = yaml.safe_load(text)
        config["http_options"] |= {"host": self.host, "port": self.port}
        config["grpc_options"]["port"] = self.grpc_port
        config["applications"][0]["args"] |= args
        # As an editor on Windows saves it.
        (path := self.folder / "serve.yaml").write_text(
            yaml.dump(config), "utf-8-sig", newline="\r\n"
        )
        self.cli("deploy", path)

    def application(self):
        """What `serve status` prints a part of. That command takes too long to poll."""
        token = {"Authorization": f"Bearer {self._env['RAY_AUTH_TOKEN']}"}
        with urlopen(Request(f"{self.dashboard}/api/serve/applications/", None, token)) as reply:
            return json.load(reply)["applications"]["moesaic"]

    def replicas(self, deployment, state=None):
        found = self.application()["deployments"].get(deployment, {}).get("replicas", [])
        return {each["replica_id"] for each in found if state in (None, each["state"])}

    def wait_for(self, condition):
        return wait_until(condition, 240, period_s=0.5)

    def wait_for_outcome(self, status):
        self.wait_for(lambda: self.application()["status"] in ("RUNNING", "DEPLOY_FAILED"))
        application = self.application()
        assert application["status"] == status, application["message"]

    def wait_until_quiet(self):
        """Return once the config runs, and nothing of an earlier one is left."""
        self.wait_for_outcome("RUNNING")
        self.wait_for(lambda: not self.replicas("Group", "STOPPING"))
        self.wait_for(lambda: not self.replicas("Router", "STOPPING"))
        self.wait_for(self.is_healthy)  # HAProxy hears of the first routers after Serve does

    def all_logs(self):
        # Not `session_latest`: Ray removes that link and makes it anew as its processes start.
        [logs] = self.folder.glob("ray/session_[0-9]*/logs")
        files = [self.log_file, *logs.rglob("*.*")]
        return "".join(each.read_text(errors="replace") for each in files if each.is_file())


@contextmanager
def ray_cluster(**head):
    # Not under TMPDIR: the sockets in here have a limit of about 100 characters on their path.
    with tempfile.TemporaryDirectory(prefix="m-", dir="/tmp") as folder, ExitStack() as stack:
        cluster = RayCluster(Path(folder), stack)
        cluster.start_head(**head)
        yield cluster


@contextmanager
def ray_cluster_with_redis(folder):
    """Its nodes outlive their head."""
    port = free_port()
    flags = "--bind", "127.0.0.1", "--port", port, "--dir", folder, "--save", ""
    patient = {"RAY_gcs_rpc_server_reconnect_timeout_s": "86400"}
    with running(tool("redis-server"), *flags) as redis:
        redis.wait_for_line("Ready to accept connections")
        with ray_cluster(RAY_REDIS_ADDRESS=f"127.0.0.1:{port}", **patient) as cluster:
            yield cluster
