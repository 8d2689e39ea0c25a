"""The indexer over pooled keys. The references stand against transformers in the engine's tests."""

from itertools import count

import pytest
import torch
import torch.nn.functional as F

from moesaic.core.step import (
    PAGE_SIZE,
    Capacity,
    DecodeRow,
    GraphMode,
    PageGrant,
    PageGroup,
    PrefillRow,
    StepPlan,
    StepShape,
)
from moesaic.kernels.pool_inputs import Pools, PoolWeights
from moesaic.kernels.reference import pools as reference
from moesaic.kernels.triton import pools
from tests.support.steps import assert_near, filled_step

DRAFTS, SLOTS, PAGES, HEADS = 3, 4, 3, 5
# Each step's chunks of the sequences that still have a prompt, and how many drafts the others keep.
STEPS = [({0: 1, 1: 3, 2: 13, 3: 2}, 0), ({2: 10, 3: 14}, 3), ({3: 1}, 0), ({}, 1), ({}, 2)]


@pytest.mark.parametrize(("size", "shifted"), [(4, False), (4, True), (16, False)])
def test_pools_survive_chunk_edges_and_wrong_drafts(device, dtype, size, shifted):
    """The expected keys come from each whole text at once. Wrong drafts are other values."""
    width = 128 if device.type == "cuda" else 12
    texts = torch.randn(SLOTS, PAGES * PAGE_SIZE, 2 * width + HEADS, dtype=dtype)
    weights = PoolWeights(torch.randn(width), torch.randn(width), torch.randn(size, width))
    table = torch.randperm(SLOTS * PAGES).view(SLOTS, PAGES)
    grants = tuple(PageGrant(slot, 0, row) for slot, row in enumerate(table.tolist()))
    capacity = Capacity(SLOTS, 64, PAGES * PAGE_SIZE, (PageGroup(SLOTS * PAGES),), 0, DRAFTS)
    shapes = [(SLOTS * PAGES, PAGE_SIZE // size, width)]
    shapes += [(*((SLOTS * PAGES, PAGE_SIZE) if shifted else (SLOTS, size + DRAFTS)), 2 * width)]
    caches = {
        kernels: Pools(*(torch.full(each, torch.nan, dtype=dtype) for each in shapes), shifted)
        for kernels in (pools, reference)
    }
    lengths = dict.fromkeys(range(SLOTS), 0)
    for chunks, kept in STEPS:
        decodes = tuple(DecodeRow(slot) for slot in lengths if slot not in chunks)
        rows = tuple(PrefillRow(n, lengths[n], [0] * each, True) for n, each in chunks.items())
        plan = StepPlan(
            decodes=decodes, prefills=rows, grants=grants, drafts=DRAFTS * bool(decodes)
        )
        shape = StepShape(GraphMode.PIECEWISE, plan.num_tokens + 2)
        inputs, *_ = filled_step(plan, shape, device, capacity, lengths=lengths)
        projected, places = torch.randn(shape.num_tokens, texts.shape[2], dtype=dtype), count()
        for slot in (*(each.slot for each in decodes), *chunks):
            own = [next(places) for _ in range(chunks.get(slot, 1 + DRAFTS))]
            right = own[: chunks.get(slot, 1 + kept)]
            projected[right] = texts[slot, lengths[slot] :][: len(right)]
            lengths[slot] += len(right)
        for kernels, cache in caches.items():
            head_weights = projected.new_empty((len(projected), HEADS))
            kernels.pool_keys(head_weights, cache, projected, weights, inputs, 0.1)
            assert torch.equal(head_weights, projected[:, -HEADS:])

    for slot, length in lengths.items():
        whole = (length - shifted) // size
        members = texts[slot, shifted:][: whole * size, : 2 * width].float()
        keys, gates = members.view(whole, size, 2 * width).chunk(2, 2)
        keys = F.layer_norm(keys, (width,), weights.gain, weights.bias, 0.1)
        expected = (keys * (gates + weights.gate_bias).softmax(1)).sum(1)
        for cache in caches.values() if whole else ():
            assert_near(cache.keys[table[slot]].flatten(0, 1)[shifted:][:whole], expected)


@pytest.mark.parametrize("first_key", [0, 1])
def test_the_members_of_the_best_pools_and_of_the_unfinished_one_are_listed(device, first_key):
    counts, most = [0, 1, 3, 4, 5, 519, 520, 521, 523, 524, 525, 999], 130
    table = torch.randperm(128).view(2, 64).int()
    rows = torch.tensor([n % 2 if each else -1 for n, each in enumerate(counts)])
    best = torch.full((len(counts), most), -1, dtype=torch.int32)
    for own, each in zip(best, counts, strict=True):
        some = torch.randperm(max(each - first_key, 0) // 4)[:most].sort().values
        own[: len(some)] = first_key + some
    results = []
    for kernels in (pools, reference):
        chosen = torch.full((len(counts), 4 * most + 3), 7, dtype=torch.int32)
        results.append((chosen, ends := torch.empty(len(counts), dtype=torch.int64)))
        kernels.list_members(chosen, ends, best, table, rows, torch.tensor(counts), 4, first_key)
    assert all(map(torch.equal, *results))
    assert ends[-4:].tolist() == ([523, 524, 521, 523] if first_key else [523, 520, 521, 523])
