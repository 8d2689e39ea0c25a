"""A trained EAGLE-3 head is accepted just as in its trainer. Wrong wiring would only lower that."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

from moesaic.layers.eagle import Eagle
from scripts.train_eagle3 import DRAFTS, TARGET
from tests.support.drafters import speculators
from tests.support.engines import generate, tiny_engine
from tests.support.tools import ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """MOESAIC_TRAINED_HEAD may name what the script saved earlier."""
    if saved := os.environ.get("MOESAIC_TRAINED_HEAD"):
        return Path(saved)
    speculators()
    folder = tmp_path_factory.mktemp("head")
    run(sys.executable, "-m", "scripts.train_eagle3", folder, cwd=ROOT)
    return folder


def in_the_trainer(head):
    """Return each reply's rounds: how many drafts the trainer's model gets right in each."""
    replies = []
    for each in json.loads((head / "held_out.json").read_text()):
        rounds, anchor = [], 0
        while anchor + DRAFTS + 1 < len(each["reply"]):
            rounds.append(each["accepted"][anchor])
            anchor += 1 + rounds[-1]
        replies.append(rounds)
    return replies


def in_moesaic(head):
    held_out = json.loads((head / "held_out.json").read_text())
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 128, "kv_cache_tokens": 2048}
    engine = tiny_engine(TARGET, speculative_model=str(head), adaptive_speculation=False, **limits)
    longest = max(len(each["reply"]) for each in held_out)
    results, replies = generate(engine, [each["prompt"] for each in held_out], longest), []
    for each, result in zip(held_out, results, strict=True):
        assert result.token_ids[: len(each["reply"])] == each["reply"]
        rounds, anchor = [], 0
        while anchor + DRAFTS + 1 < len(each["reply"]):
            rounds.append(result.step_sizes[1 + len(rounds)] - 1)
            anchor += 1 + rounds[-1]
        replies.append(rounds)
    return replies


def by_position(name, replies):
    rounds = [count for each in replies for count in each]
    shares = [sum(count > n for count in rounds) / len(rounds) for n in range(DRAFTS)]
    listed = ", ".join(f"{share:.1%}" for share in shares)
    print(f"\n{name}: {listed} of {len(rounds)} rounds, {1 + sum(shares):.2f} tokens a round")
    return shares


def test_every_round_accepts_what_the_trainer_does(head):
    expected, actual = in_the_trainer(head), in_moesaic(head)
    shares = by_position("Moesaic", actual)
    assert shares == by_position("The trainer", expected)
    assert actual == expected
    assert shares[0] > 0.35


@pytest.mark.parametrize("fault", ["states not shifted", "each tap a layer late"])
def test_wrong_wiring_fails_that_check(head, tmp_path, fault):
    pairs = Eagle._pairs
    if "tap" in fault:
        head = shutil.copytree(head, tmp_path / "head")
        config = json.loads((head / "config.json").read_text())
        taps = [tap + 1 for tap in config["eagle_aux_hidden_state_layer_ids"]]
        config["eagle_aux_hidden_state_layer_ids"] = taps
        (head / "config.json").write_text(json.dumps(config))

    def unshifted(self, states, carried, inputs, back):
        return pairs(self, states, carried, inputs, 0)

    with mock.patch.object(Eagle, "_pairs", unshifted if "state" in fault else pairs):
        actual = by_position(f"With {fault}", in_moesaic(head))
    assert actual != by_position("The trainer", in_the_trainer(head))
