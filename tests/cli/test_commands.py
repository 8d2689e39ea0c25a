import subprocess
import sys

import pytest

from moesaic import __version__
from moesaic.cli import _COMMANDS, run
from tests.support.server import free_port


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        run(["--version"])
    assert capsys.readouterr().out == f"moesaic {__version__}\n"


@pytest.mark.parametrize("command", [[], *([name] for name in _COMMANDS)], ids=str)
def test_help_imports_nothing_slow(command):
    line = [sys.executable, "-X", "importtime", "-m", "moesaic", *command, "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert result.stdout.startswith(" ".join(["usage: moesaic", *command]))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "moesaic.core.errors" in imported
    assert not imported & {"torch", "ray", "grpc", "huggingface_hub"}


def test_a_wrong_setting_is_one_line(capsys):
    assert run(["serve", "m", "--max-num-seqs", "0"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: Invalid settings. max_num_seqs:")


def test_chat_without_a_server_says_how_to_start_one(capsys):
    url = f"http://127.0.0.1:{free_port()}"
    assert run(["chat", "--url", url, "Hi"]) == 1
    assert f"No server answers at {url}. Start one with `moesaic serve" in capsys.readouterr().err


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://127.0.0.1:port"])
def test_chat_refuses_a_malformed_url(capsys, url):
    assert run(["chat", "--url", url, "Hi"]) == 1
    assert "is not like http://HOST:PORT" in capsys.readouterr().err
