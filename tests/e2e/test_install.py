"""The package installs outside the checkout, with only what it declares, and serves."""

import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support.served_models import SMOL
from tests.support.server import serve
from tests.support.tools import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def built_wheel(folder):
    # By way of the source distribution, so that both are checked.
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    [wheel] = folder.glob("*.whl")
    return wheel


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_package_serves(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    bin_ = tmp_path / "venv" / "bin"
    subprocess.run([sys.executable, "-m", "venv", bin_.parent], check=True)
    torch = f"torch=={version('torch').partition('+')[0]}"
    subprocess.run([bin_ / "pip", "install", "-q", source(tmp_path), torch], check=True)

    with serve(SMOL, "--device=cpu", command=[bin_ / "moesaic"]) as server:
        question = ["--temperature=0", "What is the capital of France?"]
        reply = subprocess.check_output([bin_ / "moesaic", "chat", "--url", server.url, *question])
    assert b"Paris" in reply
    subprocess.run([bin_ / "moesaic", "bench", "--help"], check=True)
