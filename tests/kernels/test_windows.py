"""Sliding windows, from a plan's page tables to attention, against dense arithmetic."""

import pytest
import torch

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
from moesaic.kernels.inputs import KvCache
from moesaic.kernels.reference import attention as reference
from moesaic.kernels.reference import prompt_attention as reference_prompts
from moesaic.kernels.triton import attention, prompt_attention, step
from moesaic.runner.buffers import StepBuffers
from moesaic.runner.slots import Slots
from tests.support.steps import assert_near

HEADS, KV_HEADS, HEAD_DIM, SCALE = 8, 2, 64, 0.15
# Each row's first position and its tokens. The first three decode.
ROWS = [(600, 1), (16, 1), (0, 1), (437, 41), (0, 75), (128, 2)]
WIDTH, DECODES = 40, 3
TOKENS = sum(count for _, count in ROWS)
TABLES = torch.randperm(len(ROWS) * WIDTH, generator=torch.Generator().manual_seed(0))
TABLES = TABLES.view(len(ROWS), WIDTH).tolist()


def groups_of_step(device, window):
    """The second group has the window, and other pages than the first."""
    pages = len(ROWS) * WIDTH
    groups = PageGroup(pages), PageGroup(pages, window)
    capacity = Capacity(len(ROWS), 128, WIDTH * PAGE_SIZE, groups)
    plan = StepPlan(
        decodes=tuple(map(DecodeRow, range(DECODES))),
        prefills=tuple(
            PrefillRow(slot, start, [0] * count, True)
            for slot, (start, count) in enumerate(ROWS[DECODES:], DECODES)
        ),
        grants=tuple(
            PageGrant(slot, 0, table if group else table[::-1], group)
            for slot, table in enumerate(TABLES)
            for group in range(2)
        ),
    )
    with torch.device("cpu"):
        slots, buffers = (
            Slots(capacity, 32, device),
            StepBuffers(capacity, 8, device, torch.float32),
        )
        slots.state.lengths.copy_(torch.tensor([start for start, _ in ROWS]))
        slots.follow(plan)
        return buffers.fill(plan, StepShape(GraphMode.PIECEWISE, 128), slots)


def test_each_group_has_its_own_table_and_cache_indices(device):
    for group, (inputs, host) in enumerate(groups_of_step(device, 32)):
        tables = [table if group else table[::-1] for table in TABLES]
        expected = [
            table[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE
            for table, (start, count) in zip(tables, ROWS, strict=True)
            for at in range(start, start + count)
        ]
        assert inputs.page_table.tolist() == tables
        assert host.page_table.tolist() == tables[DECODES:]
        assert inputs.cache_indices.tolist() == expected + [-1] * (128 - TOKENS)


def test_a_table_can_be_unpacked_without_fields(device):
    table = torch.ones((3, 4), dtype=torch.int32)
    step.unpack_inputs(table[0, :0], table, torch.arange(4, dtype=torch.int32), 2, 2)
    assert table.tolist() == [[0, 1, 0, 0], [2, 3, 0, 0], [0] * 4]


def dense_attention(query, keys, values, start, window, images=()):
    keys, values = (
        each.double().repeat_interleave(HEADS // KV_HEADS, 1) for each in (keys, values)
    )
    ages = torch.arange(start, start + len(query))[:, None] - torch.arange(len(keys))
    scores = torch.einsum("qhd,khd->hqk", query.double(), keys) * SCALE
    hidden = ages < 0
    for first, end in images:
        hidden[max(first - start, 0) : end - start, :end] = False
    weights = scores.masked_fill(hidden | (ages >= window), -torch.inf).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights, values)


@pytest.mark.parametrize(
    ("decoding", "prefilling"),
    [(attention, prompt_attention), (reference, reference_prompts)],
    ids=["triton", "torch"],
)
@pytest.mark.parametrize("window", [1, 23, 300])
def test_a_token_sees_its_window_and_nothing_behind_it_is_read(
    device, dtype, decoding, prefilling, window, monkeypatch
):
    """All that a row must not read is NaN, and its stale table entries point far outside."""
    if device.type == "cpu":  # the interpreter runs the splits one by one
        choose = attention.choose_attention_tiling
        monkeypatch.setattr(
            attention, "choose_attention_tiling", lambda *args: choose(*args)._replace(programs=18)
        )
    inputs, _ = groups_of_step(device, window)[1]
    shape = 2, len(ROWS) * WIDTH, PAGE_SIZE, KV_HEADS, HEAD_DIM
    cache = torch.full(shape, torch.nan, dtype=dtype)
    query, expected = torch.randn(TOKENS, HEADS, HEAD_DIM, dtype=dtype), []
    for row, own in enumerate(query.split([count for _, count in ROWS])):
        start = ROWS[row][0]
        text = torch.randn(2, start + len(own), KV_HEADS, HEAD_DIM, dtype=dtype)
        expected.append(dense_attention(own, *text, start, window))
        first = max(start + 1 - window, 0)
        live = torch.arange(first, start + len(own))
        cache[:, inputs.page_table[row, live // PAGE_SIZE], live % PAGE_SIZE] = text[:, live]
        inputs.page_table[row, : first // PAGE_SIZE] = 2**26

    out, cache, expected = torch.full_like(query, torch.nan), KvCache(*cache), torch.cat(expected)
    places = inputs.page_table, inputs.token_rows[:DECODES], inputs.key_counts[:DECODES]
    decoding.paged_attention(out[:DECODES], query[:DECODES], cache, *places, SCALE, window=window)
    prefilling.prompt_attention(
        out[DECODES:], query[DECODES:], cache, inputs, DECODES, SCALE, window
    )
    for actual, wanted in zip(out, expected, strict=True):
        assert_near(actual, wanted)


@pytest.mark.parametrize("kernels", [prompt_attention, reference_prompts], ids=["triton", "torch"])
@pytest.mark.parametrize(
    ("window", "head_dim"), [(None, 64), (5, 64), (150, 64), (23, 256), (None, 512)]
)
def test_an_images_tokens_see_all_of_it(device, dtype, kernels, window, head_dim):
    """The first image began before its row, as after a prefix hit."""
    images = [[(430, 445), (450, 478)], [(2, 9), (9, 70)], []]
    inputs, _ = groups_of_step(device, window or 640)[1]
    cache = torch.randn(2, len(ROWS) * WIDTH, PAGE_SIZE, KV_HEADS, head_dim, dtype=dtype)
    query, expected, token = torch.randn(TOKENS, HEADS, head_dim, dtype=dtype), [], DECODES
    for (start, count), table, own in zip(ROWS[DECODES:], TABLES[DECODES:], images, strict=True):
        for first, end in own:
            inputs.image_ends[token + max(first - start, 0) : token + end - start] = end
        text = cache[:, table].flatten(1, 2)[:, : start + count]
        expected += dense_attention(query[token : token + count], *text, start, window or 640, own)
        token += count
    out = torch.full_like(query[DECODES:], torch.nan)
    kernels.prompt_attention(
        out, query[DECODES:], KvCache(*cache), inputs, DECODES, SCALE, window, whole_images=True
    )
    for actual, wanted in zip(out, expected, strict=True):
        assert_near(actual, wanted)
