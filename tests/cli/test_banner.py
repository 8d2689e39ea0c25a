import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from moesaic.commands.banner import banner
from moesaic.core.settings import Settings
from tests.support.router_stack import MODEL, RouterStack
from tests.support.server import MOESAIC
from tests.support.toy_tokenizer import GO, save_toy_tokenizer


def paste(pattern, folder):
    """Run the banner's command that matches, and return the banner and the command's output."""
    with RouterStack(folder) as stack:
        stack.add_shard().say(GO, 2)  # 2 ends a choice even without a tokenizer
        text = banner(Settings(model=MODEL, port=stack.port), folder, 1)
        command = re.search(pattern, text)[0]
        return text, subprocess.check_output(command, shell=True, stdin=subprocess.DEVNULL)


@pytest.mark.parametrize("lacks", ["tokenizer", "template"])
def test_a_model_that_cannot_chat_gets_a_request_that_works(tmp_path, lacks):
    if lacks == "template":
        save_toy_tokenizer(tmp_path, chat_template=None)
    text, reply = paste(r"curl .*\\\n.*", tmp_path)
    [choice] = json.loads(reply)["choices"]
    assert choice["text"] == "Go" if lacks == "template" else choice["token_ids"] == [GO, 2]
    assert "chat" not in text


@pytest.mark.parametrize("script", ["on the path", "off the path", "absent"])
def test_the_chat_command_works_wherever_its_script_is(tmp_path, monkeypatch, script):
    (bin_ := tmp_path / "my bin").mkdir()
    commands = {"python": [sys.executable]} | ({} if script == "absent" else {"moesaic": MOESAIC})
    for name, command in commands.items():
        (bin_ / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        (bin_ / name).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(bin_ / "python"))
    monkeypatch.setenv("PATH", str(bin_) if script == "on the path" else os.devnull)
    text, reply = paste(r".* chat --url .*", save_toy_tokenizer(tmp_path))
    assert reply == b"Go\n"
    assert ("  moesaic chat" in text) == (script == "on the path")
