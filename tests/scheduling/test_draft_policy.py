"""The policy against simulated costs. No clock is read."""

import random
from collections import Counter

import pytest

from moesaic.core.step import REJECTED, Capacity, DecodeRow, PageGroup, StepPlan
from moesaic.scheduling.draft_policy import TRIAL_PERIOD, DraftPolicy

CAPACITY = Capacity(256, 2048, 2048, (PageGroup(1),), max_drafts=4, verify_limit=256)


def seconds(sequences, drafts):
    """Rows are free until arithmetic takes over, and a draft costs a tenth of a step."""
    return max(1, sequences * (1 + drafts) / 48) + drafts / 10


def speed(sequences, drafts, chance):
    return sum(chance**n for n in range(1 + drafts)) / seconds(sequences, drafts)


def run(shards, steps, first_step=0, slowness=1):
    """`shards` has (policy, sequences, chance). Return the first's speed, and the lengths used."""
    rng, used = random.Random(0), Counter()
    for step in range(first_step, first_step + steps):
        drafts = min(policy.vote(sequences, step) for policy, sequences, _ in shards)
        used[drafts] += 1
        taken = max(seconds(sequences, drafts) for _, sequences, _ in shards)
        taken *= slowness
        taken *= rng.uniform(0.98, 1.02) * (20 if rng.random() < 0.01 else 1)  # noise, and stalls
        for policy, sequences, chance in shards:
            tokens = []
            for _ in range(sequences):
                kept = next((n for n in range(drafts) if rng.random() >= chance), drafts)
                tokens += [1] * (1 + kept) + [REJECTED] * (drafts - kept)
            policy.note(StepPlan(decodes=(DecodeRow(0),) * sequences, drafts=drafts), tokens, taken)
    _, sequences, chance = shards[0]
    time = {drafts: count * seconds(sequences, drafts) for drafts, count in used.items()}
    return sum(speed(sequences, k, chance) * time[k] for k in used) / sum(time.values()), used


def adaptive():
    return DraftPolicy(CAPACITY, adaptive=True)


@pytest.mark.parametrize("sequences", [1, 8, 20, 50, 128, 200])
@pytest.mark.parametrize("chance", [0, 0.3, 0.6, 0.9])
def test_it_comes_near_the_best_length_and_never_far_under_no_drafts(sequences, chance):
    actual, _ = run([(adaptive(), sequences, chance)], 6 * TRIAL_PERIOD)
    assert actual > 0.93 * max(speed(sequences, k, chance) for k in range(5))
    assert actual > 0.99 * speed(sequences, 0, chance)


def test_it_stops_and_starts_again_as_the_text_changes():
    policy = adaptive()
    for phase, (chance, favourites) in enumerate([(0.9, {3, 4}), (0, {0}), (0.9, {3, 4})]):
        _, used = run([(policy, 4, chance)], 1024, 1024 * phase)
        assert used.most_common(1)[0][0] in favourites


def test_times_from_longer_contexts_do_not_keep_it_drafting():
    policy = adaptive()
    run([(policy, 4, 0.9)], 2048, slowness=3)
    assert run([(policy, 4, 0)], 2048, 2048)[0] > 0.96


def test_drafts_leave_half_of_a_small_step_to_prompts():
    capacity = Capacity(256, 256, 2048, (PageGroup(1),), max_drafts=3)
    assert [capacity.drafts_that_fit(n) for n in (32, 33, 64, 65)] == [3, 2, 1, 0]
    assert capacity.max_rows == 256


def test_a_loaded_shard_stops_its_peers_and_an_idle_one_does_not():
    assert run([(adaptive(), 2, 0.9), (adaptive(), 100, 0.5)], 600)[1][0] > 590
    assert run([(adaptive(), 2, 0.9), (adaptive(), 0, 0)], 600)[1].most_common(1)[0][0] >= 3


def test_a_fixed_length_is_cut_only_to_fit_a_graph():
    policy = DraftPolicy(CAPACITY, adaptive=False)
    assert [policy.vote(n, 0) for n in (1, 51, 52, 64, 128, 129)] == [4, 4, 3, 3, 1, 0]
