"""The real HAProxy with our config and deadlines of a second, in front of two slow servers."""

import asyncio
import http.client
import http.server
import socket
import ssl
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import grpc
import psutil
import pytest
import trustme
from ray.serve._private import haproxy as serves
from ray.serve._private.common import RequestProtocol
from ray.serve.config import HTTPOptions, gRPCOptions

from moesaic.cluster import connections, haproxy, notes
from moesaic.cluster.haproxy_config import edited
from tests.support.faults import health
from tests.support.server import Api, free_port, wait_until

SLOW_S = 2.5


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(SLOW_S)
        self.do_GET()

    def log_message(self, *_):
        pass


def slow_echo(request, _context):
    time.sleep(SLOW_S)
    return request


def backend(protocol, port):
    servers = [serves.ServerConfig("one", "127.0.0.1", port)]
    return serves.BackendConfig(
        protocol.value,
        "/",
        servers=servers,
        app_name="app",
        ingress_deployment_name="Router",
        protocol=protocol,
    )


@pytest.fixture(scope="module")
def backends():
    web = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    web.handle_error = lambda *_: None  # a health check ends with a reset
    threading.Thread(target=web.serve_forever, daemon=True).start()
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(slow_echo)}
    rpc = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("a", methods)])
    ports = web.server_port, rpc.add_insecure_port("127.0.0.1:0")
    rpc.start()
    kinds = RequestProtocol.HTTP, RequestProtocol.GRPC
    yield {kind.value: backend(kind, port) for kind, port in zip(kinds, ports, strict=True)}
    rpc.stop(0)
    web.shutdown()


class Proxy(Api):
    def __init__(self, folder, loop, backends, host):
        super().__init__("127.0.0.1", (free_port(), free_port()))
        config = serves.HAProxyConfig(
            http_options=HTTPOptions(host=host, port=self.port, keep_alive_timeout_s=1),
            grpc_options=gRPCOptions(port=self.grpc_port, grpc_servicer_functions=["any"]),
            socket_path=f"{folder}/admin",
            server_state_file=f"{folder}/state",
            exporter_socket_path=f"{folder}/exporter",
            metrics_auth_required=True,  # or it would open two more ports
            metrics_enabled=False,
        )
        self.api = haproxy.WatchedHAProxy(config, backends, f"{folder}/config")
        self._loop = loop

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    def wait_for_note(self, text):
        wait_until(lambda: any(text in message for _, message in notes._notes))
        notes._notes.clear()


@pytest.fixture
def start(monkeypatch):
    for name in ("HEADERS_S", "SILENCE_S", "TLS_SILENCE_S"):
        monkeypatch.setattr(connections, name, 1)
    with ExitStack() as stack:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        stack.callback(loop.call_soon_threadsafe, loop.stop)

        def start(backends, host="127.0.0.1"):
            template = edited(serves.HAPROXY_CONFIG_TEMPLATE)
            monkeypatch.setattr(serves, "HAPROXY_CONFIG_TEMPLATE", template)
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
            proxy = Proxy(folder, loop, backends, host)
            proxy.run(proxy.api.start())
            stack.callback(lambda: proxy.run(proxy.api.stop()))
            return proxy

        yield start


def test_with_tls_silence_has_a_deadline_and_waiting_has_none(
    start, backends, tmp_path, monkeypatch
):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(tmp_path / "it's {{ mine }}.pem")
    monkeypatch.setenv("MOESAIC_TLS_FILE", str(tmp_path / "it's {{ mine }}.pem"))
    proxy = start(backends)
    authority.configure_trust(context := ssl.create_default_context())
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    with ExitStack() as stack:

        def post(length):
            link = http.client.HTTPSConnection(proxy.host, proxy.port, timeout=60, context=context)
            link.request("POST", "/", b"{}", {"Content-Length": str(length)})
            return stack.enter_context(closing(link))

        silent = [
            stack.enter_context(socket.create_connection((proxy.host, port), timeout=60))
            for port in (proxy.port, proxy.grpc_port)
        ]
        whole, stalled = post(2), post(3)
        channel = stack.enter_context(grpc.secure_channel(proxy.grpc_address, credentials))
        echo = channel.unary_unary("/a/Echo")
        calls = {message: echo.future(message) for message in (b"", b"small", bytes(2**20))}
        assert [link.recv(1) for link in silent] == [b"", b""]
        assert stalled.getresponse().status == http.client.BAD_REQUEST
        assert whole.getresponse().status == http.client.OK
        assert all(call.result() == message for message, call in calls.items())


def test_a_silent_connection_has_only_the_time_for_headers(start, backends, monkeypatch):
    monkeypatch.setattr(connections, "SILENCE_S", 300)
    proxy = start(backends)
    for port in (proxy.port, proxy.grpc_port):
        with socket.create_connection((proxy.host, port), timeout=60) as link:
            assert link.recv(1) == b""


def test_before_it_knows_of_routers_it_is_unavailable_and_not_missing(start):
    proxy = start({})
    assert health(proxy, 60) == proxy.request("POST", "/v1/completions", {})[0] == 503
    with grpc.insecure_channel(proxy.grpc_address) as channel:
        assert channel.unary_unary("/a/Echo").future(b"").code() == grpc.StatusCode.UNAVAILABLE


def test_a_blocked_restart_says_why_and_is_tried_until_it_works(start, backends):
    proxy = start(backends)
    proxy.api._proc.kill()
    with wait_until(lambda: take_port(proxy.port), period_s=0):
        proxy.wait_for_note("Address already in use")
    proxy.wait_for_note("HAProxy has started again")
    assert health(proxy, 60) == 200


def test_an_haproxy_that_answers_late_is_left_alone(start, backends, monkeypatch):
    answers = []

    async def late(_api):
        await asyncio.sleep(0.3)
        answers.append(True)
        return True

    monkeypatch.setattr(haproxy, "_LOOK_S", 0.1)
    monkeypatch.setattr(haproxy, "_FROZEN_S", 1)
    proxy = start(backends)
    first = proxy.api.process
    monkeypatch.setattr(serves.HAProxyApi, "is_running", late)
    wait_until(lambda: len(answers) >= 5 or first.returncode)
    assert first.returncode is None


def take_port(port):
    with suppress(OSError):
        return socket.create_server(("127.0.0.1", port))


def test_a_stop_within_a_reload_leaves_no_process(start, backends):
    proxy = start(backends)

    async def stop_midway():
        reloading = asyncio.create_task(proxy.api.reload())
        await asyncio.sleep(0)
        await proxy.api.stop()
        await reloading

    proxy.run(stop_midway())
    config = proxy.api.config_file_path
    assert not [each for each in psutil.process_iter(["cmdline"]) if config in str(each.info)]


def test_a_config_that_could_not_be_written_is_applied_later(start, backends):
    proxy = start({})
    (config := Path(proxy.api.config_file_path)).unlink()
    config.symlink_to("/dev/full")
    proxy.api.set_backend_configs(backends)
    with pytest.raises(OSError, match="No space left"):
        proxy.run(proxy.api.reload())
    proxy.wait_for_note("No space left on device")
    config.unlink()
    wait_until(lambda: health(proxy) == 200)
