import pytest
import torch

from moesaic.core.step import PAGE_SIZE, pages_for
from moesaic.kernels.inputs import FP8, BlockMask, KvCache
from moesaic.kernels.reference import block_attention as reference
from moesaic.kernels.triton import block_attention as kernels
from tests.support.steps import assert_near


@pytest.mark.parametrize(
    ("size", "heads", "mask", "programs", "fp8"),
    [
        (16, 10, BlockMask(causal=False), 36, False),
        (3, 4, BlockMask(causal=True, context=40), 1, True),
        (7, 2, BlockMask(causal=True, context=70, window=70), 12, False),
        (5, 6, BlockMask(causal=False, context=3, window=3), 1, False),
    ],
)
def test_it_matches_the_reference(device, dtype, monkeypatch, size, heads, mask, programs, fp8):
    """The rows are a long context, a short one and padding. Unread keys are NaN."""
    counts, head_dim = ([3000, 2, 0], 128) if device.type == "cuda" else ([150, 2, 0], 24)
    monkeypatch.setattr(kernels, "_PROGRAMS", programs)
    table = torch.randperm(3 * pages_for(counts[0]), dtype=torch.int32).view(3, -1)
    pages = torch.full((2, table.numel(), PAGE_SIZE, 2, head_dim), torch.nan, dtype=dtype)
    for row, count in enumerate(counts[:2]):
        held = torch.arange(max(count - 1 - (mask.context or count), 0), count - 1)
        at = table[row, held // PAGE_SIZE].long(), held % PAGE_SIZE
        pages[:, at[0], at[1]] = torch.randn(2, len(held), 2, head_dim, dtype=dtype)
    own = torch.randn(2, pages_for(3 * size), PAGE_SIZE, 2, head_dim, dtype=dtype)
    query = torch.randn(3 * size, heads, head_dim, dtype=dtype)
    caches = KvCache(*pages.to(FP8 if fp8 else dtype)), KvCache(*own)
    actual, expected = torch.full((2, *query.shape), torch.nan, dtype=dtype)
    for module, out in ((kernels, actual), (reference, expected)):
        module.block_attention(out, query, *caches, table, torch.tensor(counts), 0.2, mask)
    assert_near(actual, expected)
