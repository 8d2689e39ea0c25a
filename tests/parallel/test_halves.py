"""Decode steps in two halves: their order, and every family's results."""

from dataclasses import fields
from unittest import mock

import pytest

from moesaic.core.sequence import SequenceRequest
from moesaic.core.step import halves_of
from moesaic.engine.engine import Engine
from moesaic.layers import decoder
from moesaic.layers.context import StepContext
from moesaic.layers.pacing import Trip, run_in_turns
from moesaic.parallel.dispatch import LocalDispatcher
from tests.models.test_families import Tiny, prompts_of, tossed
from tests.rl.test_routed_experts import FLAG, assert_routed
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import (
    GREEDY,
    assert_no_late_compiles,
    random_prompts,
    run_all,
    tiny_engine,
)
from tests.support.family import tiny_families

HALVED = {"enable_dbo": True, "dbo_decode_token_threshold": 16}
# Between them, they have every kind of layer that stands beside experts.
FAMILIES = """deepseek_v3 deepseek_v32 deepseek_v4 gemma4_moe glm_moe_dsa glm5_next
    gpt_oss minimax_m2 nemotron_h_latent qwen3_5_moe qwen3_vl_moe"""
QUICK = {("glm_moe_dsa", True)}


@pytest.mark.parametrize("overlaps", [True, False])
def test_one_half_works_during_each_of_the_others_trips(overlaps):
    events = []

    def paced(name):
        for number in range(2):
            events.append(name)

            def exchange(meanwhile, number=number):
                events.append(f"<{name}")
                if overlaps:
                    meanwhile()
                events.append(f"{name}>")
                return name, number

            assert (yield Trip(exchange)) == (name, number)
        events.append(name)

    run_in_turns(paced("a"), paced("b"))
    beside, after = "a <a b a> <b a b> <a b a> <b a b> b", "a <a a> b <b b> a <a a> b <b b> a b"
    assert " ".join(events) == (beside if overlaps else after)


def test_halves_cover_the_rows_and_start_aligned():
    for rows in range(16, 257):
        first, second = halves_of(rows)
        assert (first.start, first.stop % 8, second.start, second.stop) == (0, 0, first.stop, rows)
        assert rows / 2 <= first.stop < min(rows / 2 + 8, rows)


def test_what_a_context_holds_by_token_is_cut():
    """A new field that has a row for each token must be cut in `run_in_halves`."""
    cut = {"shape", "inputs", "dispatcher", "first_token", "layer_inputs", "taps"}
    whole = {"caches", "shard", "graph_break", "twin"}
    not_in_decodes = {"last_tokens", "image_features"}
    assert {field.name for field in fields(StepContext)} == cut | whole | not_in_decodes


def cases():
    for name in FAMILIES.split():
        for drafts in (False, True):
            marks = () if (name, drafts) in QUICK else pytest.mark.slow
            yield pytest.param(name, drafts, marks=marks)


@pytest.mark.parametrize(("family", "drafts"), list(cases()))
def test_halves_give_transformers_logits_and_the_same_drafts(tmp_path, device_type, family, drafts):
    tiny = Tiny(tiny_families()[family], tmp_path)
    streams = 9 if drafts else 19
    limits = {"max_num_seqs": streams, "max_num_batched_tokens": 40, "kv_cache_tokens": 2048}
    # With two drafts, the cut falls within a sequence's rows.
    settings = tiny.settings(drafts) | limits | {"speculative_tokens": 2 * drafts}
    requests = tossed(prompts_of([30 + 7 * n % 11 for n in range(streams)]), 30)
    with (
        mock.patch.object(LocalDispatcher, "twin", lambda self: self),
        mock.patch.object(decoder, "run_in_halves", wraps=decoder.run_in_halves) as halved,
    ):
        ranks = [tiny_engine(tmp_path, device_type, **settings, **HALVED).rank]
    stays_whole = drafts and ranks[0].runner.caches.recurrent
    assert halved.called != bool(stays_whole)
    if drafts:
        ranks.append(tiny_engine(tmp_path, device_type, enforce_eager=True, **settings).rank)
    results = []
    for rank in ranks:
        engine = Engine(rank, adaptive_speculation=False)
        with mock.patch.object(rank.runner, "launch", wraps=rank.runner.launch) as launch:
            results.append(run_all(engine, requests))
        if rank is ranks[0]:
            shapes = [call.args[1] for call in launch.call_args_list]
            assert stays_whole or sum(bool(rank.runner.twin_for(each)) for each in shapes) > 5
            assert_no_late_compiles(engine)
    tiny.assert_logits(requests, results[0])
    assert [each.step_sizes for each in results[0]] == [each.step_sizes for each in results[-1]]


def test_each_half_records_its_own_routed_experts(tmp_path):
    folder, prompts = save_tiny_checkpoint("qwen3_moe", tmp_path), random_prompts([1] * 16)
    limits = {"max_num_seqs": 16, "max_num_batched_tokens": 16}
    with mock.patch.object(LocalDispatcher, "twin", lambda self: self):
        engine = tiny_engine(folder, **limits, **FLAG, **HALVED)
    engine.add(
        [SequenceRequest(str(n), x, 3, GREEDY, experts_from=0) for n, x in enumerate(prompts)]
    )
    texts, records = [list(each) for each in prompts], [b""] * len(prompts)
    while engine.has_work:
        for update in engine.step():
            texts[int(update.id)] += update.token_ids
            records[int(update.id)] += update.routed_experts
    for tokens, own in zip(texts, records, strict=True):
        assert_routed(tiny_model("qwen3_moe"), tokens, engine.info.routed.as_npy(own))


def test_it_is_said_when_halves_cannot_run(tmp_path, caplog):
    folder = save_tiny_checkpoint("granitemoe", tmp_path)
    engine = tiny_engine(folder, max_num_seqs=1, max_num_batched_tokens=8, **HALVED)
    assert engine.rank.runner.halves is None
    assert "--enable-dbo has no effect" in caplog.text
