"""What drafts when nothing is asked for. The choice may cost no start, no context and no token."""

import logging
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from moesaic.checkpoint.config import config_for
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.engine.default_drafts import with_default_drafts
from moesaic.runner.footprint import GIB
from moesaic.runner.memory import plan_memory
from tests.support.checkpoints import save_hybrid, tiny_model
from tests.support.engines import assert_matches, generate, random_prompts, tiny_engine
from tests.support.plain_head import random_head
from tests.support.real_shapes import config_folder

DEFAULT = {"speculative_tokens": None, "max_num_seqs": 2, "enforce_eager": True}
DAMAGE = {
    "whole": (lambda head: head, "from the MTP head."),
    "absent": (lambda head: {}, "from text. Not from the MTP head: The checkpoint lacks its"),
    "partial": (lambda head: {k: v for k, v in head.items() if k != "fc.weight"}, "mtp.fc.weight"),
    "misshapen": (lambda head: head | {"fc.weight": torch.zeros(3, 3)}, "has the shape (3, 3)"),
    "integers": (lambda head: head | {"fc.weight": head["fc.weight"].int()}, "has the type I32"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_only_a_head_that_loads_is_used(tmp_path, caplog, damage):
    model, (change, said) = tiny_model("qwen3_5"), DAMAGE[damage]
    save_hybrid(model, change(random_head(model)), tmp_path)
    with caplog.at_level(logging.INFO, "moesaic"):
        engine = tiny_engine(tmp_path, **DEFAULT)
    [line] = [each for each in caplog.messages if each.startswith("Drafting up to 3 tokens")]
    assert said in line
    assert engine.rank.runner.model.spec.runs_draft == (damage == "whole")
    prompts = [each * 3 for each in random_prompts([4, 7])]
    assert_matches(model, prompts, generate(engine, prompts, 24))
    if damage == "whole":
        assert engine.stats().drafted[0] > 0
    else:
        with pytest.raises(StartupError):
            tiny_engine(tmp_path, **DEFAULT, speculative_method="mtp")


@pytest.mark.parametrize(("step", "drafts"), [(1, 0), (3, 0), (4, 1), (9, 3), (32, 15)])
def test_any_size_of_step_starts(tmp_path, step, drafts):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    options = DEFAULT | {"max_num_batched_tokens": step, "enforce_eager": step > 4}
    engine, prompts = tiny_engine(tmp_path, **options), [[5, 6, 7] * 3, [9]]
    assert engine.rank.memory.capacity.drafts_that_fit(1) == drafts
    assert_matches(model, prompts, generate(engine, prompts, 12))
    if not drafts:
        with pytest.raises(StartupError, match="Drafts need steps of 4 tokens"):
            tiny_engine(tmp_path, **options, speculative_method="ngram")


def choose(model, gib, peer=lambda topic: "", **options):
    """Return the method and both plans for a real config. `peer` gives another rank's obstacle."""
    settings = Settings(model=model, language_model_only=True, **options)
    spec = config_for(settings, config_folder(model))
    plan = partial(plan_memory, dtype=torch.bfloat16, budget=int(gib * GIB), on_gpu=True)
    topology = SimpleNamespace(
        layout=settings.layout,
        world=SimpleNamespace(rank=0),
        share=lambda topic, value: [value, peer(topic)],
    )
    plain = plan(spec, settings)
    spec, memory = with_default_drafts(spec, plain, settings, plan, None, topology)
    method = "mtp" if spec.runs_draft else "ngram" if memory.capacity.max_drafts else None
    return method, memory, plain


@pytest.mark.parametrize(
    ("model", "budgets", "methods"),
    [
        ("qwen3.5-35b-a3b", (71, 76, 82, 125), {None, "ngram", "mtp"}),
        ("llama-3.1-8b", (22, 30, 72), {None, "ngram"}),
    ],
)
def test_memory_decides_and_a_whole_context_stays(model, budgets, methods):
    chosen = []
    for gib in budgets:
        for context in (None, 8192):
            method, memory, plain = choose(model, gib, max_model_len=context)
            share = 1 if plain.capacity.max_model_len in (8192, 131_072, 262_144) else 0.9
            assert memory.capacity.max_model_len >= share * plain.capacity.max_model_len
            assert memory.capacity.cache_tokens >= 0.75 * plain.capacity.cache_tokens
            assert sum(memory.parts.values()) <= memory.budget
            chosen.append(method)
    assert set(chosen) == methods
    assert chosen[-2] == chosen[-1] == min(methods - {None})
    assert memory.capacity.max_sequences == memory.capacity.max_drafting == 256


def test_a_context_that_is_cut_anyway_gives_a_little_for_drafts():
    method, memory, plain = choose("gemma-3", 71)
    assert method == "ngram"
    longest = plain.capacity.max_model_len
    assert 0.9 * longest < memory.capacity.max_model_len < longest
    assert choose("gemma-3", 71, max_model_len=longest)[1].capacity.max_model_len == longest
    assert choose("qwen3.5-35b-a3b", 71)[0] is None  # where they would take more


def test_one_rank_that_cannot_use_the_head_decides_for_all(caplog):
    with caplog.at_level(logging.INFO, "moesaic"):
        method, *_ = choose("qwen3.5-35b-a3b", 125, lambda topic: "No room." * ("mtp" in topic))
    assert method == "ngram"
    assert "Not from the MTP head: No room." in caplog.text


@pytest.mark.parametrize(
    ("asked", "drafter", "chooses"),
    [
        ({}, None, True),
        ({"speculative_tokens": 0}, None, False),
        ({"speculative_tokens": 0, "speculative_method": "mtp"}, None, False),
        ({"speculative_tokens": 15}, "mtp", False),
        ({"speculative_method": "Suffix"}, "ngram", False),
    ],
)
def test_what_the_flags_ask_for(asked, drafter, chooses):
    settings = Settings.parse({"model": "m"} | asked)
    assert (settings.asked_drafter, settings.drafts_by_default) == (drafter, chooses)
