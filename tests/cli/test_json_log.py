"""With --log-format json, nothing else reaches the terminal."""

import json
import logging
import subprocess
import sys

import pytest

from moesaic.cluster.logs import FILE_VARIABLE, forward_logs
from moesaic.core.settings import Settings
from tests.cli.fake_hub import fake_hub
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.served_models import QUICK_FLAGS
from tests.support.server import serve

# The command, with a server that makes every kind of noise and then crashes.
NOISY = r"""
import logging, os, subprocess, sys, threading, warnings
from moesaic import cli
from moesaic.cluster.local import supervisor

def noise(settings, on_ready):
    logging.getLogger("moesaic.part").info("ours")
    logging.getLogger("library").info("a token")
    logging.getLogger("library").warning("two\nlines")
    logging.getLogger("huggingface_hub.part").warning("hub")
    warnings.warn("deprecated")
    os.write(2, b"native \xff 100%\r[1]\n")
    subprocess.run(["echo", "child"])
    thread = threading.Thread(target=lambda: {}["thread"])
    thread.start(), thread.join()
    print("unfinished", end="", file=sys.stderr, flush=True)
    raise RuntimeError("a bug")

supervisor.serve_locally = noise
cli.main()
"""


def failing(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    return [json.loads(line) for line in done.stderr.splitlines()]


def test_libraries_children_warnings_and_crashes_are_json():
    lines = failing("-c", NOISY, "serve", "m", "--log-format=json", "--grpc-port=1")
    assert [(each["logger"], each["message"]) for each in lines[:3]] == [
        ("moesaic.part", "ours"),
        ("library", "two\nlines"),
        ("huggingface_hub.part", "hub"),
    ]
    assert "UserWarning: deprecated" in lines[3]["message"]
    stray = {each["message"] for each in lines if each["logger"] == "output"}
    assert {"native \ufffd 100%", "[1]", "child", "KeyError: 'thread'", "unfinished"} <= stray
    [crash] = [each for each in lines if each["level"] == "error"]
    assert crash["exception"].endswith("RuntimeError: a bug")


@pytest.mark.parametrize(
    ("flags", "said"),
    [(["--enable-elastic-ep", "--port=0"], "lacks resizing"), (["--host=[1.2.3.4.5"], "--host")],
)
def test_a_failed_start_is_one_json_line_at_any_level(tmp_path, flags, said):
    (path := tmp_path / "a.yaml").write_text("log-format: json\nlog-level: CRITICAL\nseed: 1\n")
    [line] = failing("-m", "moesaic", "serve", "m", "--config", path, *flags)
    assert line["level"] == "error"
    assert said in line["message"]


def test_an_actor_keeps_to_the_level_and_reports_a_failing_collector(tmp_path, monkeypatch):
    monkeypatch.setenv(FILE_VARIABLE, str(tmp_path / "log"))
    ours, theirs = logging.getLogger("moesaic"), logging.getLogger("opentelemetry")
    for logger in (ours, theirs):
        for name in ("handlers", "level", "propagate"):
            monkeypatch.setattr(logger, name, getattr(logger, name))
    forward_logs(Settings(model="m", log_level="warning", log_format="json"))
    for logger in (ours, theirs):
        logger.info("hidden")
        logger.warning("shown")
    ours.handlers[-1].close()
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [(each["logger"], each["message"]) for each in lines] == [
        ("moesaic", "shown"),
        ("opentelemetry", "shown"),
    ]
    ours.setLevel(logging.NOTSET)  # which also clears what loggers remember of their levels


def test_a_real_server_from_a_vllm_manifest_logs_only_json(tmp_path):
    folder = save_tiny_checkpoint("llama", tmp_path / "model")
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 3}')
    (tmp_path / "a.yaml").write_text(
        "log-format: json\nenable-log-requests: true\ntrust-remote-code: true\n"
        "generation-config: .\nserved-model-name: [first, second]\n"
    )
    request = {"model": "second", "prompt": [1], "max_tokens": 9}
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with fake_hub(files, tmp_path / "hub") as hub:
        options = {"env": hub.env | {"VLLM_API_KEY": "sk-carried"}, "cwd": tmp_path}
        with serve("toy/model", "--config=a.yaml", *QUICK_FLAGS, **options) as server:
            assert server.request("POST", "/v1/completions", request)[0] == 401
            server.headers["Authorization"] = "Bearer sk-carried"
            reply = server.post("/v1/completions", request)
            assert (reply["model"], reply["usage"]["completion_tokens"]) == ("first", 3)
            server.close()
            log = server.log
    lines = [json.loads(line) for line in log.splitlines()]
    assert all({"time", "level", "logger", "pid", "message"} <= each.keys() for each in lines)
    assert lines[0]["message"].startswith("--trust-remote-code: no code")
    assert [each["status"] for each in lines if "status" in each] == [401, 200]
    assert [each for each in lines if each["logger"] == "output"] == []
    assert "sk-carried" not in log
