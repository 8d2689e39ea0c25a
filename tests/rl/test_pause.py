"""Pausing, aborting and sleeping, through the router."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest

from moesaic.rpc.v1 import admin_pb2
from tests.support.admin import METADATA, cached
from tests.support.engines import random_prompts
from tests.support.router_stack import eventually
from tests.support.trainer import assert_logprobs_of, assert_serves, saved, stepped

PROMPT, OTHER = random_prompts([40, 9])
TOKENS = 24


@pytest.fixture
def pool(served):
    pool = ThreadPoolExecutor(4)
    yield pool
    pool.shutdown(wait=False)


@contextmanager
def after_some_steps(served, steps=4):
    """After so many steps, let the engine take only one for each command, until a change."""
    engine, reached, commanded = served.engine, threading.Event(), threading.Semaphore(0)
    loop, step, done = served.servers["first"]._shard, engine.step, []
    command, changed = loop.command, engine.rank.control.state

    def slow_step():
        updates = step()
        done.extend(updates)
        if len(done) >= steps and engine.rank.control.state is changed and not engine.orders.due:
            reached.set()
            commanded.acquire()
        return updates

    def note_command(each):
        try:
            return command(each)
        finally:
            commanded.release()

    with (
        mock.patch.object(engine, "step", slow_step),
        mock.patch.object(loop, "command", note_command),
    ):
        yield reached.wait


def test_a_kept_request_goes_on_with_the_new_weights_alone(served, pool, tmp_path):
    new = stepped(served.model, 1)
    with after_some_steps(served) as reached:
        reply = pool.submit(served.sample, PROMPT, TOKENS)
        reached()
        assert served.do("/pause?mode=keep") == {"status": "paused"}
    assert served.do("/is_paused", None) == {"is_paused": True}
    later = pool.submit(served.sample, OTHER)
    eventually(lambda: served.engine._held)
    served.load(saved(new, tmp_path / "new"), weight_version="next")
    assert not reply.done()
    assert not later.done()
    served.do("/resume")
    [choice] = reply.result()["choices"]
    old, fresh = choice["weight_versions"]
    assert old == {"version": "default", "start": 0, "end": old["end"]}
    assert fresh == {"version": "next", "start": old["end"], "end": TOKENS}
    assert_logprobs_of(served.model, PROMPT, choice, end=old["end"])
    assert_logprobs_of(new, PROMPT, choice, start=old["end"])
    assert_logprobs_of(new, OTHER, later.result()["choices"][0])


@pytest.mark.parametrize("path", ["/pause", "/abort_requests", "/sleep"])
def test_an_aborted_request_returns_what_it_has(served, pool, path):
    with after_some_steps(served) as reached:
        reply = pool.submit(served.sample, PROMPT, TOKENS)
        reached()
        served.do(path)
    [choice] = reply.result()["choices"]
    assert choice["finish_reason"] == "abort"
    assert 4 <= len(choice["token_ids"]) < TOKENS
    assert_logprobs_of(served.model, PROMPT, choice)


@pytest.mark.parametrize("path", ["/pause?mode=wait", "/sleep?mode=wait"])
def test_a_pause_can_wait_for_the_open_requests(served, pool, path):
    with after_some_steps(served) as reached:
        reply = pool.submit(served.sample, PROMPT, TOKENS)
        reached()
        served.do(path)
    assert not served.engine.scheduler.has_work
    assert reply.result()["choices"][0]["finish_reason"] == "length"
    later = pool.submit(served.sample, PROMPT)
    eventually(lambda: served.engine._held)
    served.do("/resume" if "pause" in path else "/wake_up")
    assert cached(later.result()) == 0


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_server_wakes_with_its_latest_weights(served, pool, tmp_path, level):
    new = stepped(served.model, 1)
    served.load(saved(new, tmp_path / "new"))
    assert_serves(served, new, PROMPT, "1")
    served.admin.Sleep(admin_pb2.SleepRequest(level=level), metadata=METADATA)
    assert served.admin.IsSleeping(admin_pb2.IsSleepingRequest(), metadata=METADATA).is_sleeping
    embedding = served.engine.rank.runner.model.embedding
    assert bool(embedding[100:400].any()) == (level < 2)
    reply = pool.submit(assert_serves, served, new, PROMPT, "1")
    eventually(lambda: served.engine._held)
    served.do("/wake_up?tags=weights")
    assert served.do("/is_sleeping", None) == {"is_sleeping": True}
    served.do("/wake_up?tags=kv_cache&tags=scheduling")
    assert cached(reply.result()) == (0 if level else 32)


@pytest.mark.parametrize("awake", ["", "?tags=weights"])
def test_an_update_between_sleep_and_wake_is_the_only_load(served, tmp_path, caplog, awake):
    new = stepped(served.model, 1)
    served.do("/sleep?level=2")
    with caplog.at_level("INFO", "moesaic"):
        if awake:
            served.do(f"/wake_up{awake}")
        served.load(saved(new, tmp_path / "new"))
        served.do("/wake_up")
    assert caplog.text.count("Loading weights: 100%") == 1
    assert_serves(served, new, PROMPT, "1")


def test_a_server_whose_discarded_weights_are_gone_stays_asleep(served, tmp_path):
    served.load(folder := saved(stepped(served.model, 1), tmp_path / "new"))
    served.do("/sleep?level=2")
    saved(new := stepped(served.model, 2), folder)
    assert "no longer holds the weights" in served.refusal("/wake_up")
    served.load(folder)
    served.do("/wake_up")
    assert_serves(served, new, PROMPT, "2")


def test_sleep_needs_its_flag(served):
    served.add_group("second", enable_sleep_mode=False)
    assert "--enable-sleep-mode" in served.refusal("/sleep?mode=wait")
    assert not served.state.holds_requests
