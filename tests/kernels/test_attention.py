import random
from types import SimpleNamespace

import pytest
import torch

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.inputs import FP8, KvCache, Rotary, ValueOptions
from moesaic.kernels.reference import attention as reference
from moesaic.kernels.reference import prompt_attention as reference_prompts
from moesaic.kernels.reference import step as reference_step
from moesaic.kernels.triton import attention, step
from moesaic.kernels.triton.prompt_attention import prompt_attention
from moesaic.models.spec import AttentionSpec, CacheScales, MropeSections
from tests.support.steps import CAPACITY, NUM_PAGES, TOKENS, assert_near

HEADS = [(32, 8, 128), (9, 3, 64), (4, 4, 24), (8, 2, 256)]
SECTIONS = [
    None,
    MropeSections(height=2, width=1, interleaved=True),
    MropeSections(height=2, width=3, interleaved=False),
]


@pytest.fixture
def few_programs(monkeypatch, device):
    """The interpreter runs them one by one. Two tokens are still cut into up to ten splits."""
    if device.type == "cpu":
        choose = attention.choose_attention_tiling
        monkeypatch.setattr(
            attention, "choose_attention_tiling", lambda *args: choose(*args)._replace(programs=40)
        )


SCALES = CacheScales(0.5, 0.25)  # powers of two, so that all back ends round alike


def random_cache(kv_heads, head_dim, dtype):
    return torch.randn(2, NUM_PAGES, PAGE_SIZE, kv_heads, head_dim, dtype=dtype)


@pytest.mark.parametrize("kernels", [step, reference_step], ids=["triton", "reference"])
def test_a_step_takes_decode_rows_from_the_device_and_advances_them(mixed_step, kernels):
    inputs, _, state = mixed_step
    for derived in (inputs.token_rows, inputs.key_counts, inputs.cache_indices, inputs.positions):
        derived.fill_(12345)
    inputs.seq_lens[:3] = inputs.token_ids[:3] = inputs.image_ends[:] = 12345
    inputs.position_shift[0] = -40
    kernels.locate_tokens(inputs, state)

    positions = [300, 16, 1, *range(150, 173), *range(17)]
    rows = [0, 1, 2] + [3] * 23 + [4] * 17
    table = inputs.page_table.tolist()
    slots = [table[row][at // 16] * 16 + at % 16 for row, at in zip(rows, positions, strict=True)]
    assert inputs.token_ids.tolist() == [11, 7, 9, *range(23), *range(17)] + [-1] * 5
    assert inputs.seq_lens.tolist() == [301, 17, 2, 173, 17]
    assert inputs.token_rows.tolist() == rows + [-1] * 5
    assert inputs.positions.tolist() == [[260, *positions[1:]] + [0] * 5] * 3
    assert inputs.key_counts.tolist() == [at + 1 for at in positions] + [0] * 5
    assert inputs.cache_indices.tolist() == slots + [-1] * 5
    assert not inputs.image_ends.any()

    table, embedded = torch.randn(32, 24), torch.full((TOKENS, 24), torch.nan)
    kernels.embed(embedded, inputs.token_ids, table, 2.0)
    assert torch.equal(embedded[:43], 2 * table[inputs.token_ids[:43]])
    assert not embedded[43:].any()

    state.occurrences.zero_()
    inputs.penalized[[0, 3]] = 1  # row 3 does not sample
    kernels.advance(state, torch.tensor([21, 22, 23, 24, 25]), inputs)
    assert state.lengths.tolist() == [17, 173, 2, 17, 301, 0]
    assert state.next_tokens[:, 0].tolist() == [22, 0, 23, 25, 21, 0]
    assert state.occurrences[4, 21] == state.occurrences.sum() == 2


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), HEADS)
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("mrope", SECTIONS, ids=["plain", "interleaved", "sections"])
@pytest.mark.parametrize("as_a_large_step", [False, True])
def test_rotate_and_cache_matches_the_reference(
    mixed_step, dtype, heads, kv_heads, head_dim, normed, mrope, as_a_large_step, monkeypatch
):
    if as_a_large_step:
        monkeypatch.setattr(attention, "_FEW_TOKENS", 0)
    inputs, partial = mixed_step[0], bool(mrope and mrope.interleaved)
    inputs.positions[1:] = torch.randint(300, (2, TOKENS))
    qkv = torch.randn(TOKENS, ((1 + partial) * heads + 2 * kv_heads) * head_dim, dtype=dtype)
    table = torch.randn(CAPACITY.max_model_len, head_dim // 2 if partial else head_dim)
    rotary = Rotary(table, mrope)
    gains = torch.randn(2, head_dim, dtype=dtype) if normed else None
    before = random_cache(kv_heads, head_dim, dtype)
    caches = before.clone(), before.clone()
    queries = torch.full((2, TOKENS, heads, head_dim), torch.nan, dtype=dtype)
    for kernels, query, cache in zip((attention, reference), queries, caches, strict=True):
        kernels.rotate_and_cache(query, KvCache(*cache), qkv, inputs, rotary, gains, 1e-2)

    assert_near(*queries)
    written = inputs.cache_indices[:43]
    assert_near(*(cache.flatten(1, 2)[:, written] for cache in caches))
    changed = (caches[0] != before).flatten(1, 2).any(dim=(0, 2, 3))
    assert changed.nonzero().flatten().tolist() == sorted(written.tolist())


@pytest.mark.parametrize("kernels", [attention, reference], ids=["triton", "reference"])
@pytest.mark.parametrize(("head_dim", "from_keys"), [(24, False), (512, True)])
def test_proportional_rotary_embedding_and_normed_values(
    mixed_step, dtype, kernels, head_dim, from_keys
):
    inputs, half, turning = mixed_step[0], head_dim // 2, head_dim // 8
    qkv = torch.randn(TOKENS, 6 if from_keys else 8, head_dim, dtype=dtype)
    angles, gains = torch.randn(CAPACITY.max_model_len, turning), torch.randn(2, head_dim)
    rotary = Rotary(torch.cat([angles.cos(), angles.sin()], 1), proportional=True)
    query, cache = torch.empty_like(qkv[:, :4]), random_cache(2, head_dim, dtype)
    options = ValueOptions(normed=True, from_keys=from_keys)
    kernels.rotate_and_cache(
        query, KvCache(*cache), qkv.flatten(1), inputs, rotary, gains, 1e-2, options
    )

    normed = torch.nn.functional.rms_norm(qkv[:43].float(), (head_dim,), eps=1e-2)
    turns = torch.nn.functional.pad(angles[inputs.positions[0, :43], None], (0, half - turning))

    def rotated(x):
        turned = torch.complex(*x.chunk(2, 2)) * torch.polar(torch.ones_like(turns), turns)
        return torch.cat([turned.real, turned.imag], 2)

    keys, values = cache.flatten(1, 2)[:, inputs.cache_indices[:43]]
    assert_near(query[:43], rotated(normed[:, :4] * gains[0]))
    assert_near(keys, rotated(normed[:, 4:6] * gains[1]))
    assert_near(values, normed[:, -2:])

    again, before, options = torch.empty_like(query), cache.clone(), options._replace(cached=True)
    only_queries = qkv[:, :4].flatten(1).contiguous()
    kernels.rotate_and_cache(
        again, KvCache(*cache), only_queries, inputs, rotary, gains[:1], 1e-2, options
    )
    assert_near(again, query)
    assert torch.equal(cache, before)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [*HEADS, (16, 2, 512)])
@pytest.mark.parametrize("tokens", [slice(0, 2), slice(1, TOKENS)], ids=["split", "whole"])
@pytest.mark.parametrize("first_key", [0, 1])
@pytest.mark.usefixtures("few_programs")
def test_paged_attention_matches_the_reference(
    mixed_step, device, dtype, heads, kv_heads, head_dim, tokens, first_key
):
    if device.type == "cpu":
        heads, kv_heads = heads // kv_heads * 2, 2
    inputs = mixed_step[0]
    cache = KvCache(*random_cache(kv_heads, head_dim, dtype))
    query = torch.randn(TOKENS, heads, head_dim, dtype=dtype)[tokens]
    rows = (inputs.page_table, inputs.token_rows[tokens], inputs.key_counts[tokens])
    actual, expected = torch.full((2, *query.shape), torch.nan, dtype=dtype)
    attention.paged_attention(actual, query, cache, *rows, 0.15, first_key)
    reference.paged_attention(expected, query, cache, *rows, 0.15, first_key)
    assert_near(actual, expected)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [*HEADS, (28, 4, 128), (72, 1, 16)])
@pytest.mark.parametrize("fp8", [False, True])
def test_prompt_attention_matches_the_reference(device, dtype, heads, kv_heads, head_dim, fp8):
    """Rows start and end anywhere in a tile. What they never cached is NaN, and must not spread."""
    rng, on_gpu = random.Random(heads), device.type == "cuda"
    if not on_gpu:
        heads, kv_heads = heads // kv_heads * min(kv_heads, 2), min(kv_heads, 2)
    lens = [1, 1, *(rng.randint(1, 70 if on_gpu else 12) for _ in range(300 if on_gpu else 3)), 33]
    totals = [count + rng.choice([0, rng.randint(1, 90)]) for count in lens]
    table = torch.randperm(10 * len(lens), dtype=torch.int32).view(-1, 10)
    cache = torch.randn(2, table.numel(), PAGE_SIZE, kv_heads, head_dim, dtype=dtype)
    for pages, total in zip(table, totals, strict=True):
        slots = (pages[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()
        cache.flatten(1, 2)[:, slots[total:]] = torch.nan
    inputs = SimpleNamespace(page_table=table, query_lens=torch.tensor(lens))
    inputs.seq_lens, inputs.query_ends = torch.tensor(totals), inputs.query_lens.cumsum(0)
    inputs.token_rows = torch.repeat_interleave(inputs.query_lens)
    to_come = inputs.query_ends[inputs.token_rows] - 1 - torch.arange(sum(lens))
    inputs.key_counts = inputs.seq_lens[inputs.token_rows] - to_come
    query = torch.randn(sum(lens) - 1, heads, head_dim, dtype=dtype)
    actual, expected = torch.full((2, *query.shape), torch.nan, dtype=dtype)
    cache = KvCache(*cache.to(FP8), scales=SCALES) if fp8 else KvCache(*cache)
    arguments = (query, cache, inputs, 1, 0.15)
    prompt_attention(actual, *arguments)
    reference_prompts.prompt_attention(expected, *arguments)
    assert_near(actual, expected)


@pytest.mark.usefixtures("few_programs")
@pytest.mark.parametrize("scales", [None, SCALES])
def test_an_fp8_cache_clips_what_is_too_large_for_its_scales(mixed_step, device, dtype, scales):
    inputs, heads, head_dim = mixed_step[0], 2, 128
    qkv = torch.randn(TOKENS, 3 * heads * head_dim).to(FP8).to(dtype)
    # The interpreter does not clip.
    qkv[0, -1] = 1000 if device.type == "cuda" else 448 * (scales.values if scales else 1)
    still = Rotary(torch.tensor([1.0, 0.0]).repeat_interleave(head_dim // 2).repeat(320, 1))
    before, results = random_cache(heads, head_dim, dtype).to(FP8), []
    for kernels in (attention, reference):
        cache = KvCache(*before.clone(), scales=scales)
        query, out = qkv.new_empty((2, TOKENS, heads, head_dim))
        kernels.rotate_and_cache(query, cache, qkv, inputs, still, None, 0.1)
        rows = (inputs.page_table, inputs.token_rows, inputs.key_counts)
        kernels.paged_attention(out, query, cache, *rows, 0.15)
        assert cache.values.float().max() == 448
        results.append(out)
    assert_near(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
@pytest.mark.parametrize(("version", "fp8"), [("fa3", False), ("fa2", False), ("fa2", True)])
def test_flashinfer_matches_the_reference(mixed_step, device, version, fp8, monkeypatch):
    from moesaic.kernels.flashinfer import FlashInferAttention

    monkeypatch.setattr("moesaic.kernels.flashinfer.attention_backend", lambda *_: version)
    inputs, host, _ = mixed_step
    config = AttentionSpec(heads=32, kv_heads=8, head_dim=128, scale=0.15, rope=None)
    backend = FlashInferAttention(config, CAPACITY, device, torch.bfloat16, fp8_cache=fp8)
    cache = KvCache(*random_cache(8, 128, torch.bfloat16).to(device, FP8 if fp8 else None))
    cache = cache._replace(scales=SCALES if fp8 else None)
    query = torch.randn(43, 32, 128, dtype=torch.bfloat16, device=device)
    actual, expected = torch.full_like(query, torch.nan), torch.empty_like(query)

    backend.prepare(inputs, host)
    backend.decode(actual[:3], query[:3], cache)
    backend.prefill(actual[3:], query[3:], cache)
    rows = (inputs.page_table, inputs.token_rows[:43], inputs.key_counts[:43])
    reference.paged_attention(expected, query, cache, *rows, 0.15)
    assert_near(actual[:3], expected[:3])
    assert_near(actual[3:], expected[3:])
