"""Latent attention, its indexer, and the back ends that drive them."""

from dataclasses import replace
from unittest import mock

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
    pages_for,
)
from moesaic.kernels.backends import choose_latent_attention
from moesaic.kernels.inputs import FP8, Indexing, Latents
from moesaic.kernels.reference import indexer as reference_indexer
from moesaic.kernels.reference import latent as reference
from moesaic.kernels.triton import indexer, latent, tiles
from moesaic.models.spec import CacheScales, IndexerSpec, LatentSpec, RopeSpec
from tests.support.steps import CAPACITY, NUM_PAGES, TOKENS, assert_near, filled_step

PUBLISHED = LatentSpec(
    heads=64,
    query_rank=1536,
    rank=512,
    nope_dim=128,
    value_dim=128,
    scale=0.1,
    rope=RopeSpec(dim=64, theta=1e4),
    interleaved=True,
)
GLM = replace(PUBLISHED, heads=20, nope_dim=192, value_dim=256)
ODD = replace(
    PUBLISHED,
    rank=72,
    nope_dim=20,
    value_dim=24,
    rope=RopeSpec(dim=12, theta=1e4),
    interleaved=False,
)


@pytest.fixture(params=[16, 32, 128, 5, 8])
def sizes(request, device):
    """The interpreter is slow, so it takes the published sizes once."""
    heads = request.param
    if heads == 8:  # GLM-5.3-Flash's, in which nothing rotates
        config = ODD if device.type == "cpu" else replace(GLM, nope_dim=256)
        return 64 if device.type == "cuda" else 3, replace(config, rope=RopeSpec(dim=0, theta=1))
    if device.type == "cpu" and heads > 16:
        return heads // 4 + 1, replace(ODD, interleaved=True)
    return heads, ODD if heads == 5 else PUBLISHED


def pages_of(*entry, dtype, count=NUM_PAGES):
    return torch.randn(count, PAGE_SIZE, *entry).to(dtype)


@pytest.mark.parametrize("scales", [None, CacheScales(0.7, 0.7)])
def test_the_cache_write_matches_the_reference(mixed_step, dtype, sizes, scales):
    (heads, config), inputs = sizes, mixed_step[0]
    head_dim = config.nope_dim + config.rope.dim
    raw = torch.randn(TOKENS, heads * head_dim + config.cached_size, dtype=dtype)
    gain, table = torch.randn(config.rank, dtype=dtype), torch.randn(320, config.rope.dim)
    before = pages_of(config.cached_size, dtype=dtype)
    caches, queries = (before.clone(), before.clone()), raw.new_empty((2, TOKENS, heads, head_dim))
    for kernels, query, cache in zip((latent, reference), queries, caches, strict=True):
        parts = raw.tensor_split([heads * head_dim], 1)
        rest = table, config.interleaved, 0.1, scales
        kernels.cache_latents(query, cache, *parts, gain, inputs, *rest)
    assert_near(*queries)
    written = inputs.cache_indices[:43]
    assert_near(*(cache.flatten(0, 1)[written] for cache in caches))
    changed = (caches[0] != before).flatten(0, 1).any(dim=1)
    assert changed.nonzero().flatten().tolist() == sorted(written.tolist())


def attention_arguments(inputs, tokens, heads, config, dtype, cache_dtype):
    query = torch.randn(TOKENS, heads, config.nope_dim + config.rope.dim, dtype=dtype)[tokens]
    absorbed = torch.randn(len(query), heads, config.rank, dtype=dtype)
    cache = pages_of(config.cached_size, dtype=cache_dtype)
    rows = [inputs.page_table, inputs.token_rows[tokens], inputs.key_counts[tokens]]
    return [absorbed, query[..., config.nope_dim :], cache, *rows]


@pytest.mark.parametrize(
    ("tokens", "first_key", "top_k", "fp8"),
    [(slice(3), 0, 0, False), (slice(41, 45), 1, 0, True), (slice(1, 4), 1, 40, False)],
    ids=["long", "padded-fp8", "sparse"],
)
@pytest.mark.parametrize("split", [False, True])
def test_attention_matches_the_reference(
    mixed_step, dtype, sizes, tokens, first_key, top_k, fp8, split, monkeypatch
):
    monkeypatch.setattr(latent, "MAX_SPLITS", 4 if split else 1)
    arguments = attention_arguments(mixed_step[0], tokens, *sizes, dtype, FP8 if fp8 else dtype)
    actual, expected = (torch.full_like(arguments[0], torch.nan) for _ in range(2))
    chosen = torch.randint(1600, (len(actual), top_k), dtype=torch.int32) if top_k else None
    latent.latent_attention(actual, *arguments, chosen, 0.06, first_key)
    reference.latent_attention(expected, *arguments, chosen, 0.06, first_key)
    assert_near(actual, expected)


@pytest.mark.parametrize("programs", [1, 7, 40])
def test_contexts_are_split_by_their_lengths(mixed_step, dtype, programs, monkeypatch):
    """Of 301, 17 and 2 keys, a chunk's of about 150, and none."""
    tiling = tiles.LatentTiles(16, 16, 4, 1, 2 * programs)
    monkeypatch.setattr(latent, "choose_latent_tiling", lambda *_: tiling)
    arguments = attention_arguments(mixed_step[0], [1, 0, 47, 2, 3], 20, ODD, dtype, dtype)
    arguments[1] = arguments[1].contiguous()
    actual, expected = (torch.full_like(arguments[0], torch.nan) for _ in range(2))
    latent.latent_attention(actual, *arguments, None, 0.06)
    reference.latent_attention(expected, *arguments, None, 0.06)
    assert_near(actual, expected)


def test_a_long_context_is_merged_from_many_splits(dtype):
    counts, pages = torch.tensor([2400, 70]), pages_for(2400)
    cache = torch.randn(pages, PAGE_SIZE, 48, dtype=dtype)
    absorbed, rotated = (torch.randn(2, 2, size, dtype=dtype) for size in (32, 16))
    table = torch.randperm(pages, dtype=torch.int32)[None]
    arguments = (absorbed, rotated, cache, table, torch.tensor([0, 0]), counts, None, 0.5)
    actual, expected = torch.full((2, *absorbed.shape), torch.nan, dtype=dtype)
    latent.latent_attention(actual, *arguments)
    reference.latent_attention(expected, *arguments)
    assert_near(actual, expected)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("heads", "head_dim", "rotary_dim"), [(64, 128, 64), (3, 20, 12)])
def test_the_indexers_cache_write_matches_the_reference(
    mixed_step, dtype, heads, head_dim, rotary_dim, interleaved
):
    raw = torch.randn(TOKENS, heads * head_dim, dtype=dtype), torch.randn(TOKENS, head_dim)
    table, results = torch.randn(320, rotary_dim), []
    for kernels in (indexer, reference_indexer):
        keys = torch.zeros(NUM_PAGES, PAGE_SIZE, head_dim, dtype=dtype)
        results.append((keys.new_empty((TOKENS, heads, head_dim)), keys))
        kernels.cache_index_keys(*results[-1], *raw, mixed_step[0], table, interleaved)
    for pair in zip(*results, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("real", [True, False])
def test_expanded_attention_matches_the_reference(device, dtype, causal, real):
    config, heads = GLM if real else ODD, 3
    for tokens, length in [(1, 1), (33, 33), (20, 75)] + [(700, 1501)] * (device.type == "cuda"):
        query = torch.randn(tokens, 2 * heads, config.head_dim, dtype=dtype)[:, heads:]
        keys = torch.randn(length, heads, config.head_dim, dtype=dtype)
        both = torch.randn(length, heads, config.nope_dim + config.value_dim, dtype=dtype)
        results = []
        for kernels in (latent, reference):
            out = query.new_full((tokens, heads, config.value_dim), torch.nan)
            results.append((out, torch.full((tokens, heads), torch.nan)))
            values = both[..., config.nope_dim :]
            kernels.expanded_attention(*results[-1], query, keys, values, 0.1, causal)
        for pair in zip(*results, strict=True):
            assert_near(*pair)


def choice_arguments(counts, heads, head_dim, dtype, cache_dtype):
    """Small whole numbers, so that scores are exact and many tie."""
    pages = pages_for(max(counts))
    queries = torch.randint(-2, 3, (len(counts), heads, head_dim)).to(dtype)
    weights = torch.randint(-2, 3, (len(counts), heads)).to(dtype)
    keys = torch.randint(-1, 2, (2 * pages, PAGE_SIZE, head_dim)).to(cache_dtype)
    table = torch.randperm(2 * pages).view(2, pages).int()
    rows = torch.tensor([n % 2 if count else -1 for n, count in enumerate(counts)])
    scores = torch.full((len(counts), pages * PAGE_SIZE), torch.nan)
    return [scores, queries, weights, keys, table, rows, torch.tensor(counts)]


@pytest.mark.parametrize(
    ("first_key", "fp8", "by_number"), [(0, False, False), (1, True, False), (1, False, True)]
)
def test_the_choice_of_keys_is_the_references(device, dtype, first_key, fp8, by_number):
    sizes, top_k, longest = (
        ((64, 128), 2048, 70000) if device.type == "cuda" else ((3, 20), 40, 4200)
    )
    counts = [longest, 1, top_k, top_k + 1, top_k + 2, 0, -1, 3 * top_k]
    arguments = choice_arguments(counts, *sizes, dtype, FP8 if fp8 else dtype)
    arguments[2][-1] = -arguments[2][-1].abs()  # no score above 0
    actual, expected = torch.full((2, len(counts), top_k), 99999, dtype=torch.int32)
    indexer.choose_keys(actual, *arguments, first_key, by_number)
    reference_indexer.choose_keys(expected, *arguments, first_key, by_number)
    assert torch.equal(actual, expected)
    assert (actual[-2] == 99999).all()


@pytest.mark.parametrize("wrong", ["page_table", "token_rows", "key_counts", "chosen"])
@pytest.mark.parametrize(
    "kernels", [(latent, indexer), (reference, reference_indexer)], ids=["triton", "torch"]
)
def test_the_wrong_integer_type_is_refused(mixed_step, dtype, kernels, wrong):
    attending = attention_arguments(mixed_step[0], slice(2), 2, ODD, dtype, dtype)
    given = dict(zip(("page_table", "token_rows", "key_counts"), attending[3:], strict=True))
    given["chosen"] = torch.zeros((2, 4), dtype=torch.int32)
    given[wrong] = given[wrong].int() if given[wrong].dtype == torch.int64 else given[wrong].long()
    *rows, chosen = given.values()
    with pytest.raises(TypeError, match=f"{wrong} must be"):
        kernels[0].latent_attention(attending[0].clone(), *attending[:3], *rows, chosen, 1.0)
    with pytest.raises(TypeError, match=f"{wrong} must be"):
        kernels[1].choose_keys(
            chosen, *choice_arguments([320, 320], 2, 16, dtype, dtype)[:4], *rows
        )


def expected_attention(query, layer, config, inputs, scale):
    """Each token alone, with every head's keys and values written out."""
    results = []
    for token, (row, count) in enumerate(
        zip(inputs.token_rows.tolist(), inputs.key_counts.tolist(), strict=True)
    ):
        pages = inputs.page_table[row, : pages_for(count)]
        cached = layer.cache[pages].flatten(0, 1)[:count].float()
        if indexing := layer.indexing:
            keys = indexing.keys[pages].flatten(0, 1)[:count].float()
            scores = (
                indexing.head_weights[token].float()
                @ (indexing.queries[token].float() @ keys.T).relu()
            )
            cached = cached[
                scores.sort(descending=True, stable=True).indices[: config.indexer.top_k]
            ]
        keys, values = (cached[:, : config.rank] @ layer.expansion.float().mT).split(
            [config.nope_dim, config.value_dim], 2
        )
        keys = torch.cat([keys, cached[:, config.rank :].expand(len(keys), -1, -1)], 2)
        results.append((scale * query[token, :, None].float() @ keys.mT).softmax(2) @ values)
    return torch.stack(results)[:, :, 0]


@pytest.mark.parametrize("kind", ["dense", "fp8", "sparse", "glm"])
def test_a_back_end_takes_every_kind_of_row_in_one_step(device, dtype, kind):
    """Decodes, then short and long chunks in turn. One has a context of several chunks of keys."""
    on_gpu = device.type == "cuda"
    config, long, far = (PUBLISHED, 180, 17000) if on_gpu else (ODD, 32, 250)
    if kind == "glm" and on_gpu:
        config, long = GLM, 410
    if kind == "sparse":
        config = replace(
            config, indexer=IndexerSpec(heads=16, head_dim=128 if on_gpu else 16, top_k=long + 10)
        )
    chunks = [(far, 3), (0, long), (0, 5), (far - 7, long + 1), (20, 9)]
    prefills = tuple(
        PrefillRow(n, start, [0] * size, True) for n, (start, size) in enumerate(chunks, 2)
    )
    width = pages_for(far + long)
    grants = tuple(
        PageGrant(n, 0, row) for n, row in enumerate(torch.randperm(7 * width).view(7, -1).tolist())
    )
    plan = StepPlan(decodes=(DecodeRow(0), DecodeRow(1)), prefills=prefills, grants=grants)
    tokens, heads = plan.num_tokens, config.heads
    capacity = Capacity(7, tokens, width * PAGE_SIZE, (PageGroup(7 * width),))
    shape = StepShape(GraphMode.EAGER, tokens)
    inputs, host, _ = filled_step(plan, shape, device, capacity, lengths={0: far, 1: 1})

    cache = pages_of(config.cached_size, dtype=FP8 if kind == "fp8" else dtype, count=7 * width)
    expansion = (
        torch.randn(heads, config.nope_dim + config.value_dim, config.rank) * config.rank**-0.5
    )
    indexing = None
    if config.indexer:
        sizes = (
            (7 * width, PAGE_SIZE, config.indexer.head_dim),
            (tokens, 16, config.indexer.head_dim),
            (tokens, 16),
        )
        indexing = Indexing(*(torch.randint(-2, 3, size).to(dtype) for size in sizes))
    layer = Latents(cache, expansion.to(dtype), indexing)
    query = torch.randn(tokens, heads, config.nope_dim + config.rope.dim, dtype=dtype)
    actual = torch.full((tokens, heads, config.value_dim), torch.nan, dtype=dtype)

    with torch.device("cpu"):
        backend = choose_latent_attention(config, capacity, device, dtype, fp8_cache=kind == "fp8")
        backend.prepare(inputs, host)
        backend.decode(actual[:2], query[:2], layer)
        backend.prefill(actual[2:], query[2:], layer)
    assert ("FlashInfer" in backend.name) == (on_gpu and kind != "glm")
    assert [row.number for row in backend._expanded] == ([1] if indexing else [1, 3])
    expected = expected_attention(query, layer, config, inputs, 0.1)
    rows = [1, 1, *(size for _, size in chunks)]
    for pair in zip(actual.split(rows), expected.split(rows), strict=True):
        assert_near(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
def test_flashinfers_plan_gets_int32_from_the_registrys_int64(mixed_step, device):
    inputs, host, _ = mixed_step
    backend = choose_latent_attention(PUBLISHED, CAPACITY, device, torch.bfloat16, fp8_cache=False)
    with mock.patch.object(backend._mla, "plan", wraps=backend._mla.plan) as plan:
        backend.prepare(inputs, host)
    given = plan.call_args.kwargs["metadata"]
    assert (inputs.seq_lens.dtype, given.kv_len_arr.tolist()) == (torch.int64, [173, 17])
    tensors = (given.qo_indptr, given.kv_indptr, given.kv_indices, given.kv_len_arr)
    assert {tensor.dtype for tensor in tensors} == {torch.int32}
