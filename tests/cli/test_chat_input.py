import os
import subprocess

import pytest

from tests.support.router_stack import PATIENCE_S, RouterStack
from tests.support.server import MOESAIC
from tests.support.toy_tokenizer import END, chat_ids, save_toy_tokenizer


@pytest.fixture
def summarise(tmp_path):
    """Run `moesaic chat Summarise:`. Return the prompt that it sent, and its stderr."""
    with RouterStack(save_toy_tokenizer(tmp_path)) as stack:
        shard = stack.add_shard()
        shard.say(END)

        def summarise(**stdin):
            command = [*MOESAIC, "chat", "--url", stack.url, "Summarise:"]
            result = subprocess.run(
                command, capture_output=True, check=True, timeout=PATIENCE_S, **stdin
            )
            return list(shard.submitted[-1].prompt_ids), result.stderr.decode()

        yield summarise


def test_a_file_or_a_pipe_follows_the_message(summarise, tmp_path):
    expected = (chat_ids("user:Summarise:\n\nMy notes"), "")
    (tmp_path / "notes.txt").write_text("My notes\n")
    with (tmp_path / "notes.txt").open() as file:
        assert summarise(stdin=file) == expected
    assert summarise(input=b"My notes\n") == expected
    assert summarise(stdin=subprocess.DEVNULL) == (chat_ids("user:Summarise:"), "")


def test_an_idle_pipe_is_given_up_with_a_notice(summarise):
    reading, writing = os.pipe()
    with open(reading) as idle, open(writing, "w"):
        prompt, notice = summarise(stdin=idle)
    assert prompt == chat_ids("user:Summarise:")
    assert "the message goes alone" in notice
