"""Images on real rank processes, with graphs and drafts. Rules 4 and 5."""

from unittest import mock

import pytest
import torch

from moesaic.engine.engine import Engine
from tests.support.engines import run_all, tiny_engine
from tests.support.plain_head import random_head, run_head
from tests.support.rank_jobs import plan_ahead, run_requests
from tests.support.ranks import start_ranks
from tests.support.vision import (
    TEXT_ONLY,
    five_turns,
    picture,
    request_for,
    save_vision_checkpoint,
    transformers_forward,
    transformers_inputs,
)

LIMITS = {"max_num_batched_tokens": 72, "max_num_seqs": 4, "kv_cache_tokens": 2048}


def chat_and_keep_drafts(rank, requests):
    """Return each turn's result, the logits of each of its draft passes, and the statistics."""
    engine, runner, turns = Engine(rank, adaptive_speculation=False), rank.runner, []
    run = runner._run

    def keep_drafts(work, *rest):
        run(work, *rest)
        if work == runner.drafter.propose:
            passes.append(runner._logits[0].to("cpu", copy=True))

    for request in requests:
        passes = []
        with mock.patch.object(runner, "_run", keep_drafts):
            [result] = run_all(engine, [request])
        turns.append((result.token_ids, torch.stack(passes), result.cached_tokens))
    return turns, engine.stats()


def plain_first_draft(model, inputs, token):
    """The head on transformers' hidden states, merged embeddings and positions."""
    seen, text = {}, model.model.language_model
    hook = text.register_forward_hook(
        lambda _, __, options, out: seen.update(options, hidden=out.last_hidden_state),
        with_kwargs=True,
    )
    transformers_forward(model, inputs, [token, 0])
    hook.remove()
    pairs = seen["hidden"][:, :-1], seen["inputs_embeds"][:, 1:], seen["position_ids"][-3:, 0, 1:]
    with torch.no_grad():
        return model.lm_head(run_head(model, random_head(model), *pairs)[0, -1])


def test_drafts_after_replays_are_those_after_eager_runs(tmp_path, device_type):
    model, chats = save_vision_checkpoint("qwen3_5_moe", tmp_path), five_turns()
    requests = [request_for(tmp_path, chat, "0", 5, TEXT_ONLY) for chat in chats]
    runs = []
    for eager in (False, True):
        options = LIMITS | {"speculative_tokens": 3, "enforce_eager": eager}
        with start_ranks(tmp_path, "tp2", device_type, **options) as ranks:
            [(turns, stats)] = ranks.on_leaders(chat_and_keep_drafts, [requests])
        assert (stats.eager_steps > 0, stats.piecewise_steps > 0) == (eager, not eager)
        assert stats.images_encoded == len(requests[-1].images)
        assert stats.drafted[2] > 0
        runs.append(turns)
    for chat, (tokens, drafts, cached), eager in zip(chats, *runs, strict=True):
        assert (tokens, cached) == (eager[0], eager[2])
        torch.testing.assert_close(drafts, eager[1], atol=1e-3, rtol=0)
        expected = plain_first_draft(model, transformers_inputs(tmp_path, chat), tokens[0])
        torch.testing.assert_close(drafts[0], expected, atol=1e-3, rtol=0)
    assert cached > requests[0].images[-1].end


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen2_5_vl", "tp2xdp2"),
        ("idefics3", "tp4"),
        pytest.param("qwen3_vl_moe", "tp2xdp2+ep", marks=pytest.mark.slow),
        pytest.param("gemma3", "tp2", marks=pytest.mark.slow),
        pytest.param("gemma4", "tp2xdp2+ep", marks=pytest.mark.slow),
        ("qwen3_5_moe", "dp2"),
        ("qwen3_5_moe", "tp2xdp2+ep"),
    ],
)
def test_every_layout_gives_a_single_ranks_tokens(tmp_path, family, layout):
    """While one shard spends steps on a large image alone, the other has small ones, or text."""
    save_vision_checkpoint(family, tmp_path)
    chats = [[[picture(120, 100)]], [["Hi", picture(20, 30), picture(33, 9)]], [["Only text"]]]
    large, small, text = (request_for(tmp_path, chat, str(n)) for n, chat in enumerate(chats))
    scripts = [[[large], [], [text]] + [[]] * 40, [[text], [small], []] + [[]] * 40]
    with start_ranks(tmp_path, layout, set_up=plan_ahead, **LIMITS) as ranks:
        scripts = scripts[: ranks.layout.dp]
        results = ranks.on_leaders(run_requests, scripts)
    alone = tiny_engine(tmp_path, enforce_eager=True).rank
    for script, (tokens, _) in zip(scripts, results, strict=True):
        assert tokens == run_requests(alone, script)[0]
