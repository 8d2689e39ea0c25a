"""Compiles single launches without a card or an engine, and prints their variants.

python -m tests.support.lone_launches CAPABILITY delta:128:128 prompts:32 spans:72 …
"""

import json
import sys
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import torch

from moesaic.core.quantization import MXFP4, NVFP4, int4
from moesaic.core.step import Capacity, GraphMode, PageGroup, StepPlan, StepShape
from moesaic.kernels import cards
from moesaic.kernels.compressed_inputs import CompressedCache, IndexQueries, Paged, Pooling
from moesaic.kernels.delta_inputs import Chunks, DeltaWeights, new_state
from moesaic.kernels.inputs import FP8, BlockMask, Fp8Matrix, KvCache, StepInputs
from moesaic.kernels.move_inputs import PageParts
from moesaic.kernels.stream_inputs import Mixer
from moesaic.kernels.text_inputs import Texts
from moesaic.kernels.tile_plan import TilePlanner
from moesaic.kernels.triton import indexer, tiled
from moesaic.kernels.triton.block_attention import block_attention
from moesaic.kernels.triton.compressed import cache_shared_keys, compress, shelve_entries
from moesaic.kernels.triton.compressed_attention import compressed_attention
from moesaic.kernels.triton.delta_decode import delta_decode
from moesaic.kernels.triton.delta_prefill import delta_prefill
from moesaic.kernels.triton.experts import run_experts
from moesaic.kernels.triton.four_bit import four_bit_linear, run_four_bit_experts
from moesaic.kernels.triton.fp8 import run_fp8_experts
from moesaic.kernels.triton.indexer import choose_keys
from moesaic.kernels.triton.latent import expanded_attention
from moesaic.kernels.triton.logits import rescore_best
from moesaic.kernels.triton.moves import move_pages
from moesaic.kernels.triton.prompt_attention import gather_pages, prompt_attention
from moesaic.kernels.triton.sampling import sample
from moesaic.kernels.triton.step import advance, locate_tokens
from moesaic.kernels.triton.streams import mix_streams
from moesaic.kernels.triton.text_drafts import draft_from_text, note_tokens
from moesaic.kernels.triton.vision import span_attention
from moesaic.models.spec import (
    SWIGLU,
    CompressedSpec,
    DeltaNetSpec,
    IndexerSpec,
    KdaSpec,
    Mamba2Spec,
    RopeSpec,
    StreamsSpec,
)
from moesaic.quant.four_bit import FourBit
from tests.support.steps import filled_step
from tests.support.without_a_card import compile_in_place_of_launching, compiled, describe

TOKENS, HEADS = 64, 32
INDICES = torch.zeros(16, dtype=torch.int64)
PLACES = INDICES.int()[None], INDICES, INDICES


def halves(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def delta(key_dim, value_dim):
    config = DeltaNetSpec(
        key_heads=16, value_heads=HEADS, key_dim=key_dim, value_dim=value_dim, conv_width=4
    )
    _prefill(config, DeltaWeights(halves(config.channels, 4), *torch.empty(3, 128)))


def mamba(key_dim, value_dim):
    sizes = {"value_heads": HEADS, "key_dim": key_dim, "value_dim": value_dim}
    config, floats = (
        Mamba2Spec(key_heads=8, **sizes, conv_width=4, conv_bias=True),
        torch.empty(128),
    )
    conv, bias = halves(config.channels, 4), halves(config.channels)
    _prefill(config, DeltaWeights(conv, floats, floats, None, bias, floats))


def kda(heads, size, drafts):
    """Prefill, then decode for few sequences and for many."""
    sizes = {"key_heads": heads, "value_heads": heads, "key_dim": size, "value_dim": size}
    config = KdaSpec(**sizes, conv_width=4, floor=-5.0)
    weights = DeltaWeights(halves(config.channels, 4), *torch.empty(3, 128), floor=config.floor)
    _prefill(config, weights)
    inputs = StepInputs(*[INDICES] * len(StepInputs._fields))
    for rows in (1, 256):
        out, projected = halves(rows, heads, size), halves(rows, config.projected_size)
        state = new_state(config, drafts, (1,), out)
        delta_decode(out, state, projected, weights, inputs, 1e-6, False)


def _prefill(config, weights):
    out = halves(TOKENS, config.value_heads, config.value_dim)
    projected = halves(TOKENS, config.projected_size)
    chunks = Chunks(*[INDICES] * len(Chunks._fields))
    delta_prefill(out, new_state(config, 0, (1,), out), projected, weights, chunks, 1e-6)


def prompts(head_dim):
    query, cache = halves(TOKENS, HEADS, head_dim), halves(2, 1, 16, 8, head_dim)
    lengths = dict.fromkeys(("query_ends", "query_lens", "seq_lens"), INDICES)
    inputs = SimpleNamespace(page_table=INDICES.int()[None], **lengths)
    for dtype in (query.dtype, FP8):
        prompt_attention(query, query, KvCache(*cache.to(dtype)), inputs, 0, 1.0)


def blocks(head_dim, fp8):
    """Launch a drafter's blocks, with the context split and whole."""
    cache, table = halves(2, 1, 16, 4, head_dim), INDICES.int()[None]
    for rows, size, dtype, mask in (
        (1, 16, cache.dtype, BlockMask(causal=False)),
        (64, 16, FP8 if fp8 else cache.dtype, BlockMask(causal=True, context=2048, window=2048)),
        (8, 4, cache.dtype, BlockMask(causal=True, context=2048)),
    ):
        query, counts = halves(rows * size, HEADS, head_dim), INDICES.new_zeros(rows)
        caches = KvCache(*cache.to(dtype)), KvCache(*cache)
        block_attention(query, query, *caches, table, counts, 1.0, mask)


def _cache_types():
    return (torch.bfloat16, FP8)[: 1 + cards.has_fp8(None)]


def _tiles(widths):
    return TilePlanner(widths, TOKENS, torch.device("cpu")).tiles


def tiles(head_dim, group, window=0):
    query, cache = halves(TOKENS, 2 * group, head_dim), halves(2, 1, 16, 2, head_dim)
    if widths := tiled.attention_widths(query, 2):
        for dtype in _cache_types():
            own = KvCache(*cache.to(dtype), torch.empty(2 * group) if window else None)
            tiled.tiled_attention(
                query, query, own, *PLACES, _tiles(widths), 1.0, 0, window or None
            )


def latent_tiles(heads, rotary=64):
    absorbed, rotated = halves(TOKENS, heads, 512), halves(TOKENS, heads, 128 + rotary)[..., 128:]
    plan = _tiles(tiled.latent_widths(absorbed))
    for dtype in _cache_types():
        cache = halves(1, 16, 512 + rotary).to(dtype)
        tiled.tiled_latent_attention(absorbed, absorbed, rotated, cache, *PLACES, plan, 1.0)


def index_tiles(heads, entries):
    queries, keys = halves(TOKENS, heads, 128), halves(1, entries, 128)
    results = torch.empty(TOKENS, 2048, dtype=torch.int32), torch.empty(TOKENS, 4096)
    plan = _tiles(indexer.indexer_widths(queries))
    choose_keys(*results, queries, halves(TOKENS, heads), keys, *PLACES, tiles=plan)


def gather(head_dim):
    for dtype in (torch.bfloat16, FP8):
        cache = KvCache(*halves(2, 1, 16, 4, head_dim).to(dtype))
        gather_pages(halves(2, 16, 4, head_dim), cache, INDICES.int()[None, :3])


def expanded(nope_dim, value_dim):
    query, both = halves(TOKENS, 20, nope_dim + 64), halves(TOKENS, 20, nope_dim + value_dim)
    results = halves(TOKENS, 20, value_dim), torch.empty(TOKENS, 20)
    expanded_attention(*results, query, query, both[..., nope_dim:], 1.0, True)


def spans(head_dim):
    out = halves(TOKENS, 16, head_dim)
    span_attention(out, halves(TOKENS, 3, 16, head_dim), INDICES.int())


def compressed(heads, fp8_cache):
    """Launch a step of each of DeepSeek-V4's kinds of attention, for one token and for many."""
    rope, dtype = RopeSpec(dim=64, theta=1), FP8 if fp8_cache else torch.bfloat16
    sizes = {"query_rank": 1024, "groups": 8, "group_rank": 1024, "window": 128, "rope": rope}
    window = CompressedSpec(heads=heads, head_dim=512, **sizes)
    sparse = replace(window, ratio=4, indexer=IndexerSpec(heads=64, head_dim=128, top_k=512))
    rotary, gain = torch.empty(16, 64), halves(512)
    for spec, tokens in product((window, sparse, replace(window, ratio=128)), (1, 512)):
        lengths = ("token_rows", "key_counts", "cache_indices", "positions")
        by_token = dict.fromkeys(lengths, INDICES.new_zeros(tokens))
        inputs = SimpleNamespace(page_table=INDICES.int()[None], **by_token)
        pages = {
            name: halves(1, 16 // each.ratio, *each.shape).to(gain.dtype if each.exact else dtype)
            for name, each in spec.named_caches().items()
        }
        cache = CompressedCache(**{name: Paged(x, inputs) for name, x in pages.items()})
        asked, key = halves(tokens, spec.queries_size), halves(tokens, 1536)[:, 1024:]
        pooled, indexing, chosen = halves(tokens, 16) if spec.ratio else None, None, None
        if spec.indexer:
            indexing = IndexQueries(halves(tokens, 64, 128), halves(tokens, 64))
            chosen = INDICES.int().new_empty(tokens, 512)
            for paged, size in ((cache.entries, 512), (cache.index_keys, 128)):
                pooling = Pooling(torch.empty(4, 2 * size), gain[:size], 2048 * (size == 128))
                compress(paged, cache.sources, pooling, rotary, 1e-6)
            places = inputs.page_table, inputs.token_rows, inputs.key_counts
            choose_keys(chosen, torch.empty(tokens, 32768), *indexing, pages["index_keys"], *places)
        elif spec.ratio:
            compress(
                cache.newest, cache.sources, Pooling(torch.empty(128, 512), gain, 0), rotary, 1e-6
            )
            shelve_entries(cache.entries, cache.newest, 128, 1)
        cache_shared_keys(*cache[:2], indexing, asked, key, gain, pooled, rotary, 1e-6)
        rest = cache, chosen, torch.empty(heads), rotary, spec, 1e-6
        compressed_attention(halves(tokens, heads, 512), asked, *rest)


def streams(width):
    spec = StreamsSpec(eps=1e-6, sinkhorn_iterations=20)
    for tokens, shares in ((1, 24), (1, 4), (2048, 24), (2048, 0)):
        x, own = halves(tokens, width), halves(tokens, 4, width)
        mixer = Mixer(torch.empty(shares, 4 * width), torch.empty(shares), torch.empty(3))
        mixer = mixer if shares else None
        mix_streams(x, own, torch.empty(tokens, 5, 4), own, x, mixer, x[0], spec, 1e-6)


def four_bit(scheme, depth, *counts):
    """Launch an MLP's first product and a layer of experts, for these numbers of tokens."""
    scheme = (int4(128, zero_points=False), int4(32, zero_points=True), MXFP4, NVFP4)[scheme]
    format = FourBit(scheme)

    def matrix(*shape):
        params = format.declare(shape)
        return format.matrix(
            {name: torch.empty_like(x, device="cpu") for name, x in params.items()}
        )

    dense, stacks = matrix(4096, depth), (matrix(16, 512, depth), matrix(16, depth, 256))
    for tokens in counts:
        x, ids = halves(tokens, depth), torch.zeros(tokens, 4, dtype=torch.int32)
        four_bit_linear(halves(tokens, 2048), x, dense, None, SWIGLU)
        run_four_bit_experts(x, x, ids, ids.float(), *stacks)


def spread_experts(bits, spread, *counts):
    """Launch a rank's 8 experts, of DeepSeek-V4-Flash's size, for these numbers of rows."""
    shapes = (8, 4096, 4096), (8, 4096, 2048)
    for tokens in counts:
        x, ids = halves(tokens, 4096), torch.zeros(tokens, 6, dtype=torch.int32)
        if bits == 16:
            run_experts(x, x, ids, ids.float(), *(halves(*each) for each in shapes), spread)
        elif bits == 8:
            stacks = [
                Fp8Matrix(torch.empty(n, h, w, dtype=FP8), torch.empty(n, h // 128, w // 128), 128)
                for n, h, w in shapes
            ]
            run_fp8_experts(x, x, None, ids, ids.float(), *stacks, spread)
        else:
            format = FourBit(MXFP4)
            stacks = [
                format.matrix({name: torch.empty_like(each, device="cpu") for name, each in params})
                for params in (format.declare(shape).items() for shape in shapes)
            ]
            run_four_bit_experts(x, x, ids, ids.float(), *stacks, spread)


def picks(vocab, drafts, window):
    """Launch the sampler and the search for text drafts."""
    capacity = Capacity(2, 16, 1 << 18, (PageGroup(1),), max_drafts=drafts)
    shape, cpu = StepShape(GraphMode.DECODE, 2), torch.device("cpu")
    inputs, _, state = filled_step(StepPlan(), shape, cpu, capacity, vocab)
    sample(INDICES[:2], halves(2, vocab), 1.0, inputs, state)
    note_tokens(INDICES.int(), inputs)
    draft_from_text(INDICES[:2], state, Texts(*[INDICES.int()] * 3, window or None), inputs)


def moves(*sizes):
    parts = PageParts.of([torch.empty((4, size), dtype=torch.uint8) for size in sizes])
    host = torch.empty((4, parts.page_bytes), dtype=torch.uint8)
    for to_host in (True, False):
        move_pages(parts, host, INDICES.view(2, 8), to_host)


def verify(drafts):
    """Launch what the length of drafts reaches, at Qwen3.5-35B's sizes."""
    capacity = Capacity(256, 8192, 1 << 18, (PageGroup(1),), max_drafts=drafts)
    shape, cpu = StepShape(GraphMode.DECODE, 64), torch.device("cpu")
    inputs, _, slots = filled_step(StepPlan(), shape, cpu, capacity)
    locate_tokens(inputs, slots)
    advance(slots, inputs.accepted, inputs)
    rescore_best(halves(2, 248320), halves(2, 2048), halves(1, 2048).expand(248320, -1))
    spec = DeltaNetSpec(key_heads=16, value_heads=HEADS, key_dim=128, value_dim=128, conv_width=4)
    weights = DeltaWeights(halves(spec.channels, 4), *torch.empty(3, 128))
    out, projected = halves(64, HEADS, 128), halves(64, spec.projected_size)
    for verifies in (False, True):
        state = new_state(spec, drafts, (1,), out)
        delta_decode(out, state, projected, weights, inputs, 1e-6, verifies)


if __name__ == "__main__":
    compile_in_place_of_launching(int(sys.argv[1]), 132)
    for name, *sizes in (each.split(":") for each in sys.argv[2:]):
        globals()[name](*map(int, sizes))
    print(json.dumps(list(map(describe, compiled.values()))))
