"""A hit on the host gives what a hit on the device gives, for every kind of cache."""

import random
import threading
from dataclasses import replace

import pytest
import torch

from moesaic.core.errors import StartupError
from moesaic.engine.engine import Engine
from moesaic.engine.loop import EngineLoop
from moesaic.runner import host_memory
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.drafters import keeping_logits, save_config
from tests.support.engines import (
    assert_no_late_compiles,
    generate,
    random_prompts,
    run_all,
    tiny_engine,
)
from tests.support.host_tier import SMALL_CACHE, TIER, disturb_copies, run_chats, wait_for_memory
from tests.support.server import wait_until
from tests.support.trained import save_trained, sentences
from tests.support.vision import TEXT_ONLY, picture, request_for, save_vision_checkpoint

NGRAMS = {"speculative_tokens": 3, "speculative_method": "ngram"}


def rank_with_tier(folder, device, **options):
    rank = tiny_engine(folder, device, **SMALL_CACHE | TIER | options).rank
    wait_for_memory(rank)
    return rank


def push_to_the_host(engine):
    """Run other texts, then leave nothing but junk on the device."""
    for prompt in random_prompts([100] * 6, engine.info.vocab_size, seed=1):
        generate(engine, [prompt], 1)
    for group in engine.scheduler.cache.page_groups:
        group.pool.forget()
    for pool in engine.rank.copies.copier.pools[: len(engine.scheduler.cache.page_groups)]:
        for part in pool.parts:
            part.fill_(0x41)  # finite in every type


def assert_a_host_hit_is_a_device_hit(rank, first, second):
    """Each takes an engine and runs a turn."""
    results = []
    for on_host in (False, True):
        engine = Engine(rank, adaptive_speculation=False)
        first(engine)
        if on_host:
            push_to_the_host(engine)
        results += second(engine)
        stats = engine.stats()
        assert stats.host_hit_tokens == results[0].cached_tokens * on_host
        assert stats.used_pages == stats.used_states == 0
        assert_no_late_compiles(engine)
    near, far = results
    assert far.cached_tokens == near.cached_tokens >= 48
    assert (far.token_ids, far.step_sizes) == (near.token_ids, near.step_sizes)
    assert torch.equal(torch.stack(far.logits), torch.stack(near.logits))
    return far


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"kv_cache_dtype": "fp8"}),
        ("gpt_oss", {}),
        ("deepseek_v32", {"kv_cache_dtype": "fp8"}),
        ("deepseek_v4", {}),
        ("nemotron_h", {"state_slots": 6}),
        ("glm5_next", {"state_slots": 6, "speculative_tokens": 3}),
        pytest.param("mistral", {}, marks=pytest.mark.slow),
        pytest.param("gemma4_small", {}, marks=pytest.mark.slow),
        pytest.param("glm_moe_dsa", {}, marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_next_turn_resumes_from_the_host(tmp_path, device_type, family, options):
    folder = save_tiny_checkpoint(family, tmp_path)
    rank = rank_with_tier(folder, device_type, enforce_eager=True, **options)
    [prompt] = random_prompts([110], rank.runner.model.spec.vocab_size)
    assert_a_host_hit_is_a_device_hit(
        rank,
        lambda engine: generate(engine, [prompt[:100]], 2),
        lambda engine: generate(engine, [prompt], 6),
    )


@pytest.mark.parametrize("options", [{"speculative_tokens": 3}, NGRAMS], ids=["mtp", "ngram"])
def test_as_many_drafts_are_accepted_after_a_hit_on_the_host(tmp_path, device_type, options):
    folder = save_trained("qwen3_5_moe", tmp_path)
    rank = rank_with_tier(folder, device_type, state_slots=6, enforce_eager=True, **options)
    [prompt] = sentences([98])
    result = assert_a_host_hit_is_a_device_hit(
        rank,
        lambda engine: generate(engine, [prompt[:97]], 2),
        lambda engine: generate(engine, [prompt], 24),
    )
    assert max(result.step_sizes) > 1


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_drafter_gives_the_same_logits_after_a_hit_on_the_host(tmp_path, method):
    """The hit ends a token before the prompt does, so EAGLE-3 needs the state kept for its page."""
    folder, seen = save_tiny_checkpoint("llama", tmp_path), []
    options = {"speculative_model": save_config(method, tmp_path / "own"), "load_format": "dummy"}
    [prompt] = random_prompts([97])

    def second(engine):
        results = generate(engine, [prompt], 6)
        seen.append(engine.rank.runner.drafter.kept[0].clone())
        return results

    with keeping_logits():
        rank = rank_with_tier(folder, "cpu", enforce_eager=True, **options)
        assert_a_host_hit_is_a_device_hit(
            rank, lambda engine: generate(engine, [prompt], 1), second
        )
    assert seen[0].any()
    assert torch.equal(*seen)


def test_an_image_on_the_host_is_not_encoded_again_nor_taken_for_another(tmp_path, device_type):
    save_vision_checkpoint("qwen2_5_vl", tmp_path)
    rank = rank_with_tier(tmp_path, device_type, enforce_eager=True, image_cache_tokens=1)
    own, other = (
        request_for(tmp_path, [[picture(60, 60, seed), "What is this? " * 3]], "0", 4, TEXT_ONLY)
        for seed in (0, 1)
    )
    engines = []

    def again(engine):
        engines.append(engine)
        return run_all(engine, [own])

    assert_a_host_hit_is_a_device_hit(rank, lambda engine: run_all(engine, [own]), again)
    assert engines[-1].stats().images_encoded == 1
    push_to_the_host(engines[-1])
    assert run_all(engines[-1], [other])[0].cached_tokens <= other.images[0].start


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    """A model with two page groups, and its chats' texts without any cache."""
    folder = save_tiny_checkpoint("smollm3", tmp_path_factory.mktemp("model"))
    plain = tiny_engine(folder, enforce_eager=True, max_num_seqs=8)
    return folder, run_chats(plain.rank, 0)[0]


def test_texts_stay_the_same_under_cancels_preemption_and_failures(
    windows, device_type, monkeypatch
):
    folder, expected = windows
    rank = rank_with_tier(folder, device_type)
    disturb_copies(1, monkeypatch.setattr)
    texts, stats = run_chats(rank, 0)
    assert texts == expected
    assert stats.used_pages == stats.copying == 0
    assert min(stats.host_hit_tokens, stats.failed_copies, stats.preemptions) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_moe", {"speculative_tokens": 2, "state_slots": 6}),
        ("gemma4", NGRAMS | {"max_num_batched_tokens": 96}),
    ],
    ids=["hybrid", "windows"],
)
def test_so_do_those_with_images_drafts_and_salts(tmp_path, monkeypatch, family, options):
    save_vision_checkpoint(family, tmp_path)
    chats = [[[picture(60, 60, n), "What is this? " * 3]] for n in range(6)]
    originals = [request_for(tmp_path, chat, "", 30, TEXT_ONLY) for chat in chats]
    plain = tiny_engine(tmp_path, enforce_eager=True)
    expected = [run_all(plain, [each])[0].token_ids for each in originals]
    rank = rank_with_tier(tmp_path, "cpu", enforce_eager=True, **options)
    disturb_copies(1, monkeypatch.setattr)
    engine, rng, texts = Engine(rank, adaptive_speculation=False), random.Random(0), {}
    scheduler, cancelled = engine.scheduler, set()
    while len(texts) < 60 or engine.has_work:
        if len(texts) < 60 and not scheduler.waiting:
            name, salt = f"{rng.randrange(6)} {len(texts)}", b"salt" * (rng.random() < 0.2)
            engine.add([replace(originals[int(name[0])], id=name, cache_salt=salt)])
            texts[name] = []
        for update in engine.step():
            texts[update.id] += update.token_ids
        if scheduler.copying and rng.random() < 0.05:
            cancelled.add(name := scheduler.copying[0].request.id)
            engine.abort([name])
    for name, text in texts.items():
        assert text == expected[int(name[0])][: len(text) if name in cancelled else None]
    stats = engine.stats()
    assert stats.used_pages == stats.used_states == stats.copying == 0
    assert min(stats.host_hit_tokens, stats.failed_copies, stats.preemptions, len(cancelled)) > 0


@pytest.mark.parametrize("pieces", [0, 5])
def test_memory_that_cannot_be_pinned_costs_only_hits(windows, monkeypatch, caplog, pieces):
    left = iter(range(pieces))

    def register(*_):
        if next(left, None) is None:
            raise OSError("no more")

    monkeypatch.setattr(host_memory, "PIECE_BYTES", 2**16)
    monkeypatch.setattr(host_memory, "_register", register)
    folder, expected = windows
    texts, stats = run_chats(rank_with_tier(folder, "cpu", enforce_eager=True), 0)
    assert texts == expected
    assert pieces * 2**15 <= stats.host_total_bytes <= pieces * 2**16
    assert "stays at 0.00 GiB on this rank: no more" in caplog.text


def test_an_idle_shard_is_ready_before_its_tier_and_reports_it_growing(windows, monkeypatch):
    may_pin = threading.Event()
    monkeypatch.setattr(host_memory, "_register", lambda *_: may_pin.wait())
    loop = EngineLoop(tiny_engine(windows[0], enforce_eager=True, **SMALL_CACHE | TIER))
    loop.start(print, print)
    assert loop.stats.host_total_bytes == 0 < loop.info.host_cache_tokens
    may_pin.set()
    wait_until(lambda: loop.stats.host_total_bytes > 0.99 * 2**30 * TIER["kv_offloading_size"])


def test_a_size_that_cannot_fit_is_refused_before_loading(windows):
    with pytest.raises(StartupError, match=r"--kv-offloading-size 100000 needs .* Lower it"):
        tiny_engine(windows[0], kv_offloading_size=100_000)
