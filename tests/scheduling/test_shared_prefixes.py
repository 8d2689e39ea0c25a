import random
from itertools import combinations, count, takewhile

import pytest

from moesaic.core.step import PAGE_SIZE, SHARED_LEVELS
from moesaic.scheduling import shared_prefixes
from moesaic.scheduling.shared_prefixes import SharedPrefixes

_numbers = count()


def pages(number):
    return [next(_numbers) * 7919 % 1_000_003 for _ in range(number)]


def common_pages(tables):
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*tables, strict=False))
    return tuple(column[0] for column in columns)


def found(finder, tables):
    return [(sorted(slots), length // PAGE_SIZE) for slots, length in finder.find(tables)]


def saving(prefixes):
    """Count the pages that are not read again, or return -1 if the prefixes are too deep."""
    total = 0
    for slots, length in prefixes:
        around = [other for wider, other in prefixes if set(wider) > set(slots)]
        if len(around) >= SHARED_LEVELS:
            return -1
        total += (len(slots) - 1) * (length - max(around, default=0))
    return total


def most_saving(tables):
    """Try every choice among the prefixes that any two sequences have."""
    stems = {common_pages(pair) for pair in combinations(tables.values(), 2)} - {()}
    prefixes = [
        ([slot for slot, own in tables.items() if tuple(own[: len(stem)]) == stem], len(stem))
        for stem in stems
    ]
    sizes = range(len(prefixes) + 1)
    return max(saving(choice) for size in sizes for choice in combinations(prefixes, size))


@pytest.mark.parametrize("seed", range(12))
def test_as_sequences_come_and_go_the_prefixes_are_true_and_save_the_most(seed, monkeypatch):
    monkeypatch.setattr(shared_prefixes, "LEAST_SAVING", 1)
    monkeypatch.setattr(shared_prefixes, "_LEAST_PAGES", 1)
    rng, finder, tables = random.Random(seed), SharedPrefixes(), {}
    for _ in range(40):
        for slot in rng.sample(range(8), rng.randint(0, 2)):
            tables.pop(slot, None)
            if rng.random() < 0.8:
                hit = rng.choice([[], *tables.values()])[:-1][:100]
                tables[slot] = hit[: rng.randint(len(hit) // 2, len(hit))] + pages(
                    rng.randint(1, 20)
                )
        for own in tables.values():
            own += pages(rng.random() < 0.2)
        prefixes = found(finder, tables)
        for n, (slots, length) in enumerate(prefixes):
            assert len(common_pages([tables[slot] for slot in slots])) == length
            assert not any(set(later) > set(slots) for later, _ in prefixes[n:])
        assert saving(prefixes) == most_saving(tables)


def test_of_three_levels_the_two_that_save_most_are_taken():
    def batch(system, document, question):
        tables, start = [], pages(system)
        for stem in (start + pages(document) for _ in range(2)):
            for prompt in (stem + pages(question) for _ in range(2)):
                tables += [prompt + pages(1) for _ in range(2)]
        return sorted(length for _, length in found(SharedPrefixes(), dict(enumerate(tables))))

    assert batch(500, 500, 20) == [500, 1000, 1000]
    assert batch(20, 500, 500) == [520, 520, 1020, 1020, 1020, 1020]
    assert batch(500, 20, 500) == [500, 1020, 1020, 1020, 1020]


def test_a_small_saving_is_not_worth_the_launches():
    def shares(sequences, length):
        stem = pages(length)
        return bool(SharedPrefixes().find({n: stem + pages(1) for n in range(sequences)}))

    assert shares(2, 512)
    assert shares(64, 16)
    assert not shares(2, 511)
    assert not shares(256, 15)


def test_a_step_with_the_same_sequences_reads_no_page():
    stem, finder = pages(1024), SharedPrefixes()
    tables = {slot: stem + pages(1) for slot in range(3)}
    first = finder.find(tables)
    for own in tables.values():
        own.clear()
    assert finder.find(dict(tables)) is first
    del tables[1]  # nor does one that leaves
    assert found(finder, tables) == [([0, 2], 1024)]


def test_a_thousand_prefixes_within_each_other_are_no_deep_search():
    text = pages(16_000)
    tables = {slot: text[: 16 * (slot + 1)] + pages(1) for slot in range(1000)}
    prefixes = found(SharedPrefixes(), tables)
    # The best two cut the triangle of all reads at its thirds, which saves two thirds of it.
    assert saving(prefixes) > 0.66 * sum(map(len, tables.values()))
