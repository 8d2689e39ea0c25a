"""Prompts attend alike by every route: paged, gathered, or split over the card."""

import sys
from importlib.util import find_spec, module_from_spec
from unittest import mock

import numpy as np
import pytest
import torch

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels import prompt_routes
from moesaic.kernels.attention import PagedAttention
from moesaic.kernels.inputs import FP8, KvCache
from moesaic.kernels.prompt_routes import moves_to_gather, short_chunks, worth_gathering
from moesaic.kernels.reference import attention as reference
from moesaic.kernels.reference import prompt_attention as reference_prompts
from moesaic.kernels.triton import prompt_attention
from moesaic.models.spec import AttentionSpec, CacheScales
from tests.support.steps import CAPACITY, NUM_PAGES, assert_near

SPEC = AttentionSpec(heads=8, kv_heads=2, head_dim=128, scale=0.15, rope=None)


def random_cache(dtype, fp8):
    pages = torch.randn(2, NUM_PAGES, PAGE_SIZE, 2, 128).to(FP8 if fp8 else dtype)
    return KvCache(*pages, scales=CacheScales(0.5, 0.25) if fp8 else None)


def rows(*sizes):
    return np.array(sizes).T


@pytest.mark.parametrize(
    ("sizes", "split"),
    [
        ([(256, 80_000)], [True]),
        ([(2048, 80_000)], [False]),
        ([(256, 1000)], [False]),
        ([(256, 80_000), (4000, 4000)], [True, False]),
        ([(256, 16_640)] * 32, [False] * 32),
        ([(20, 16_404)] * 64, [True] * 64),
    ],
)
def test_only_chunks_that_would_leave_the_card_idle_are_split(sizes, split):
    assert short_chunks(*rows(*sizes), heads=32, processors=132).tolist() == split


def test_keys_are_gathered_only_for_many_queries():
    assert worth_gathering(*rows((8192, 8192)), 8, fp8=False)
    assert worth_gathering(*rows((1024, 100_000)), 8, fp8=False)
    assert not worth_gathering(*rows((512, 512)), 8, fp8=False)
    assert not worth_gathering(*rows(*[(256, 16_640)] * 32), 8, fp8=False)
    assert worth_gathering(*rows((256, 100_000)), 8, fp8=True)


@pytest.mark.parametrize("kernels", [prompt_attention, reference_prompts], ids=["triton", "torch"])
@pytest.mark.parametrize("fp8", [False, True])
def test_gathering_puts_each_rows_keys_after_the_last_rows(device, dtype, kernels, fp8):
    cache, lengths = random_cache(dtype, fp8), np.array([33, 1, 16, 20])
    table = torch.randperm(NUM_PAGES, dtype=torch.int32)[:12].view(4, 3)
    out = torch.zeros(2, 75, 2, 128, dtype=dtype)
    kernels.gather_pages(out, cache, torch.tensor(moves_to_gather(lengths, table.cpu().numpy())))
    for actual, pages, scale in zip(out, cache[:2], cache.scales or (1, 1), strict=True):
        each = [pages.float()[row].flatten(0, 1)[:n] for row, n in zip(table, lengths, strict=True)]
        assert torch.equal(actual[:70].float(), torch.cat(each) * scale)
        assert not actual[70:].any()


class RaggedInTorch:
    """What FlashInfer's ragged prefill computes, as its documentation has it."""

    def __init__(self, *, float_workspace_buffer, kv_layout, backend):
        pass

    def plan(self, queries, keys, *sizes, causal, sm_scale, q_data_type, kv_data_type):
        self._sizes, self._scale = (queries.diff().tolist(), keys.diff().tolist()), sm_scale

    def run(self, query, keys, values, *, out):
        by_row = [x.split(self._sizes[n // 2]) for n, x in enumerate((out, query, keys, values))]
        for own, *qkv in zip(*by_row, strict=True):
            q, k, v = (x.transpose(0, 1) for x in qkv)
            seen = torch.ones(len(own), k.shape[1], dtype=torch.bool).tril(k.shape[1] - len(own))
            attend = torch.nn.functional.scaled_dot_product_attention
            own.copy_(attend(q, k, v, seen, scale=self._scale, enable_gqa=True).transpose(0, 1))


@pytest.fixture
def flashinfer_on_hopper(device, monkeypatch):
    """Our bindings. On the CPU they get a stand-in."""
    if device.type == "cuda":
        from moesaic.kernels import flashinfer

        if flashinfer.attention_backend(torch.cuda.get_device_capability(device)) != "fa3":
            pytest.skip("only FlashAttention 3 gathers")
        return flashinfer
    library = mock.Mock(BatchPrefillWithRaggedKVCacheWrapper=RaggedInTorch)
    spec = find_spec("moesaic.kernels.flashinfer")
    with mock.patch.dict(sys.modules, {"flashinfer": library, "flashinfer.jit": library}):
        spec.loader.exec_module(bindings := module_from_spec(spec))
    bindings._prepare_to_load = lambda _: None
    bindings._pinned_int32 = lambda values: torch.from_numpy(values).int()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    return bindings


def assert_prefills_rightly(backend, step, dtype, fp8, **options):
    (inputs, host, _), cache = step, random_cache(dtype, fp8)
    query = torch.randn(40, 8, 128, dtype=dtype)
    actual, expected = torch.full((2, *query.shape), torch.nan, dtype=dtype)
    with torch.device("cpu"):  # as in serving
        backend.prepare(inputs, host)
        backend.prefill(actual, query, cache._replace(**options))
    places = (inputs.page_table, inputs.token_rows[3:43], inputs.key_counts[3:43])
    reference.paged_attention(expected, query, cache._replace(**options), *places, SPEC.scale)
    assert_near(actual, expected)


@pytest.mark.parametrize(("context", "split"), [(100, 1), (0, 2)])
def test_split_chunks_beside_whole_ones(mixed_step, device, dtype, context, split, monkeypatch):
    monkeypatch.setattr(prompt_routes, "LONG_CONTEXT", context)
    host, backend = mixed_step[1], PagedAttention(SPEC, CAPACITY, device, dtype)
    assert short_chunks(host.query_lens, host.seq_lens, 8, 1).sum() == split
    assert_prefills_rightly(backend, mixed_step, dtype, False, sinks=torch.randn(8))


@pytest.mark.parametrize(
    ("fp8", "gathers", "context"),
    [(False, True, 2048), (False, True, 100), (True, True, 2048), (True, False, 100)],
)
def test_flash_attention_3_takes_gathered_keys(
    mixed_step, device, dtype, flashinfer_on_hopper, fp8, gathers, context, monkeypatch
):
    monkeypatch.setattr(prompt_routes, "LONG_CONTEXT", context)
    monkeypatch.setattr(flashinfer_on_hopper, "worth_gathering", lambda *_, fp8: gathers)
    with torch.device("cpu"):
        backend = flashinfer_on_hopper.FlashInferAttention(
            SPEC, CAPACITY, device, dtype, fp8_cache=fp8
        )
    assert_prefills_rightly(backend, mixed_step, dtype, fp8)
