"""Every process of a deployment holds the files that it began with, or does not start."""

import re
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from moesaic.checkpoint.files import INDEX_FILE, TEXT_FILES
from moesaic.checkpoint.revision import pin_model, same_files
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.engine import startup
from moesaic.engine.engine import Engine
from moesaic.router.metrics.ledger import Ledger
from moesaic.router.router import Router
from tests.support.engines import generate
from tests.support.ranks import RankError, start_ranks
from tests.support.swaps import PROMPT, exchange, save_model
from tests.support.vision import save_vision_checkpoint

WEIGHTS, TEMPLATE = "model.safetensors", "chat_template.jinja"
SHARED = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")


@pytest.fixture
def folder(tmp_path):
    return save_model(tmp_path / "served")


@pytest.fixture
def other(tmp_path):
    return save_model(tmp_path / "other", other=True)


def pinned(folder):
    options = {"device": "cpu", "enforce_eager": True, "kv_cache_tokens": 512}
    return pin_model(Settings(model=str(folder), **options))


def answer(settings):
    engine = Engine.load(settings)
    return generate(engine, [PROMPT], 8)[0].token_ids, engine.info.revision


def start_router(settings, folder):
    with same_files(settings, folder):
        return Router(settings, folder, Ledger().record)


@pytest.mark.parametrize("name", [*SHARED, WEIGHTS, TEMPLATE])
def test_one_other_file_stops_each_process_that_would_read_it(folder, other, name):
    before = answer(settings := pinned(folder))
    exchange(folder / name, other / name)
    refusal = partial(pytest.raises, StartupError, match=f"differs in {re.escape(name)}\\. Put")
    if name == TEMPLATE:
        assert answer(settings) == before
    else:
        with refusal():
            answer(settings)
    if name == WEIGHTS:
        start_router(settings, folder)
    else:
        with refusal():
            start_router(settings, folder)
    exchange(folder / name, other / name)
    assert answer(settings) == before


def test_a_file_that_comes_or_goes_is_a_change_but_a_copy_is_none(folder, tmp_path):
    before = answer(settings := pinned(folder))
    shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    exchange(folder, tmp_path / "copy")
    (folder / "eval_results.json").write_text("{}")
    assert answer(settings) == before
    (folder / "generation_config.json").rename(folder / "special_tokens_map.json")
    with pytest.raises(StartupError, match=r"generation_config\.json, special_tokens_map\.json"):
        answer(settings)


def test_a_link_that_is_turned_leads_to_another_model(folder, other, tmp_path):
    (link := tmp_path / "current").symlink_to(folder)
    settings = pinned(link)
    link.unlink()
    link.symlink_to(other)
    with pytest.raises(StartupError, match="no longer holds the model"):
        answer(settings)


def test_without_pinned_weights_a_template_tells_models_apart(folder, other):
    (folder / WEIGHTS).unlink()
    settings = pinned(folder)
    for name in (WEIGHTS, TEMPLATE):
        shutil.copy(other / name, folder)
    with pytest.raises(StartupError, match=f"differs in {TEMPLATE}"):
        answer(settings)


@pytest.mark.parametrize(
    "step", ["count_real_tokens", "memory_budget", "Checkpoint", "load_weights"]
)
def test_a_swap_in_the_middle_of_a_ranks_start_stops_it(folder, other, step):
    settings, real = pinned(folder), getattr(startup, step)

    def swap_first(*arguments):
        exchange(folder, other)
        return real(*arguments)

    with (
        mock.patch.object(startup, step, swap_first),
        pytest.raises(StartupError, match=r"changed while it was being read|no longer holds"),
    ):
        answer(settings)


def _second_rank_finds(other, index):
    if index:
        startup.locate_target = lambda settings: (settings, other)


def test_the_ranks_of_a_group_compare_their_weights(folder, other):
    for name in SHARED:
        shutil.copy(folder / name, other)
    with (
        pytest.raises(RankError, match="Ranks 0 and 1 found different models"),
        start_ranks(folder, "tp2", set_up=partial(_second_rank_finds, other)),
    ):
        pass


def test_every_file_that_a_process_looks_for_is_pinned(tmp_path):
    save_vision_checkpoint("qwen3_5", tmp_path)
    settings, sought = pinned(tmp_path), set()

    def noting(method):
        def noted(path, *arguments, **options):
            if path.is_relative_to(tmp_path) and path.suffix:
                sought.add(path)
            return method(path, *arguments, **options)

        return noted

    with mock.patch.multiple(Path, exists=noting(Path.exists), open=noting(Path.open)):
        Router(settings, tmp_path, Ledger().record)
        Engine.load(settings)
    assert tmp_path / "processor_config.json" in sought
    unpinned = {path.name for path in sought if not any(map(path.match, TEXT_FILES))}
    only_for_errors = {"adapter_config.json", "tokenizer.model", "vocab.json"}
    assert unpinned - only_for_errors == {WEIGHTS, INDEX_FILE}
