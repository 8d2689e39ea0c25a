"""Priorities, continued sequences and salts."""

import random
from array import array
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest

from moesaic.cache import sequence as keys
from moesaic.core.packed_ids import PackedIds
from moesaic.core.sequence import Image, SequenceRequest
from moesaic.core.step import Capacity, PageGroup
from moesaic.router.request.generation_request import Handling
from moesaic.scheduling.scheduler import Scheduler
from tests.support.toy_device import ToyDevice, expected_output


def run(scheduler, device, requests):
    """Return the updates in order."""
    for request in requests:
        scheduler.add(request)
    updates = []
    while scheduler.has_work:
        updates += scheduler.commit(device.run(scheduler.plan()))
    return updates


def new_scheduler(sequences=1, pages=20):
    scheduler = Scheduler(Capacity(sequences, 64, 128, (PageGroup(pages),)), prefix_caching=True)
    return scheduler, ToyDevice(random.Random(0), False)


def test_the_queue_goes_by_priority_then_what_was_cut_off_then_arrival():
    requests = [
        SequenceRequest("late", [1], 2, priority=3),
        SequenceRequest("first", [1], 2),
        SequenceRequest("second", [1], 2),
        SequenceRequest("continued", [1], 2, has_moved=True),
        SequenceRequest("urgent", [1], 2, priority=-1),
    ]
    ended = [update.id for update in run(*new_scheduler(), requests) if update.finish_reason]
    assert ended == ["urgent", "continued", "first", "second", "late"]


def test_the_least_urgent_is_preempted_even_if_it_came_first():
    scheduler, device = new_scheduler(sequences=2, pages=7)
    scheduler.add(SequenceRequest("old", [1], 100, priority=1))
    scheduler.commit(device.run(scheduler.plan()))
    updates = run(scheduler, device, [SequenceRequest("urgent", [2], 100)])
    assert scheduler.preemptions > 0
    assert [update.id for update in updates if update.finish_reason] == ["urgent", "old"]


def test_a_sequence_tells_its_wait_and_each_preemption_once():
    now = 10.0
    scheduler = Scheduler(
        Capacity(2, 64, 128, (PageGroup(7),)), prefix_caching=True, clock=lambda: now
    )
    scheduler.add(SequenceRequest("old", [1], 100, priority=1))
    now = 12.5
    updates = run(scheduler, ToyDevice(random.Random(0), False), [SequenceRequest("new", [2], 100)])
    waits = [(each.id, each.queue_seconds) for each in updates if each.queue_seconds]
    preempted = [each.id for each in updates for _ in range(each.preemptions)]
    assert waits == [("old", 2.5)]
    assert preempted == ["old"] * scheduler.preemptions != []


@pytest.mark.parametrize("done", [1, 15, 16, 39])
def test_a_continued_sequence_gives_just_the_rest(done):
    request = SequenceRequest("a", list(range(17)), 40)
    whole, tokens = expected_output(request), defaultdict(list)
    for update in run(*new_scheduler(), [replace(request, output_ids=whole[:done])]):
        tokens[update.id] += update.token_ids
    assert tokens["a"] == whole[done:]


@pytest.mark.parametrize("pack", [list, PackedIds.of])
def test_a_turn_hashes_only_its_last_pages_and_gets_the_same_keys(pack):
    def keys_of(length, salt):
        request = SequenceRequest("0", pack(ids[:length]), 1, images=[image], cache_salt=salt)
        with mock.patch.object(keys, "_key", wraps=keys._key) as hashed:
            return keys.Sequence(request).keys(0, length // 16), hashed.call_count

    ids, image = [*range(9000)], Image(2051, 1, 1, b"digest")
    expected = [salt := repr(pack).encode()[:16]]
    for at in range(0, 8992, 16):
        expected.append(keys.page_key(expected[-1], ids[at : at + 16], b"\3digest" * (at == 2048)))
    assert keys_of(8500, salt) == (expected[1:532], 531)
    assert keys_of(9000, salt) == (expected[1:], 64 + 50)  # the image's run, and the last
    assert keys_of(9000, salt[:-1])[1] == 562


def test_choices_hash_their_prompt_once_and_keep_their_own_outputs():
    first = SequenceRequest("0", list(range(40)), 30)
    requests = [replace(first, id=str(n), output_ids=[n] * 9) for n in range(5)]
    with mock.patch.object(keys, "page_key", wraps=keys.page_key) as page_key:
        updates = run(*new_scheduler(sequences=2), requests)
    for request in requests:
        whole = replace(request, prompt_ids=[*request.prompt_ids, *request.output_ids])
        tokens = [
            each for update in updates if update.id == request.id for each in update.token_ids
        ]
        assert tokens == expected_output(whole)[:21]
    assert page_key.call_count == 2 + 5 * 2


def test_a_prefix_is_shared_only_within_one_salt():
    salts = [b"", b"a" * 16, b"b" * 16, b"a" * 16, b""]
    requests = [
        SequenceRequest(str(n), [1] * 40, 1, cache_salt=salt) for n, salt in enumerate(salts)
    ]
    cached = [update.cached_tokens for update in run(*new_scheduler(), requests)]
    assert cached == [0, 0, 0, 32, 32]


def test_no_salt_stands_for_a_page_of_someone_elses_prompt():
    prompt = list(range(33))
    first_page = (b" " * 16 + array("i", prompt[:16]).tobytes()).decode()
    salt = Handling(cache_salt=first_page).salt
    requests = [
        SequenceRequest("a", prompt, 1),
        SequenceRequest("b", prompt[16:], 1, cache_salt=salt),
    ]
    assert [update.cached_tokens for update in run(*new_scheduler(), requests)] == [0, 0]
