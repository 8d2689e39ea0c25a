"""Seeded simulations, against a toy device."""

import random
from collections import Counter, defaultdict, deque
from dataclasses import replace
from itertools import count
from unittest import mock

import pytest

from moesaic.cache.page_pool import PagePool
from moesaic.cache.sequence import page_key
from moesaic.cache.sizing import longest_context, most_pages_held
from moesaic.core.sequence import SequenceRequest
from moesaic.core.shard import QUEUE_BUCKETS_S
from moesaic.core.step import PAGE_SIZE, Capacity, PageGroup
from moesaic.scheduling.scheduler import Scheduler
from tests.support.toy_device import VOCAB, ToyDevice, expected_output


def recount(scheduler, capacity):
    for group, sizes in zip(scheduler.cache.page_groups, capacity.page_groups, strict=True):
        assert group.tables.keys() == set(scheduler.running)
        own = [table.pages[table.first :] for table in group.tables.values()]
        held, pool = Counter(page for pages in own for page in pages), group.pool
        assert all(pool.holders(page) == held[page] for page in range(pool.num_pages))
        assert pool.num_free == pool.num_pages - len(held)
        if sizes.window:
            most = most_pages_held(sizes.window, capacity.max_step_tokens)
            assert all(len(pages) <= most for pages in own)
    if states := scheduler.cache.states:
        used = sum(1 + (sequence in states.saving) for sequence in scheduler.running)
        assert states.pool.num_free == states.pool.num_states - used


def watch_holdings(cache):
    """Return a set of each (group, slot, page) that is held when a plan's last row has joined."""
    held, end_plan = set(), cache.end_plan

    def note_and_end():
        held.clear()
        for number, group in enumerate(cache.page_groups):
            for sequence, table in group.tables.items():
                held.update((number, sequence.slot, page) for page in table.pages[table.first :])
        return end_plan()

    cache.end_plan = note_and_end
    return held


def random_group(rng, window, step):
    """The smallest pool is the least that runs one sequence of 128 tokens."""
    least = next(n for n in count(1) if longest_context([PageGroup(n, window)], step, 128) == 128)
    return PageGroup(least + rng.choice([0, 6, 52]), window)


def simulate(seed, hybrid, drafts, windows=(None,)):
    rng = random.Random(seed)
    rows = rng.choice([1, 3, 12])
    step = rng.choice([rows, 20, 200])
    groups = tuple(random_group(rng, window, step) for window in windows)
    states = hybrid * (rows + rng.choice([0, 1, 3, 20]))
    capacity = Capacity(rows, step, 128, groups, states, drafts)
    scheduler = Scheduler(
        capacity,
        prefix_caching=seed % 4 > 0,
        graph_tokens=8 * (seed % 5),
        clock=lambda: len(requests) / 10,
    )
    device, held = ToyDevice(rng, hybrid, windows), watch_holdings(scheduler.cache)
    histories = [rng.choices(range(VOCAB), k=100) for _ in range(2)]
    requests, outputs, finished, aborted = {}, defaultdict(list), {}, set()
    in_flight, seen = deque(), Counter()

    for _ in range(20_000):
        if len(requests) == 30 and not scheduler.has_work:
            break
        if len(requests) < 30 and rng.random() < 0.3:
            prompt = rng.choice(histories)[: rng.randint(1, 110)]
            stops = frozenset({0} if rng.random() < 0.5 else ())
            tokens = rng.randint(1, 128 - len(prompt))
            request = SequenceRequest(str(len(requests)), prompt, tokens, stop_token_ids=stops)
            request = replace(request, boundaries=(rng.randrange(200),))
            requests[request.id] = request
            histories.append([*prompt, *expected_output(request)])
            scheduler.add(request)
        if requests and rng.random() < 0.02:
            aborted.add(victim := rng.choice(list(requests)))
            scheduler.abort(victim)
        wanted = [rng.randint(0, drafts) for _ in range(rows)] if drafts and seed % 2 else None
        if plan := scheduler.plan(rng.randint(0, drafts), wanted):
            assert not plan.drafts or plan.num_decode_rows <= capacity.max_verify_rows
            assert 0 < plan.num_rows <= capacity.max_rows
            assert plan.num_tokens <= capacity.max_step_tokens
            seen["mixed"] += bool(plan.decodes and plan.prefills)
            in_flight.append(device.run(plan))
            assert device.read <= held
        if in_flight and (not plan or len(in_flight) > seed % 3):
            for update in scheduler.commit(in_flight.popleft()):
                assert update.id not in finished.keys() | aborted
                outputs[update.id] += update.token_ids
                assert update.cached_tokens < len(requests[update.id].prompt_ids)
                seen["hits"] += update.cached_tokens > 0
                if update.finish_reason:
                    finished[update.id] = update.finish_reason
        recount(scheduler, capacity)

    assert not scheduler.has_work
    assert all(each.pool.num_free == each.pool.num_pages for each in scheduler.cache.page_groups)
    assert finished.keys() | aborted == requests.keys()
    for id_, request in requests.items():
        expected = expected_output(request)
        assert outputs[id_] == (expected if id_ in finished else expected[: len(outputs[id_])])
        reason = "stop" if expected[-1] in request.stop_token_ids else "length"
        assert finished.get(id_, reason) == reason
    assert seed % 4 > 0 or not seen["hits"]
    return seen + Counter(preemptions=scheduler.preemptions, aborts=len(aborted - finished.keys()))


@pytest.mark.parametrize("first_seed", range(0, 72, 24))
@pytest.mark.parametrize("hybrid", [False, True], ids=["attention", "hybrid"])
@pytest.mark.parametrize("drafts", [0, 15])
def test_every_sequence_gets_its_own_tokens_and_returns_its_pages(first_seed, hybrid, drafts):
    seeds = range(first_seed, first_seed + 24)
    seen = sum((simulate(seed, hybrid, drafts) for seed in seeds), Counter())
    assert seen.keys() == {"mixed", "hits", "preemptions", "aborts"}


@pytest.mark.parametrize("windows", [(32,), (5,), (None, 16), (None, 40, 7), (33, 17)], ids=str)
def test_no_row_reads_a_page_that_its_window_has_freed(windows):
    runs = (simulate(seed, seed % 7 < 2, 4 * (seed % 11 < 6), windows) for seed in range(24))
    seen = sum(runs, Counter())
    assert seen.keys() == {"mixed", "hits", "preemptions", "aborts"}


def test_a_prefix_is_evicted_from_its_end_and_only_when_no_blank_page_is_left():
    pool, keys = PagePool(3), [b"first", b"second"]
    pages = pool.allocate(2)
    pool.publish(pages, keys)
    pool.release(pages)
    for kept in (2, 1, 0):
        pool.allocate(1)
        assert pool.match(keys) == kept
        assert pool.find(keys[:kept]) == pages[:kept]


def test_equal_pages_after_different_prefixes_have_different_keys():
    page = list(range(PAGE_SIZE))
    assert page_key(page_key(b"", page), page) != page_key(page_key(b"", page[::-1]), page)


def test_queue_time_runs_from_arrival_to_admission():
    now = 100
    scheduler = Scheduler(
        Capacity(1, 20, 128, (PageGroup(8),)), prefix_caching=False, clock=lambda: now
    )
    for name in "abc":
        scheduler.add(SequenceRequest(name, (1, 2), 4))
    scheduler.plan()
    now += 3
    scheduler.abort("a")
    scheduler.abort("b")  # never admitted, so it is not counted
    scheduler.plan()
    counted = zip(QUEUE_BUCKETS_S, scheduler.queue_counts, strict=False)
    assert {bound: count for bound, count in counted if count} == {0.001: 1, 5: 1}
    assert scheduler.queue_seconds == 3


def order_of_ending(scheduler, device):
    steps = (scheduler.commit(device.run(plan)) for plan in iter(scheduler.plan, None))
    return [update.id for updates in steps for update in updates if update.finish_reason]


def test_a_prompt_without_room_is_matched_again_only_when_it_may_fit():
    scheduler = Scheduler(Capacity(4, 512, 512, (PageGroup(24),)), prefix_caching=True)
    device = ToyDevice(random.Random(0), hybrid=False)
    for name, tokens in (("short", 10), ("long", 30)):
        scheduler.add(SequenceRequest(name, [tokens % VOCAB] * 2 * PAGE_SIZE, tokens))
    scheduler.add(SequenceRequest("large", [1] * (23 * PAGE_SIZE + 1), 1))  # the whole pool
    pool = scheduler.cache.page_groups[0].pool
    with mock.patch.object(pool, "match", wraps=pool.match) as match:
        assert order_of_ending(scheduler, device) == ["short", "long", "large"]
    assert match.call_count == 4  # once for each admission, and once for the refusal


def test_a_prompt_without_room_needs_less_once_another_has_computed_its_prefix():
    scheduler = Scheduler(Capacity(4, 512, 512, (PageGroup(24),)), prefix_caching=True)
    device, prefix = ToyDevice(random.Random(0), hybrid=False), [1] * 10 * PAGE_SIZE
    for request in (
        SequenceRequest("other", [2] * (7 * PAGE_SIZE + 1), 5),
        SequenceRequest("long", prefix + [3] * 8 * PAGE_SIZE, 1),
        SequenceRequest("urgent", [*prefix, 4], 12, priority=-1),
    ):
        scheduler.add(request)
        scheduler.commit(device.run(scheduler.plan()))
    assert len(scheduler.waiting) == 1
    assert order_of_ending(scheduler, device) == ["other", "long", "urgent"]
