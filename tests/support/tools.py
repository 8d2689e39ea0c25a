"""The real programs that check the deployment files. `make tools` installs them."""

import os
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm"
EXAMPLES = sorted((CHART / "examples").iterdir())


def tool(name):
    folder = ROOT / ".tools"
    if path := shutil.which(name, path=f"{folder / 'bin'}:{os.environ['PATH']}"):
        return path
    assert not (folder / "installed").exists(), f"`make tools` has not installed {name}"
    pytest.skip(f"{name} is not installed. Run `make tools`.")


def eval_tool(name):
    if not (ROOT / ".tools/eval/installed").exists():
        pytest.skip(f"{name} is not installed. Run `make eval-tools`.")
    return ROOT / ".tools/eval/bin" / name


def run(*command, fails=False, **options):
    """Return what it prints, or its errors if it is meant to fail."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert bool(done.returncode) == fails, (done.stdout + done.stderr)[-6000:]
    return done.stderr if fails else done.stdout


def render(*arguments):
    """Return the chart's objects, by kind."""
    by_kind = defaultdict(list)
    for each in yaml.safe_load_all(run(tool("helm"), "template", "llm", CHART, *arguments)):
        by_kind[each["kind"]].append(each)
    return by_kind
