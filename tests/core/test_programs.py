"""The helper that starts every server of these tests."""

import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support.server import is_alive, running, wait_until
from tests.support.tools import ROOT

KILLED_RUN = """
import time
from tests.support.server import running
with running("sh", "-c", "echo up; exec sleep 1000") as program:
    program.wait_for_line("up")
    print(program.process.pid, flush=True)
    time.sleep(1000)
"""


def test_a_program_starts_without_a_fork():
    forks = []
    os.register_at_fork(before=lambda: forks.append(None))
    with running("true") as program:
        assert program.wait() == 0
    assert not forks


def test_a_program_ends_with_a_killed_test_run():
    command = [sys.executable, "-c", KILLED_RUN]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as test_run:
        try:
            program = psutil.Process(int(test_run.stdout.readline()))
        finally:
            test_run.kill()
    try:
        wait_until(lambda: not is_alive(program))
    finally:
        with suppress(psutil.NoSuchProcess):
            program.kill()


def test_a_wait_ends_with_its_program():
    with (
        running("sh", "-c", "echo no such disk; exit 3") as program,
        pytest.raises(AssertionError, match=r"ended with 3:\n.*no such disk"),
    ):
        program.wait_until(lambda: False)
