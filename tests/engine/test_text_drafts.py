"""Text drafts from earlier replies. How many tokens each step gives is what a client can see."""

from itertools import count
from unittest import mock

import pytest

from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.engine.engine import Engine
from moesaic.runner import text_drafter
from moesaic.scheduling import scheduler
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import assert_no_late_compiles, generate, tiny_engine

LENGTH = 24
SLOW = [1] * LENGTH  # a reply that is all noise has nothing to draft from
SALTS = (f"salt {number}".encode() for number in count())


@pytest.fixture(scope="module")
def rank(device_type, tmp_path_factory):
    folder = save_tiny_checkpoint("llama", tmp_path_factory.mktemp("model"))
    options = {"speculative_tokens": 7, "speculative_method": "ngram", "max_num_seqs": 2}
    return tiny_engine(folder, device_type, max_num_batched_tokens=32, **options).rank


@pytest.fixture
def engine(rank):
    yield (engine := Engine(rank, adaptive_speculation=False))
    assert_no_late_compiles(engine)


def noise(seed):
    return SamplingParams(temperature=100, seed=seed)


def reply(engine, salt, seed=0):
    [result] = generate(engine, [[1, 2, 3]], LENGTH, noise(seed), cache_salt=salt)
    return result


def is_fast(result):
    return len(result.step_sizes) < LENGTH / 2


def test_a_reply_speeds_up_only_those_with_its_salt(engine):
    salt = next(SALTS)
    first, again = reply(engine, salt), reply(engine, salt)
    assert first.step_sizes == SLOW
    assert is_fast(again)
    # These get the very slot and pages that held it, and the same text.
    for other in (next(SALTS), b"", b"", salt + b"\0"):
        result = reply(engine, other)
        assert (result.token_ids, result.step_sizes) == (first.token_ids, SLOW)
    assert again.token_ids == first.token_ids


def test_rows_without_a_guess_are_not_counted_as_drafts(engine):
    text, stats = [1, 2, 3, *reply(engine, b"").token_ids], engine.stats()
    assert stats.step_tokens > 7 * LENGTH
    repeats = len(text) - len(set(text))  # a lone match of one token gives four drafts
    assert stats.drafted == (repeats,) * 4 + (0,) * 3
    assert repeats > 0


def test_neighbours_in_a_step_keep_to_their_own_salts(engine):
    salt, sizes = next(SALTS), {"own": [], "other": []}
    reply(engine, salt)
    salts = {"own": salt, "other": next(SALTS)}
    lengths = {"own": LENGTH // 2, "other": LENGTH}  # so that a reply is kept while it runs
    engine.add(
        [SequenceRequest(n, [1, 2, 3], lengths[n], noise(0), cache_salt=salts[n]) for n in sizes]
    )
    while engine.has_work:
        for update in engine.step():
            sizes[update.id].append(len(update.token_ids))
    assert max(sizes["own"]) > 1
    assert sizes["other"] == SLOW


def test_an_earlier_prompt_is_never_kept(engine):
    text, salt = reply(engine, b"").token_ids, next(SALTS)
    generate(engine, [text], 1, cache_salt=salt)
    assert reply(engine, salt).step_sizes == SLOW


def test_a_reply_that_was_cut_off_counts_too(engine):
    """The router aborts a sequence at a stop string."""
    salt = next(SALTS)
    engine.add([SequenceRequest("cut", [1, 2, 3], 99, noise(0), cache_salt=salt)])
    for _ in range(LENGTH + 1):
        engine.step()
    engine.abort(["cut"])
    assert is_fast(reply(engine, salt))


def test_a_salt_that_takes_anothers_room_sees_nothing_of_it(engine):
    rings = engine.rank.runner.drafter._rings
    rings.clear()
    old, used, new = next(SALTS), next(SALTS), next(SALTS)
    with mock.patch.object(text_drafter, "MAX_SALTS", 2):
        for salt in (used, old, used):
            reply(engine, salt)
        generate(engine, [[9]], 1, cache_salt=new)  # which overwrites only two of its tokens
        assert reply(engine, new).step_sizes == SLOW
        assert is_fast(reply(engine, used))
        assert reply(engine, old).step_sizes == SLOW
    assert len(rings) == 2


def test_a_salts_newest_replies_overwrite_its_oldest(engine):
    engine.rank.runner.drafter._rings.clear()
    salt, neighbour, room = next(SALTS), next(SALTS), 2 * LENGTH + 5
    with (
        mock.patch.object(text_drafter, "_RING", room + 1),
        mock.patch.object(scheduler, "MAX_REPLY_TOKENS", room),
    ):
        reply(engine, salt, seed=0)
        reply(engine, neighbour, seed=9)
        reply(engine, salt, seed=1)
        reply(engine, salt, seed=2)
        assert is_fast(reply(engine, salt, seed=1))
        assert reply(engine, salt, seed=0).step_sizes == SLOW
        generate(engine, [[9]], room + 3, noise(3), cache_salt=salt)
        assert is_fast(reply(engine, neighbour, seed=9))
    engine.rank.runner.drafter._rings.clear()
