"""Attention in tiles equals attention token by token, however the tokens share their pages."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from moesaic.core.step import PAGE_SIZE, pages_for
from moesaic.kernels import tile_plan
from moesaic.kernels.inputs import FP8, KvCache, TokenRuns
from moesaic.kernels.reference import attention as plain
from moesaic.kernels.reference import indexer as plain_indexer
from moesaic.kernels.reference import latent as plain_latent
from moesaic.kernels.reference import tiled as reference
from moesaic.kernels.tile_plan import WHOLE, Piece, TilePlanner, Width, Widths, lay_out, most_parts
from moesaic.kernels.triton import indexer, tiled
from moesaic.models.spec import CacheScales
from tests.support.steps import assert_near

BOTH = pytest.mark.parametrize("kernels", [tiled, reference], ids=["triton", "torch"])


def random_rows(rng, sequences, scale=1, most_drafts=15):
    """Sequences under two documents after one system prompt, under a third alone, or on their own.

    They come shuffled, with drafts of which the last may be padding, and two rows pad the step.
    """
    fresh = iter(rng.sample(range(sequences * 20 * scale), sequences * 20 * scale))

    def take(pages):
        return [next(fresh) for _ in range(pages)]

    system = take(rng.randint(1, 3 * scale))
    stems = [system + take(rng.randint(1, 2 * scale)) for _ in range(2)]
    stems += [system, take(rng.randint(1, 4 * scale)), []]
    kinds = [0, 0, 1, *(rng.randrange(5) for _ in range(sequences))][:sequences]
    rng.shuffle(kinds)
    tables, counts, spans = [], [], []
    for kind in kinds:
        span = 1 + rng.choice([0, min(1, most_drafts), rng.randint(0, most_drafts)])
        length = len(stems[kind]) * PAGE_SIZE + rng.choice([1, rng.randint(1, 50 * scale)])
        pages = stems[kind] + take(pages_for(length + span) - len(stems[kind]))
        real = rng.choice([span, rng.randint(1, span)])
        tables += [pages + [0] * (12 * scale - len(pages))] * span
        counts += [length + n if n < real else 0 for n in range(span)]
        spans.append(span)
    groups = [({0, 1, 2}, system), ({0}, stems[0]), ({1}, stems[1]), ({3}, stems[3])]
    prefixes = [
        ([n for n, kind in enumerate(kinds) if kind in under], len(stem) * PAGE_SIZE)
        for under, stem in groups
    ]
    firsts = np.cumsum(spans) - spans
    lengths = np.array(counts)[firsts] + rng.choice([0, 31])  # the host may be off
    counts += [0, 0]
    rows = [n if count else -1 for n, count in enumerate(counts)]
    table = torch.tensor(tables + [[0] * 12 * scale] * 2, dtype=torch.int32)
    return SimpleNamespace(
        runs=TokenRuns(firsts, np.array(spans), lengths, prefixes),
        places=(table, torch.tensor(rows), torch.tensor(counts)),
        tokens=len(counts),
        pages=sequences * 20 * scale,
    )


def rows_for(device, seed):
    rng = random.Random(seed)
    if device.type == "cuda":
        return random_rows(rng, rng.choice([2, 9, 70]), scale=20)
    return random_rows(rng, 2 + seed % 4, most_drafts=(3, 9)[seed % 2])


def with_nan_unless_cached(rows, *entry, dtype, first_key=0):
    cache = torch.full((rows.pages * PAGE_SIZE, *entry), torch.nan)
    table, _, counts = rows.places
    for pages, count in zip(table, counts.tolist(), strict=True):
        cached = (pages[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()[first_key:count]
        cache[cached] = torch.randn(len(cached), *entry)
    return cache.unflatten(0, (-1, PAGE_SIZE)).to(dtype)


def planned(rows, widths, device, window=None):
    if device.type == "cpu":  # so that short contexts are split too
        widths = Widths._make(each._replace(pieces=7, least_keys=16) for each in widths)
    return TilePlanner(widths, rows.tokens, device, window).plan(rows.runs, rows.tokens)


@pytest.fixture(autouse=True)
def _few_programs(monkeypatch, request):
    """The interpreter runs them one by one. Each then takes several pieces."""
    if "device" in request.fixturenames and request.getfixturevalue("device").type == "cpu":
        for module in (tiled, indexer):

            def fewer(*args, launches=module.launches):
                return ((each._replace(programs=2), rest) for each, rest in launches(*args))

            monkeypatch.setattr(module, "launches", fewer)
        monkeypatch.setattr(tiled, "_FEW_TOKENS", 7)


@BOTH
@pytest.mark.parametrize(
    ("seed", "group", "head_dim", "options"),
    [
        (0, 8, 128, {}),
        (1, 4, 64, {"sinks": True}),
        (2, 8, 256, {"first_key": 1}),
        (3, 3, 24, {"fp8": True}),
        (4, 8, 64, {"window": 20, "sinks": True}),
        (5, 7, 128, {"window": 70, "fp8": True, "first_key": 1}),
        (6, 2, 512, {}),
    ],
)
def test_tiles_attend_as_single_tokens_do(device, dtype, kernels, seed, group, head_dim, options):
    rows, first_key, window = (
        rows_for(device, seed),
        options.get("first_key", 0),
        options.get("window"),
    )
    kv_heads = 2 if device.type == "cuda" or head_dim < 128 else 1
    stored = {"dtype": FP8 if "fp8" in options else dtype, "first_key": first_key}
    cache = KvCache(
        *(with_nan_unless_cached(rows, kv_heads, head_dim, **stored) for _ in range(2)),
        sinks=3 * torch.randn(kv_heads * group) if "sinks" in options else None,
        scales=CacheScales(0.5, 0.25) if "fp8" in options else None,
    )
    query = torch.randn(rows.tokens, kv_heads * group, head_dim, dtype=dtype)
    query[rows.places[2] == 0] = torch.nan
    tiles = planned(rows, tiled.attention_widths(query, kv_heads), device, window)
    actual, expected = torch.full((2, *query.shape), torch.nan, dtype=dtype)
    kernels.tiled_attention(actual, query, cache, *rows.places, tiles, 0.15, first_key, window)
    plain.paged_attention(expected, query, cache, *rows.places, 0.15, first_key, window)
    assert_near(actual, expected)


@BOTH
@pytest.mark.parametrize(("seed", "first_key", "fp8"), [(0, 0, False), (3, 1, True), (5, 0, False)])
def test_latent_tiles_attend_as_single_tokens_do(device, dtype, kernels, seed, first_key, fp8):
    rows = rows_for(device, seed)
    heads, rank, rotary = (20 if fp8 else 16, 512, 64) if device.type == "cuda" else (3, 40, 12)
    rotary *= seed != 5
    if tiled.latent_widths(torch.empty(0, heads, rank, dtype=dtype)) is None:
        heads = 8  # the tiles of other cards than Hopper
    stored = FP8 if fp8 else dtype
    cache = with_nan_unless_cached(rows, rank + rotary, dtype=stored, first_key=first_key)
    absorbed = torch.randn(rows.tokens, heads, rank, dtype=dtype)
    rotated = torch.randn(rows.tokens, heads, 16 + rotary, dtype=dtype)[..., 16:]
    tiles = planned(rows, tiled.latent_widths(absorbed), device)
    actual, expected = torch.full((2, *absorbed.shape), torch.nan, dtype=dtype)
    arguments = (absorbed, rotated, cache, *rows.places)
    kernels.tiled_latent_attention(actual, *arguments, tiles, 0.06, first_key)
    plain_latent.latent_attention(expected, *arguments, None, 0.06, first_key)
    assert_near(actual, expected)


@pytest.mark.parametrize(("seed", "first_key", "entries"), [(0, 0, 16), (1, 1, 16), (2, 0, 4)])
def test_tiles_choose_the_keys_that_single_tokens_do(device, dtype, seed, first_key, entries):
    """Small whole numbers, so that scores are exact. The tokens come in two calls."""
    rows = rows_for(device, seed)
    heads, head_dim, top_k = (64, 128, 128) if device.type == "cuda" else (3, 20, 5)
    queries = torch.randint(-2, 3, (rows.tokens, heads, head_dim)).to(dtype)
    weights = torch.randint(-2, 3, (rows.tokens, heads)).to(dtype)
    keys = torch.randint(-1, 2, (rows.pages, entries, head_dim)).to(FP8 if first_key else dtype)
    table, token_rows, counts = rows.places
    counts[1] = -1  # keeps its list
    tiles = planned(rows, indexer.indexer_widths(queries), device)
    actual, expected = torch.full((2, rows.tokens, top_k), 99999, dtype=torch.int32)
    for own in (slice(0, 3), slice(3, rows.tokens)):
        scores = torch.full((own.stop - own.start, table.shape[1] * PAGE_SIZE), torch.nan)
        given = (scores, queries[own], weights[own], keys, table, token_rows[own], counts[own])
        indexer.choose_keys(actual[own], *given, first_key, False, tiles, own.start)
        plain_indexer.choose_keys(expected[own], *given, first_key)
    assert torch.equal(actual, expected)


def pieces_of(table):
    return [Piece(*row[:7]) for row in table[table[0, 0] :].tolist()]


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_covers_every_key_of_every_token_once_within_its_bounds(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(tile_plan, "_MOST_SHARING", rng.choice([10, 1024]))
    rows = random_rows(rng, rng.randint(1, 50), rng.choice([1, 30]), rng.choice([0, 3, 15]))
    narrow = Width(rng.randint(1, 4), rng.randint(1, 260), 64)
    widths = Widths(Width(rng.randint(4, 20), rng.randint(1, 130), 256), narrow)
    table = lay_out(rows.runs, rows.tokens, widths)
    assert len(table) <= len(TilePlanner(widths, rows.tokens, torch.device("cpu")).tiles.table)
    order, first_parts, part_counts = table[1 : 1 + rows.tokens, :3].T
    assert part_counts.sum() <= most_parts(widths, rows.tokens)
    assert (first_parts == part_counts.cumsum() - part_counts).all()
    by_token = [[] for _ in range(rows.tokens)]
    for number, piece in enumerate(pieces_of(table), table[0, 0]):
        assert 0 < piece.tokens <= widths[int(number >= table[0, 1])].tokens
        for token in order[piece.first :][: piece.tokens]:
            by_token[token].append(piece)
    assert by_token[-2:] == [[], []]
    for pieces, count in zip(by_token[:-2], part_counts[:-2], strict=True):
        pieces.sort(key=lambda piece: piece.part)
        assert [piece.part for piece in pieces] == (list(range(count)) or [WHOLE])
        reached = (0, 0)
        for piece in pieces:
            assert (piece.begin, piece.split) == reached
            last = piece.split == piece.splits - 1
            reached = (piece.end, 0) if last else (piece.begin, piece.split + 1)
        assert reached == (tile_plan.ENDLESS, 0)


def test_a_prefix_is_read_once_for_a_tile_by_as_many_pieces_as_fill_the_card():
    """Qwen3-30B-A3B on a Hopper: 64 sequences of 16,640 tokens that share 16,384."""
    runs = TokenRuns(np.arange(64), np.full(64, 1), np.full(64, 16640), [(range(64), 16384)])
    table = lay_out(runs, 64, Widths(Width(16, 33, 256), Width(4, 66, 64)))
    pieces = [(each.tokens, each.begin, each.splits) for each in pieces_of(table)]
    assert pieces == [(16, 0, 8)] * 32 + [(1, 16384, 1)] * 64


def test_drafts_share_their_sequences_pieces():
    runs = TokenRuns(np.array([0]), np.array([4]), np.array([30000]))
    table = lay_out(runs, 4, Widths(Width(16, 66, 256), Width(4, 132, 64)))
    assert [(each.tokens, each.split) for each in pieces_of(table)] == [(4, n) for n in range(128)]
