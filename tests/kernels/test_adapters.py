"""The adapters' kernels, against products in float64."""

from itertools import pairwise

import pytest
import torch

from moesaic.core.adapters import NO_ADAPTER
from moesaic.core.quantization import FP8_BLOCK
from moesaic.kernels.adapter_inputs import NO_ROW, Factors, count_tiles, fill_tiles
from moesaic.kernels.reference import adapters as plain
from moesaic.kernels.reference import pairs as plain_pairs
from moesaic.kernels.reference.activation import activated
from moesaic.kernels.reference.fp8 import to_fp8
from moesaic.kernels.triton import adapters as fast
from moesaic.kernels.triton import pairs as fast_pairs
from moesaic.models.spec import SWIGLU


def tiles_of(groups, count, size):
    tiles = torch.empty((count_tiles(len(groups), count, size), 1 + size), dtype=torch.int32)
    fill_tiles(tiles, groups)
    return tiles


def random_factors(ranks, edges, inputs, dtype, experts=None):
    """Return them, and each slot's and expert's whole update. `ranks` is by slot and segment."""
    values, table, wholes, size = [], [], [], 0
    for own in ranks:
        a = (torch.randn(experts or 1, sum(own), inputs) / inputs**0.5).to(dtype)
        b = (torch.randn(experts or 1, max(own), edges[-1]) / 4).to(dtype)
        firsts = [sum(own[:n]) for n in range(len(own))]
        parts = [
            b[:, :rank, start:end].double().mT @ a[:, first : first + rank].double()
            for first, rank, (start, end) in zip(firsts, own, pairwise(edges), strict=True)
        ]
        wholes += torch.cat(parts, dim=1).unbind()
        values.append(block := torch.cat([a.flatten(1), b.flatten(1)], dim=1))
        segments = [x for pair in zip(firsts, own, strict=True) for x in pair]
        table.append([size, size + a[0].numel(), block.shape[1], sum(own), *segments])
        size += block.numel()
    flat, most = torch.cat([each.flatten() for each in values]), max(map(sum, ranks))
    return Factors(flat, torch.tensor(table), edges, most, experts), wholes


@pytest.mark.parametrize("seed", range(20))
def test_tiles_hold_each_row_once_under_its_group(seed):
    torch.manual_seed(seed)
    rows, count, size = (int(torch.randint(1, most, ())) for most in (200, 30, 20))
    groups = torch.randint(NO_ROW, count - 1, (rows,), dtype=torch.int32)
    tiles = tiles_of(groups, count, size)
    found = [(row, tile[0]) for tile in tiles.tolist() for row in tile[1:] if row >= 0]
    assert sorted(found) == [pair for pair in enumerate(groups.tolist()) if pair[1] != NO_ROW]


@pytest.mark.parametrize("kernels", [plain, fast], ids=["reference", "triton"])
@pytest.mark.parametrize(
    ("size", "edges", "activation", "experts"),
    [(16, (0, 264, 280, 304), None, None), (64, (0, 72, 144), SWIGLU, None), (1, (0, 40), None, 2)],
    ids=["three projections", "gated", "experts"],
)
def test_updates(kernels, size, edges, activation, experts, device, dtype):
    on_gpu, segments = device.type == "cuda", len(edges) - 1
    rows, inputs = (600, 4104) if on_gpu else (4 if experts else 22, 264 if size == 16 else 72)
    ranks = [(3, 0, 20)[-segments:], (17, 16, 0)[:segments]]
    factors, wholes = random_factors(ranks, edges, inputs, dtype, experts)
    groups = torch.arange(rows, dtype=torch.int32) % (1 + len(wholes)) + NO_ADAPTER
    groups[1] = NO_ROW if experts else 0
    sharing, shares = (2, torch.rand(rows // 2, 2)) if experts else (1, None)
    x = torch.randn(rows // sharing, inputs).to(dtype)
    product = torch.randn(rows, edges[-1] + 8).to(dtype)[:, :-8]
    expected = product.double()
    for row, group in enumerate(groups.tolist()):
        share = 1 if shares is None else shares.flatten()[row]
        expected[row] += share * wholes[group] @ x[row // sharing].double() if group >= 0 else 0
    out = product.new_empty((rows, edges[-1] // 2)) if activation else product
    tiles = tiles_of(groups, 1 + len(wholes), size)
    kernels.add_updates(out, product, x, tiles, factors, activation, shares)
    expected = activated(expected, activation) if activation else expected
    error = 0.04 if on_gpu else 1e-5
    torch.testing.assert_close(out.double(), expected, atol=error, rtol=error)


@pytest.mark.parametrize("kernels", [plain, fast], ids=["reference", "triton"])
def test_a_tokens_adapter_travels_in_its_weights(kernels, device):
    slots, held = (torch.tensor(x, dtype=torch.int32) for x in ([6, -1, 0], [4, 9, 2]))
    ids = torch.tensor([[2, 0], [1, -1], [-1, 1]], dtype=torch.int32)
    marked = (weights := torch.tensor([[0.3, 0.7], [0.9, 0.1], [0.0, 1.0]])).clone()
    kernels.mark_routes(marked, slots, 7)
    torch.testing.assert_close(marked, weights, atol=1e-30, rtol=1e-6)
    kernels.tile_pairs(tiles := ids.new_empty((6, 2)), ids, marked, held, 7, 10)
    assert tiles.tolist() == [[62, 0], [64, 1], [NO_ADAPTER, 2], [NO_ROW, -1], [NO_ROW, -1], [9, 5]]


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
def test_each_of_the_experts_products_alone(second, fp8, device, dtype):
    ids = torch.tensor([[2, 0], [1, -1], [0, 1]], dtype=torch.int32)
    stack, bias = (torch.randn(3, 160, 128) / 8).to(dtype), torch.randn(3, 160).to(dtype)
    x = torch.randint(-7, 8, (6 if second else 3, 128)).to(dtype) / 4  # which FP8 holds exactly
    shares = torch.rand(3, 2) if second else None
    results = [x.new_zeros((6, 160)) for _ in range(2)]
    for kernels, out in zip((plain_pairs, fast_pairs), results, strict=True):
        kernels.multiply_pairs(
            out, x, ids, shares, to_fp8(stack, FP8_BLOCK) if fp8 else stack, bias, 1
        )
    error = 0.04 if device.type == "cuda" else 1e-5
    torch.testing.assert_close(*results, atol=error, rtol=0)
