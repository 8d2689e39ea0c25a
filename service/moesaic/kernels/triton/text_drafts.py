"""Suffix decoding without an index: many programs scan a text, and one counts their matches' votes.

A scan reads 4 bytes of a token, of which attention has just read thousands.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moesaic.core.step import NO_DRAFT, PAGE_SIZE
from moesaic.kernels import text_inputs
from moesaic.kernels.inputs import SlotState, StepInputs
from moesaic.kernels.text_inputs import Texts
from moesaic.kernels.triton.overlap import overlapping, wait_for_earlier

_PAGE, _NO_DRAFT = tl.constexpr(PAGE_SIZE), tl.constexpr(NO_DRAFT)
_LONGEST, _VOTERS = tl.constexpr(text_inputs.LONGEST_MATCH), tl.constexpr(text_inputs.VOTERS)
_CERTAIN, _LEAST = tl.constexpr(text_inputs.CERTAIN), tl.constexpr(text_inputs.LEAST_CHANCE)
_END = tl.constexpr(text_inputs.END_OF_REPLY)
_PLACES = tl.constexpr(1 << 26)  # a match is its length times this, plus its last position
_BLOCK = tl.constexpr(512)  # the positions that a program tries at once
_AGES = tl.constexpr(4)  # the tokens that it compares before it asks whether any match is left
_PROGRAMS = 1024  # of a scan, about
_FEWEST_SPLITS, _MOST_SPLITS = 2, 128  # of a row


@overlapping
@triton.jit(do_not_specialize=["count"])
def _note_tokens(pages, cache_indices, token_ids, count, BLOCK: tl.constexpr):
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at = tl.load(cache_indices + tokens, tokens < count, -1)
    ids = tl.load(token_ids + tokens, tokens < count)
    wait_for_earlier()
    tl.store(pages + at, ids, at >= 0)


def note_tokens(pages: Tensor, inputs: StepInputs) -> None:
    count, block = len(inputs.token_ids), 128
    _note_tokens[(triton.cdiv(count, block),)](
        pages, inputs.cache_indices, inputs.token_ids, count, block
    )


@triton.jit
def _has_sampled(rows, row):
    _, drafts, samples, _, _ = rows
    return (tl.load(drafts + row) >= 0) & (tl.load(samples + row) == 1)


@triton.jit
def _text_of(row, rows, sources, TABLE: tl.constexpr, SPAN: tl.constexpr, WINDOW: tl.constexpr):
    """Return the replies that a row may read and then its own tokens, and the last's position."""
    slots, _, _, room, page_table = rows
    pages, replies, spans, lengths, next_tokens = sources
    slot = tl.load(slots + row)
    length = tl.minimum(tl.load(lengths + slot), tl.load(room + row)).to(tl.int32)
    first = 0 if WINDOW is None else tl.maximum(length + 1 - WINDOW, 0)
    replies, own = replies + tl.load(spans + 2 * slot), tl.load(spans + 2 * slot + 1)
    last, newest = own + length - first, tl.load(next_tokens + slot * SPAN).to(tl.int32)
    return (replies, own, pages, page_table + row * TABLE, first - own, last, newest), last


@triton.jit
def _token_at(at, wanted, text):
    """Return the token at a position. Outside the text, a reply has ended."""
    replies, own, pages, table, shift, last, newest = text
    earlier = tl.load(replies + at, wanted & (at >= 0) & (at < own), _END)
    cached = wanted & (at >= own) & (at < last)
    position = (at + shift).to(tl.uint32)
    page = tl.load(table + position // _PAGE, cached, 0).to(tl.int64)
    token = tl.load(pages + page * _PAGE + position % _PAGE, cached, _END)
    return tl.where(at < own, earlier, tl.where(at == last, newest, token))


@overlapping
@triton.jit
def _match(matches, rows, sources, TABLE: tl.constexpr, SPAN: tl.constexpr, WINDOW: tl.constexpr):
    """Find each voter's best match in this program's blocks."""
    row, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    sampled = _has_sampled(rows, row)
    wait_for_earlier()
    if sampled:
        text, last = _text_of(row, rows, sources, TABLE, SPAN, WINDOW)
        if split * _BLOCK < last:
            best = tl.zeros((_BLOCK,), tl.int32)
            for start in range(split * _BLOCK, last, splits * _BLOCK):
                ends = start + tl.arange(0, _BLOCK)
                going, age = ends < last, 0
                while age < _LONGEST:
                    wanted = going
                    for _ in tl.static_range(_AGES):
                        token = _token_at(last - age, age >= 0, text)
                        going &= (_token_at(ends - age, wanted, text) == token) & (token != _END)
                        age += 1
                        best = tl.maximum(best, tl.where(going, age * _PLACES + ends, 0))
                    age = tl.where(tl.max(going.to(tl.int32)) > 0, age, _LONGEST)
            voters = matches + (row * splits + split) * _VOTERS + tl.arange(0, _VOTERS)
            tl.store(voters, tl.max(best.reshape(_BLOCK // _VOTERS, _VOTERS), 0))


@overlapping
@triton.jit(do_not_specialize=["splits"])
def _vote(
    strengths,
    matches,
    splits,
    rows,
    sources,
    TABLE: tl.constexpr,
    SPAN: tl.constexpr,
    WINDOW: tl.constexpr,
    SPLITS: tl.constexpr,
):
    row, count = tl.program_id(0).to(tl.int64), 0
    sampled = _has_sampled(rows, row)
    wait_for_earlier()
    if sampled:
        text, last = _text_of(row, rows, sources, TABLE, SPAN, WINDOW)
        each = tl.arange(0, SPLITS)[:, None]
        at = (row * splits + each) * _VOTERS + tl.arange(0, _VOTERS)[None, :]
        voters = tl.max(tl.load(matches + at, (each < splits) & (each * _BLOCK < last), 0), 0)
        ends, columns = voters % _PLACES, tl.arange(0, triton.next_power_of_2(SPAN))
        drafts, chance = (
            tl.full(columns.shape, _NO_DRAFT, tl.int32),
            tl.full((), _CERTAIN, tl.int32),
        )
        going = tl.max(voters) > 0
        while going:
            tokens = _token_at(ends + 1 + count % tl.maximum(last - ends, 1), voters > 0, text)
            sizes = tl.minimum(voters // _PLACES + count, _LONGEST)
            weights = tl.where((voters > 0) & (tokens != _END), sizes * sizes, 0)
            votes = tl.sum(tl.where(tokens[:, None] == tokens[None, :], weights[:, None], 0), 0)
            most, total = tl.max(votes), tl.sum(weights)
            leader = tl.max(tl.where(votes == most, voters, 0))
            token = tl.max(tl.where(voters == leader, tokens, _END))
            size = tl.minimum(leader // _PLACES + count, _LONGEST)
            chance = chance * most * 2 * size // (tl.maximum(total, 1) * (2 * size + 3))
            count += (chance >= _LEAST).to(tl.int32)
            drafts = tl.where((columns == count) & (chance >= _LEAST), token, drafts)
            voters = tl.where(tokens == token, voters, 0)
            going = (chance >= _LEAST) & (count < SPAN - 1)
        next_tokens = sources[4] + tl.load(rows[0] + row) * SPAN
        tl.store(next_tokens + columns, drafts, (columns > 0) & (columns < SPAN))
    tl.store(strengths + row, count)


def draft_from_text(strengths: Tensor, state: SlotState, texts: Texts, inputs: StepInputs) -> None:
    count, table = len(strengths), inputs.page_table
    splits = min(max(_PROGRAMS // count, _FEWEST_SPLITS), _MOST_SPLITS)
    matches = strengths.new_empty((count, splits, text_inputs.VOTERS), dtype=torch.int32)
    # Not whole tuples: each tensor adds to the launch, which a step with prompts makes eagerly.
    rows = inputs.slots, inputs.drafts, inputs.samples, inputs.room, table
    sources = texts.pages, texts.replies, texts.spans, state.lengths, state.next_tokens
    shared = rows, sources, table.stride(0), state.next_tokens.shape[1], texts.window
    _match[(count, splits)](matches, *shared)
    _vote[(count,)](strengths, matches, splits, *shared, _MOST_SPLITS)
