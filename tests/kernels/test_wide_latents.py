"""The plan that FlashInfer's latent kernel gets, and the results that it gives from it."""

import random

import pytest
import torch

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.reference import latent as reference
from moesaic.kernels.reference import latent_work
from moesaic.kernels.reference.latent_work import WIDTH, Row
from moesaic.kernels.triton.latent_work import share_out_latents
from moesaic.kernels.wide_latents import WideLatents


def as_flashinfer(scratch, table, plan, absorbed, rotated, latents, turned, pages, out, *rest):
    """Follow `BatchMLAPageAttentionHopperKernel`, by its own names, offsets and loop bounds."""
    _, mask, heads, page_size, scale, *_ = rest
    blks_x, blks_y, *offsets, partial_o_at, partial_lse_at = plan
    names = "q_indptr kv_indptr partial_indptr start end partial_start partial_end stride q_len"
    names += " kv_len q_start kv_start kv_end work_indptr"
    ints = table.flatten().tolist()
    p = {name: ints[at // 4 :] for name, at in zip(names.split(), offsets, strict=True)}
    partial_o = scratch[partial_o_at:partial_lse_at].view(out.dtype).view(-1, out.shape[2])
    partial_lse = scratch[partial_lse_at:].view(torch.float32)
    partial_o.fill_(torch.nan)
    assert (mask, blks_x) == (0, -(-heads // 64))
    for work in range(p["work_indptr"][0], p["work_indptr"][blks_y]):
        token, start, end = (p[name][work] for name in ("q_indptr", "kv_start", "kv_end"))
        assert (p["q_len"][work], p["q_start"][work], start % 64) == (1, 0, 0)
        assert start <= end <= p["kv_len"][work]
        keys = p["kv_indptr"][work] * page_size + torch.arange(start, end)
        at = pages.flatten()[keys // page_size].long(), keys % page_size
        scores = scale * (absorbed[token] @ latents[at].T + rotated[token] @ turned[at].T)
        result = scores.softmax(1) @ latents[at]
        if (first := p["partial_indptr"][work]) == -1:
            out[token] = result
        else:
            assert partial_o[first : first + heads].isnan().all()
            partial_o[first : first + heads] = result
            partial_lse[first : first + heads] = scores.logsumexp(1)
    for cta in range(blks_x * blks_y):
        for n, row in enumerate(range(p["start"][cta], p["end"][cta])):
            at = slice(p["partial_start"][cta] + n, p["partial_end"][cta], p["stride"][cta])
            out[divmod(row, heads)] = partial_lse[at].softmax(0) @ partial_o[at]


def drawn_counts(rng, tokens):
    longest = rng.choice([1, 64, 200, 3000])
    return [rng.choice([0, 64, 128, *[rng.randint(1, longest)] * 5]) for _ in range(tokens)]


def stand_in(heads, processors, run=as_flashinfer):
    return WideLatents(run, torch.empty(4 << 20, dtype=torch.uint8), heads, processors)


@pytest.mark.parametrize("seed", range(12))
def test_the_plan_gives_every_token_its_attention(seed):
    rng, rank, rotary = random.Random(seed), 8, 4
    heads, tokens = rng.choice([40, 64, 128]), rng.choice([1, 3, 20])
    attend = stand_in(heads, rng.choice([2, 7, 132]))
    cache, table = torch.randn(800, PAGE_SIZE, rank + rotary), torch.randperm(800).int().view(4, -1)
    query = torch.randn(tokens, heads, rank + rotary).split([rank, rotary], dim=2)
    rows, counts = torch.empty((2, tokens), dtype=torch.int64)
    for _step in range(2):
        counts.copy_(torch.tensor(drawn_counts(rng, tokens)))
        rows.random_(4).masked_fill_(counts == 0, -1)
        actual, expected = torch.full((2, tokens, heads, rank), torch.nan)
        attend.start_step()
        attend(actual, *query, cache, table, rows, counts, None, 0.3)
        reference.latent_attention(expected, *query, cache, table, rows, counts, None, 0.3)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_one_long_context_holds_no_cluster_up():
    counts, table = torch.tensor([1088] * 63 + [131072]), torch.empty(len(Row), WIDTH).int()
    latent_work.share_out_latents(table, torch.arange(64), counts, 8192, 128, 66, 2)
    ends = table[Row.FIRST_PIECE, 1:66].tolist()
    keys = [each.sum() for each in (table[Row.KEY_END] - table[Row.KEY_START]).tensor_split(ends)]
    assert sum(keys) == counts.sum()
    assert max(keys) <= counts.sum() / 66 + 64


@pytest.mark.parametrize(("tokens", "clusters", "size"), [(1, 6, 2), (9, 5, 2), (14, 3, 1)])
def test_the_kernel_writes_the_references_table(device, tokens, clusters, size):
    if device.type == "cuda":
        tokens, clusters = min(20 * tokens, 256), 132 // size
    counts = torch.tensor([*drawn_counts(random.Random(tokens), tokens - 1), 1000])
    rows = torch.randperm(tokens).masked_fill(counts == 0, -1)
    actual, expected = torch.zeros((2, len(Row), WIDTH), dtype=torch.int32)
    share_out_latents(actual, rows, counts, 200, 64 * size, clusters, size)
    latent_work.share_out_latents(expected, rows, counts, 200, 64 * size, clusters, size)
    assert torch.equal(actual, expected)


def test_a_release_that_reads_its_plan_otherwise_is_noticed():
    def without_merging(scratch, table, *rest):
        table[Row.MERGE_END] = table[Row.MERGE_START]
        as_flashinfer(scratch, table, *rest)

    assert stand_in(64, 132).matches_our_kernel(16, 8, torch.float32)
    assert not stand_in(64, 132, without_merging).matches_our_kernel(16, 8, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [64, 128])
def test_flashinfers_kernel_follows_the_plan_in_a_graph(heads):
    from moesaic.graphs.cuda import CudaRecorder
    from moesaic.kernels.flashinfer import wide_latents

    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the kernel is Hopper's")
    with torch.device("cuda"):
        attend = wide_latents(torch.empty(32 << 20, dtype=torch.uint8), heads, torch.bfloat16)
        cache = torch.randn(800, PAGE_SIZE, 576).bfloat16()
        table = torch.randperm(800).int().view(4, -1)
        query = torch.randn(256, heads, 576).bfloat16().split([512, 64], dim=2)
        rows, counts = torch.zeros((2, 256), dtype=torch.int64)
        actual, expected = cache.new_empty((2, 256, heads, 512))
    given = (*query, cache, table, rows, counts, None, 0.07)
    replay = CudaRecorder().capture(lambda _: attend(actual, *given))
    for seed in range(6):
        counts.copy_(torch.tensor(drawn_counts(random.Random(seed), 256)))
        rows.random_(4).masked_fill_(counts == 0, -1)
        replay()
        reference.latent_attention(expected, *given)
        torch.testing.assert_close(actual, expected, atol=0.03, rtol=0.03)
