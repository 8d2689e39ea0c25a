"""`make install`, in a copy of the checkout, with a Python that installs nothing."""

import shutil
import subprocess

import pytest

from tests.support.tools import ROOT

FAKE_PYTHON = """#!/bin/sh
case "$*" in
"-m venv"*)
    [ "$3" = --clear ] && rm -r .venv
    mkdir -p .venv/bin && cp "$0" .venv/bin/python ;;
*--editable*)
    echo "$*" | grep -o 'dev[,a-z0-9]*' >> .venv/extras
    [ ! -e broken ] ;;
esac
"""


@pytest.fixture
def install(tmp_path):
    """Map a target to the extras that have been installed in .venv since it was made."""
    (tmp_path / "scripts").mkdir()
    for name in ("Makefile", "pyproject.toml", "scripts/install.sh"):
        shutil.copy(ROOT / name, tmp_path / name)
    python = tmp_path / "python"
    python.write_text(FAKE_PYTHON)
    python.chmod(0o755)

    def install(target):
        command = ["make", "install", f"TARGET={target}", f"PYTHON={python}"]
        subprocess.run(command, cwd=tmp_path, check=False)
        return (tmp_path / ".venv/extras").read_text().split()

    return install


def test_another_target_gets_a_new_environment(install):
    assert install("cu12") == ["dev,cu12"]
    assert install("cu13") == ["dev,cu13"]
    assert install("cu12") == ["dev,cu12"]


def test_a_failed_install_is_resumed_only_by_its_own_target(install, tmp_path):
    (tmp_path / "broken").touch()
    install("cu12")
    assert install("cu12") == ["dev,cu12"] * 2
    assert install("cu13") == ["dev,cu13"]


def test_a_mistyped_target_removes_nothing(install):
    install("cpu")
    assert install("cuda") == ["dev"]
