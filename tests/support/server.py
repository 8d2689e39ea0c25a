"""Runs a real `moesaic serve` for a test. Needs no `openai` package."""

import http.client
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from moesaic.host.ports import address

MOESAIC = (sys.executable, "-m", "moesaic")
# A test run that is killed must not leave its servers behind. A `preexec_fn` cannot see to that:
# it takes a fork, whose child gRPC may abort (https://github.com/grpc/grpc/issues/43055).
_STOP_WITH_PARENT = ("setpriv", "--pdeathsig=TERM")
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
# Below the kernel's own, and none of another worker's: a port may be bound long after its choice.
_unused_ports = list(range(10000 + _WORKER, 20000, _WORKERS))
random.SystemRandom().shuffle(_unused_ports)


def free_port():
    while True:
        port = _unused_ports.pop()
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def wait_until(condition, timeout_s=120, period_s=0.05):
    """Return the first true value of `condition()`. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} stayed false for {timeout_s} s")
        time.sleep(period_s)
    return value


class Api:
    """A service's two addresses."""

    def __init__(self, host="127.0.0.1", ports=None):
        self.host = host
        self.port, self.grpc_port = ports or (free_port(), free_port())
        self.url = f"http://{address(host, self.port)}"
        self.grpc_address = address(host, self.grpc_port)
        self.headers = {"Content-Type": "application/json"}

    def request(self, method, path, body=None):
        """Return the status and the text of the response."""
        with closing(self.send(method, path, body)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def send(self, method, path, body=None):
        """Send a request, and return its open connection."""
        connection = http.client.HTTPConnection(self.host, self.port, timeout=300)
        payload = None if body is None else json.dumps(body)
        connection.request(method, path, payload, self.headers)
        return connection

    def post(self, path, body):
        status, text = self.request("POST", path, body)
        assert status == 200, text
        return json.loads(text)

    def is_healthy(self):
        return self.request("GET", "/health")[0] == 200

    def answers(self):
        body = {"prompt": [1], "max_tokens": 1}
        with suppress(OSError, http.client.HTTPException):
            return self.request("POST", "/v1/completions", body)[0] == 200

    def metrics(self):
        status, text = self.request("GET", "/metrics")
        assert status == 200, text
        return [s for family in text_string_to_metric_families(text) for s in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels. There must be one."""
        samples = [s for s in self.metrics() if s.name == name]
        values = [s.value for s in samples if labels.items() <= s.labels.items()]
        assert values, f"no sample of {name} {labels}"
        return sum(values)


class Program:
    """A process and all that it starts. `output` is an open file."""

    def __init__(self, command, output, **popen):
        self._output = Path(output.name)
        self._seen = set()
        self.process = subprocess.Popen(
            [*_STOP_WITH_PARENT, *map(str, command)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            **popen,
        )

    @property
    def log(self):
        """All that it has shown in its terminal."""
        return self._output.read_text(errors="replace")

    def wait_until(self, condition, timeout_s=300):
        """Fail at once if it ends first."""

        def holds():
            self.processes()
            code = self.process.poll()
            if condition():
                return True
            assert code is None, f"It ended with {code}:\n{self.log}"

        wait_until(holds, timeout_s, period_s=0.2)  # listing processes is no cheap poll

    def wait_for_line(self, text, timeout_s=300):
        self.wait_until(lambda: text in self.log, timeout_s)

    def processes(self):
        """Every live process that it has been seen to own, even after it has ended."""
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(self.process.pid)
                self._seen.update([root, *root.children(recursive=True)])
        return [process for process in self._seen if is_alive(process)]

    def processes_named(self, prefix):
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if " ".join(process.cmdline()).startswith(prefix):
                    found.append(process)
        return found

    def signal(self, number):
        """Signal its process group, as a terminal does."""
        self.processes()
        os.killpg(self.process.pid, number)

    def wait(self, timeout_s=120):
        """Return its exit code."""

        def ended():
            self.processes()
            return self.process.poll() is not None

        wait_until(ended, timeout_s)
        return self.process.returncode

    def close(self):
        try:
            if self.process.poll() is None:
                self.signal(signal.SIGTERM)
                self.wait()
        finally:
            for process in self.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()


class Server(Api, Program):
    """A `moesaic serve` process, from its launch on."""

    def __init__(
        self, model, flags, output, *, host="127.0.0.1", ports=None, command=MOESAIC, **popen
    ):
        Api.__init__(self, host, ports)
        addresses = ("--host", host, "--port", self.port, "--grpc-port", self.grpc_port)
        Program.__init__(self, [*command, "serve", model, *addresses, *flags], output, **popen)

    @property
    def folder(self):
        """Its temporary folder, with Ray's logs, or None before there is one."""
        match = re.search(r"logs in (\S+)", self.log)
        return match and Path(match[1])

    def wait_until_ready(self, timeout_s=300):
        self.wait_for_line("ready in", timeout_s)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def launch(model, *flags, **options):
    """Start a server on free ports, and do not wait for it. It is gone after the block."""
    with tempfile.NamedTemporaryFile(suffix=".log") as output:
        server = Server(model, flags, output, **options)
        try:
            yield server
        finally:
            server.close()
            print(server.log)  # pytest shows it beside a failure


@contextmanager
def serve(model, *flags, timeout_s=300, **options):
    """Start a server, and wait until it is ready."""
    with launch(model, *flags, **options) as server:
        server.wait_until_ready(timeout_s)
        yield server


@contextmanager
def running(*command, **popen):
    """Run any other program. It is gone after the block."""
    with tempfile.NamedTemporaryFile(suffix=".log") as output:
        program = Program(command, output, **popen)
        try:
            yield program
        finally:
            program.close()
            print(program.log[-4000:])
