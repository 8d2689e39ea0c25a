"""Attention sinks in every kernel, against transformers' attention for gpt-oss."""

from types import SimpleNamespace

import pytest
import torch
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.inputs import FP8, KvCache
from moesaic.kernels.reference import attention as reference
from moesaic.kernels.reference import prompt_attention as reference_prompts
from moesaic.kernels.triton import attention, prompt_attention
from moesaic.models.spec import AttentionSpec
from tests.support.steps import CAPACITY, NUM_PAGES, assert_near

HEADS, KV_HEADS, HEAD_DIM, SCALE = 16, 2, 64, 0.125
DECODES, REAL_TOKENS = 3, 43  # of the mixed step


def random_layer(dtype, fp8, head_dim=HEAD_DIM):
    """The sinks range from taking nothing to taking nearly all."""
    pages = torch.randn(2, NUM_PAGES, PAGE_SIZE, KV_HEADS, head_dim, dtype=dtype)
    sinks = torch.randperm(HEADS) * 13 / (HEADS - 1) - 4
    sinks[5] = -torch.inf
    query = torch.randn(REAL_TOKENS, HEADS, head_dim, dtype=dtype)
    return query, KvCache(*pages.to(FP8 if fp8 else dtype), sinks)


def in_transformers(query, cache, inputs, window):
    layer = SimpleNamespace(
        sinks=cache.sinks, num_key_value_groups=HEADS // KV_HEADS, training=False
    )
    results = []
    for own, row, count in zip(query, inputs.token_rows, inputs.key_counts.tolist(), strict=False):
        keys, values = (
            pages.float()[inputs.page_table[row]].flatten(0, 1)[:count][-(window or count) :]
            for pages in (cache.keys, cache.values)
        )
        by_head = (each.transpose(0, 1)[None] for each in (own[None].float(), keys, values))
        results.append(eager_attention_forward(layer, *by_head, None, SCALE)[0][0])
    return torch.cat(results)


@pytest.mark.parametrize(
    ("decoding", "prefilling"),
    [(attention, prompt_attention), (reference, reference_prompts)],
    ids=["triton", "torch"],
)
@pytest.mark.parametrize(
    ("window", "fp8"), [(None, False), (128, False), (200, False), (9, True), (None, True)]
)
def test_a_sink_counts_once_however_the_keys_are_split(
    mixed_step, dtype, decoding, prefilling, window, fp8, monkeypatch
):
    inputs, (query, cache) = mixed_step[0], random_layer(dtype, fp8)
    expected = in_transformers(query, cache, inputs, window)
    choose, out = attention.choose_attention_tiling, torch.full_like(query, torch.nan)
    prefilling.prompt_attention(
        out[DECODES:], query[DECODES:], cache, inputs, DECODES, SCALE, window
    )
    assert_near(out[DECODES:], expected[DECODES:])

    places = inputs.page_table, inputs.token_rows[:DECODES], inputs.key_counts[:DECODES]
    for splits in (1, 3):
        tiling = {"programs": splits * DECODES * KV_HEADS}
        monkeypatch.setattr(
            attention, "choose_attention_tiling", lambda *a, to=tiling: choose(*a)._replace(**to)
        )
        out = torch.full_like(query[:DECODES], torch.nan)
        decoding.paged_attention(out, query[:DECODES], cache, *places, SCALE, window=window)
        for actual, wanted in zip(out, expected, strict=False):
            assert_near(actual, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
@pytest.mark.parametrize(("version", "fp8"), [("fa3", False), ("fa2", True)])
def test_flashinfer_prefills_with_sinks(mixed_step, device, version, fp8, monkeypatch):
    from moesaic.kernels.flashinfer import FlashInferAttention

    monkeypatch.setattr("moesaic.kernels.flashinfer.attention_backend", lambda *_: version)
    (inputs, host, _), sizes = mixed_step, {"heads": HEADS, "kv_heads": KV_HEADS}
    spec = AttentionSpec(**sizes, head_dim=128, scale=SCALE, rope=None, sinks=True)
    backend = FlashInferAttention(spec, CAPACITY, device, torch.bfloat16, fp8_cache=fp8)
    with device:
        query, cache = random_layer(torch.bfloat16, fp8, spec.head_dim)
    out = torch.full_like(query[DECODES:], torch.nan)
    backend.prepare(inputs, host)
    backend.prefill(out, query[DECODES:], cache)
    assert_near(out, in_transformers(query, cache, inputs, None)[DECODES:])
