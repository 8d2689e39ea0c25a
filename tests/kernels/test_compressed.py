"""Compressed attention's Triton kernels against their references, on the real caches."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from moesaic.core.step import (
    Capacity,
    DecodeRow,
    GraphMode,
    PageGrant,
    PageGroup,
    PrefillRow,
    StepPlan,
    StepShape,
)
from moesaic.graphs.recorder import call_now
from moesaic.kernels import ops, reference, triton
from moesaic.kernels.compressed_inputs import Pooling
from moesaic.kernels.inputs import FP8
from moesaic.layers.compressed_pages import CompressedPages
from moesaic.layers.rotary import rotary_table
from moesaic.models.spec import CompressedSpec, IndexerSpec, NormSpec, RopeSpec, RoutingSpec
from moesaic.runner.buffers import StepBuffers
from moesaic.runner.slots import Slots
from tests.support.steps import assert_near, relative_error

KERNELS = {
    "cache_shared_keys": "compressed",
    "compress": "compressed",
    "shelve_entries": "compressed",
    "compressed_attention": "compressed_attention",
}


def spec_for(kind, heads, on_gpu):
    size, window, top_k, heavy = (512, 128, 64, 128) if on_gpu else (32, 24, 6, 32)
    sizes = {"query_rank": 8, "groups": 1, "group_rank": 8, "window": window}
    rope = RopeSpec(dim=size // 8, theta=100)
    spec = CompressedSpec(heads=heads, head_dim=size, rope=rope, **sizes)
    indexer = IndexerSpec(heads=64 if on_gpu else 12, head_dim=max(size // 4, 16), top_k=top_k)
    changes = {"sparse": {"ratio": 4, "indexer": indexer}, "heavy": {"ratio": heavy}}
    return replace(spec, **changes.get(kind, {}))


def step_on_shuffled_pages(spec, device):
    """Decodes that end an entry, shelve one and are long; two chunks across an edge; padding."""
    edge = max(spec.ratio, 32)
    lengths, room = (edge - 1, 2 * edge + 15, 70 * edge), 71 * edge
    windows = dict.fromkeys([None, *(each.window for each in spec.caches())])
    groups = tuple(PageGroup(5 * room // 16, window) for window in windows)
    capacity = Capacity(5, 16, room, groups)
    with torch.device("cpu"):
        grants = [
            PageGrant(slot, 0, pages, group)
            for group in range(len(groups))
            for slot, pages in enumerate(torch.randperm(5 * room // 16).view(5, -1).tolist())
        ]
        plan = StepPlan(
            decodes=tuple(map(DecodeRow, range(3))),
            prefills=(
                PrefillRow(3, 3 * edge - 2, range(3), False),
                PrefillRow(4, 0, range(4), True),
            ),
            grants=tuple(grants),
        )
        slots = Slots(capacity, 32, device)
        slots.state.lengths[:3] = torch.tensor(lengths)
        slots.follow(plan)
        buffers = StepBuffers(capacity, 8, device, torch.float32)
        return capacity, buffers.fill(plan, StepShape(GraphMode.PIECEWISE, 12), slots)


def run_step(kernels, spec, device, dtype, *, fp8_cache=False, draft=False):
    """Return the results, and all the pages. The layer that runs has the second turn."""
    torch.manual_seed(0)
    capacity, groups = step_on_shuffled_pages(spec, device)
    model = SimpleNamespace(norm=NormSpec(eps=0.1), num_layers=2 - draft, fp8_cache=fp8_cache)
    with torch.device("cpu"):
        angles = rotary_table(spec.rope, capacity.max_model_len, device)
    layers, like = {0: spec, 1: replace(spec, turn=1)}, torch.empty(0, dtype=dtype)
    pages = CompressedPages(spec, layers, angles, model, capacity, like)
    for tensor in (pages.asked, *(each.pages for each in pages.held)):
        tensor.copy_(torch.randn(tensor.shape))
    sizes = [spec.head_dim] * bool(spec.ratio) + ([spec.indexer.head_dim] if spec.indexer else [])
    poolings = [
        Pooling(
            torch.randn(spec.ratio, size * spec.span // spec.ratio),
            torch.randn(size, dtype=dtype),
            4 * spec.head_dim * n,
        )
        for n, size in enumerate(sizes)
    ]
    key, gain = torch.randn(13, 16 + spec.head_dim, dtype=dtype)[:, 16:].split([12, 1])
    pooled = torch.randn(12, spec.sources_size + spec.index_heads, dtype=dtype)
    chosen = {name: getattr(getattr(kernels, file), name) for name, file in KERNELS.items()}
    # The indexer has tests of its own. In 16 bits, a near tie there would outweigh all rounding.
    lists = {"choose_keys": choose_every_other} if dtype != torch.float32 else {}
    with mock.patch.multiple(ops, **chosen, **lists):
        pages.prepare(groups)
        pages.store(1, pages.asked[:12], key, gain[0], pooled if spec.ratio else None)
        out = pages.attend(1, torch.randn(spec.heads), poolings, 12, GraphMode.PIECEWISE, call_now)
    return out, [each.pages for each in pages.held] + list(pages._indexing or ())


def choose_every_other(chosen, *_):
    chosen.copy_(2 * torch.arange(chosen.numel()).view_as(chosen))


def check(spec, device, dtype, **options):
    (out, pages), (expected, expected_pages) = (
        run_step(kernels, spec, device, dtype, **options) for kernels in (triton, reference)
    )
    for ours, theirs in zip(pages, expected_pages, strict=True):
        step = {torch.float32: 1e-5, torch.bfloat16: 2**-7, FP8: 2**-3}[ours.dtype]
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=step, atol=step)
    assert not out[10:].any()
    for token in range(10):
        if expected[token].any():
            assert_near(out[token], expected[token])
        else:
            assert not out[token].any()


@pytest.mark.parametrize("kind", ["window", "sparse", "heavy"])
def test_a_mixed_step(device, dtype, kind):
    on_gpu = device.type == "cuda"
    for heads in (8, 32, 64, 128) if on_gpu else (18 if kind == "window" else 3,):
        check(spec_for(kind, heads, on_gpu), device, dtype)


def test_a_large_step_splits_no_token(device, dtype, monkeypatch):
    monkeypatch.setattr(triton.compressed_attention, "MAX_SPLITS", 1)
    check(spec_for("heavy", 8, device.type == "cuda"), device, dtype)


def test_the_mtp_head_has_no_first_key(device, dtype):
    check(spec_for("window", 8, device.type == "cuda"), device, dtype, draft=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["sparse", "heavy"])
def test_an_fp8_cache(kind):
    with torch.device("cuda") as device:
        spec, options = spec_for(kind, 64, on_gpu=True), {"fp8_cache": True}
        ours, theirs = (
            run_step(each, spec, device, torch.bfloat16, **options)[0]
            for each in (triton, reference)
        )
    assert relative_error(ours, theirs) < 0.02


def test_an_indexer_sees_only_complete_entries(device):
    counts, table = torch.tensor([0, 3, 23, 24, 27, 28, 299]), torch.randperm(20).int()[None]
    asking = torch.randn(7, 12, 16), torch.randn(7, 12), torch.randn(20, 4, 16)
    ours, theirs = (torch.zeros(7, 6, dtype=torch.int32) for _ in range(2))
    for kernels, chosen in ((triton, ours), (reference, theirs)):
        rest = table, torch.zeros_like(counts), counts
        kernels.indexer.choose_keys(chosen, torch.empty(7, 80), *asking, *rest)
    assert (ours >= 0).sum(1).tolist() == [0, 0, 5, 6, 6, 6, 6]
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("first_key", [0, 1])
def test_a_long_context_is_chosen_from_a_shortlist(device, monkeypatch, first_key):
    """Scores are small integers, so many tie across runs. One last run is shorter than a list."""
    block, top_k = (4096, 512) if device.type == "cuda" else (32, 6)
    monkeypatch.setattr(triton.indexer, "_SELECTED_AT_ONCE", block)
    entries = torch.tensor([0, 2 * block, 3 * block + 3, 4 * block + first_key, 13 * block - 1])
    counts, pages = torch.cat([4 * entries, torch.tensor([-1])]), 13 * block // 4
    asking = [torch.randint(-1, 2, shape).float() for shape in ((6, 2, 16), (6, 2), (pages, 4, 16))]
    rest = torch.randperm(pages).int()[None], torch.zeros_like(counts), counts, first_key
    ours, theirs = (torch.zeros(6, top_k, dtype=torch.int32) for _ in range(2))
    for kernels, chosen in ((triton, ours), (reference, theirs)):
        kernels.indexer.choose_keys(chosen, torch.empty(6, 4 * pages), *asking, *rest)
    assert torch.equal(ours, theirs)


ROUTING = RoutingSpec(
    experts=384, top_k=6, renormalize=True, corrected=True, root_softplus=True, scale=1.5
)


@pytest.mark.parametrize("kernels", [triton, reference], ids=["triton", "reference"])
@pytest.mark.parametrize("by_token", [False, True], ids=["scores", "table"])
def test_routing_by_the_root_of_a_softplus(device, kernels, by_token):
    """One token's scores are all tiny, and one id lists an expert twice."""
    logits = 3 * torch.randn(5, 384) + torch.tensor([0, -25, 30, -8, 0])[:, None]
    scores, rows = (
        torch.nn.functional.softplus(logits.double()).sqrt(),
        torch.tensor([0, 0, 1, 2, -1]),
    )
    ids, weights = torch.empty(5, 6, dtype=torch.int32), torch.empty(5, 6)
    if by_token:
        table, tokens = torch.randperm(384)[:54].view(9, 6).int(), torch.tensor([8, 0, 3, 8, -1])
        table[3, 4] = table[3, 1]
        kernels.routing.route_by_token(ids, weights, logits, table, tokens, rows, ROUTING)
        chosen = table[tokens].long()
    else:
        kernels.routing.route(ids, weights, logits, bias := torch.randn(384), rows, ROUTING)
        chosen = (scores + bias).topk(6).indices
    shares = 1.5 * torch.nn.functional.normalize(scores.gather(1, chosen), 1, eps=1e-30)
    expected = torch.zeros_like(scores).scatter_add(1, chosen, shares * (rows >= 0)[:, None])
    actual = torch.zeros_like(logits).scatter_add(1, ids.long().clamp(min=0), weights)
    torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=0)
    assert (ids >= 0).sum(1).tolist() == [6, 6, 6 - by_token, 6, 0]
