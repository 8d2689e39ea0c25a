"""A rank's page, gathered from a shard of any size, is its own cut of the whole page."""

import random
from itertools import product

import numpy as np
import pytest

from moesaic.core.layout import Layout
from moesaic.models.spec import Part
from moesaic.runner.page_layout import Heads, Piece, gather


def cut(whole, tp, rank):
    """`whole` has an array of (rows, heads, bytes) for each run of each piece."""

    def own(run):
        repeated = run.repeat(max(tp // run.shape[1], 1), axis=1)
        return np.split(repeated, tp, axis=1)[rank].reshape(len(run), -1)

    return np.concatenate([np.hstack(list(map(own, runs))).ravel() for runs in whole])


@pytest.mark.parametrize("seed", range(8))
def test_any_two_sizes(seed):
    rng, values = random.Random(seed), np.random.default_rng(seed)

    def heads():
        return Heads(rng.choice([1, 2, 4, 8, 16]), rng.choice([4, 6, 16]))

    pieces = [
        Piece(rng.randint(1, 3), tuple(heads() for _ in range(rng.randint(1, 3))))
        for _ in range(rng.randint(1, 3))
    ]
    whole = [[values.integers(0, 2**30, (rows, *run)) for run in runs] for rows, runs in pieces]
    for ours, theirs in product([1, 2, 8], repeat=2):
        for rank in range(ours):
            plan = gather(pieces, Part(layout=Layout(ours), rank=rank), theirs)
            read = np.concatenate([cut(whole, theirs, each) for each in plan.ranks])
            assert len(read) == len(plan.ranks) * plan.page_bytes
            if plan.units is not None:
                read = read.reshape(-1, plan.unit)[plan.units].ravel()
            assert read.tolist() == cut(whole, ours, rank).tolist()
            assert len(plan.ranks) <= max(theirs // ours, 1)
