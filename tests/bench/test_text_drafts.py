"""The benchmarks of text drafts and of the sampler, as far as a CPU can run them."""

from functools import partial

import torch

from benchmarks import bench_picking
from benchmarks.bench_text_drafts import answer, prompt_lookup, replay, report, suffix_decoding
from benchmarks.text_workloads import Chat, chats
from moesaic.core.step import MAX_DRAFTS
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import random_prompts, tiny_engine


def test_a_replay_takes_the_steps_that_the_engine_did(tmp_path):
    options = {"speculative_tokens": 4, "speculative_method": "ngram", "enforce_eager": True}
    folder = save_tiny_checkpoint("llama", tmp_path, vocab_size=24)
    engine = tiny_engine(folder, adaptive_speculation=False, max_num_seqs=4, **options)
    exchanges = answer(engine, [Chat("tiny", "")] * 4, random_prompts([5, 20, 40, 70], 24), 40)
    steps, _ = replay(exchanges, partial(suffix_decoding, most=4), salted=False)
    assert steps == sum(each.engine_steps for each in exchanges)
    assert steps < sum(len(each.reply) - 1 for each in exchanges)
    assert f"The engine{steps:24} steps" in list(report(exchanges))[-1]


def test_prompt_lookup_copies_from_the_latest_of_the_longest_matches():
    assert bytes(prompt_lookup(list(b"ab1 ab2 b3-ab"), 3)) == b"2 b"
    assert bytes(prompt_lookup(list(b"-abab"), 5)) == b"ababa"


def test_each_edit_holds_a_function():
    edits = [chat.text for chat in chats() if chat.workload == "edits"]
    for text in edits:
        compile(text.split("```")[1].removeprefix("python"), "edit", "exec")
    assert len(set(edits)) == 16


def test_the_searches_that_are_timed_find_nothing_or_everything():
    found = {}
    for name, launch in bench_picking.cells(torch.device("cpu"), 100, [(2, 40)]):
        launch()
        found[name] = launch.args[0].tolist()
    assert found["2 texts of 40, no match, a salt's replies full"] == [0, 0]
    assert found["2 texts of 40, all matches"] == [MAX_DRAFTS] * 2
