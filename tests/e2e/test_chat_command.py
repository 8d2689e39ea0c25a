import os
import pty
import subprocess

import pytest

from tests.support.server import MOESAIC

GREEDY = ("--temperature=0", "--max-tokens=12")


def chat(*arguments, **options):
    return subprocess.run([*MOESAIC, "chat", *arguments], capture_output=True, text=True, **options)


@pytest.fixture
def reply_to(client):
    def reply_to(*turns, system=None):
        roles = ("user", "assistant")
        messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]
        if system:
            messages.insert(0, {"role": "system", "content": system})
        reply = client.chat.completions.create(
            model="test", messages=messages, temperature=0, max_tokens=12
        )
        return reply.choices[0].message.content

    return reply_to


def test_one_message_from_arguments(smol, reply_to):
    result = chat("--url", smol.url, *GREEDY, "--system=Be brief.", "Name a", "colour.")
    expected = reply_to("Name a colour.", system="Be brief.")
    assert (result.returncode, result.stdout) == (0, expected + "\n")


def test_one_message_from_a_pipe(smol, reply_to):
    result = chat("--url", f"{smol.url}/v1/", *GREEDY, input="Name a colour.\n")
    assert (result.returncode, result.stdout) == (0, reply_to("Name a colour.") + "\n")


def test_a_conversation_remembers_until_it_is_cleared(smol, reply_to):
    name, question = "My name is Ada.", "What is my name?"
    too_long = "1234567890" * 100
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{name}\n{too_long}\n{question}\n/clear\n{question}\n\x04".encode())
    result = chat("--url", smol.url, *GREEDY, stdin=terminal)
    os.close(keyboard)
    os.close(terminal)

    greeting = reply_to(name)
    remembered, forgotten = reply_to(name, greeting, question), reply_to(question)
    assert remembered != forgotten
    replies = [reply.strip() for reply in result.stdout.split("\n> ")[1:]]
    assert [reply for reply in replies if reply] == [
        reply.strip() for reply in (greeting, remembered, forgotten)
    ]
    assert "(HTTP 400)" in result.stderr
    assert result.returncode == 0


def test_a_refusal_is_shown_without_a_traceback(smol):
    result = chat("--url", smol.url, "--temperature=-1", "Hi")
    assert result.returncode == 1
    assert result.stderr.startswith("error: temperature: must be from 0")
