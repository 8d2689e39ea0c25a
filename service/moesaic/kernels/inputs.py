"""The tensors that kernels read in a step. This is the one declaration of the buffer registry."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, NamedTuple, get_type_hints

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.core.quantization import FP8_BLOCK, Codebook
from moesaic.models.spec import CacheScales, MropeSections

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


class Dim(Enum):
    """A dimension of a buffer, whose size the capacity or the model sets."""

    ROWS = auto()
    TOKENS = auto()
    PAGES = auto()
    HIDDEN = auto()
    PATCHES = auto()
    PIXELS = auto()  # the bytes of a patch


@dataclass(frozen=True, slots=True)
class Buffer:
    """The declaration of a static input tensor: its type, its shape and its padding value."""

    dtype: torch.dtype | None  # None is the model's
    shape: tuple[Dim | int, ...]
    padding: float
    by_group: bool = False  # each page group has its own

    def sizes(self, dims: Mapping[Dim, int]) -> list[int]:
        return [dims[dim] if isinstance(dim, Dim) else dim for dim in self.shape]


def registry_of(inputs: type) -> dict[str, Buffer]:
    hints = get_type_hints(inputs, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


def _row(dtype: torch.dtype, padding: float) -> Buffer:
    return Buffer(dtype, (Dim.ROWS,), padding)


class StepInputs(NamedTuple):
    """Views of the static buffers, cut to one step. All of it is rewritten before each step.

    A piecewise graph may read only what is by token, since its number of rows varies.
    Each page group has a StepInputs of its own. They share all buffers but those `by_group`.
    """

    # Written by the host.
    slots: Annotated[Tensor, _row(torch.int64, -1)]
    decodes: Annotated[Tensor, _row(torch.int64, 0)]  # 1 if the row's phase is decode or verify
    # How many drafts follow, each in a row of its own. In those rows it is -1.
    drafts: Annotated[Tensor, _row(torch.int64, -1)]
    draft_index: Annotated[Tensor, _row(torch.int64, 0)]  # n in the row of the nth draft
    # The positions that the row has pages for. A draft past them is padding.
    room: Annotated[Tensor, _row(torch.int64, 0)]
    states: Annotated[Tensor, _row(torch.int64, -1)]
    position_shift: Annotated[Tensor, _row(torch.int64, 0)]  # of the text after the row's images
    # A decode or verify row of this length saves its state there.
    snapshot_lens: Annotated[Tensor, _row(torch.int64, -1)]
    snapshot_states: Annotated[Tensor, _row(torch.int64, -1)]
    query_lens: Annotated[Tensor, _row(torch.int64, 0)]
    query_ends: Annotated[Tensor, _row(torch.int64, 0)]  # one past the row's last token
    samples: Annotated[Tensor, _row(torch.int64, 0)]  # 1 if the row's sampled token counts
    noise_key: Annotated[Tensor, _row(torch.int64, 0)]
    top_k: Annotated[Tensor, _row(torch.int64, 0)]
    penalized: Annotated[Tensor, _row(torch.int64, 0)]
    biased: Annotated[Tensor, _row(torch.int64, 0)]
    # While the row is shorter than `masked_below`, it samples under this row of the masks.
    mask_rows: Annotated[Tensor, _row(torch.int64, 0)]
    masked_below: Annotated[Tensor, _row(torch.int64, 0)]
    temperature: Annotated[Tensor, _row(torch.float32, 0)]
    top_p: Annotated[Tensor, _row(torch.float32, 1)]
    min_p: Annotated[Tensor, _row(torch.float32, 0)]
    presence_penalty: Annotated[Tensor, _row(torch.float32, 0)]
    frequency_penalty: Annotated[Tensor, _row(torch.float32, 0)]
    repetition_penalty: Annotated[Tensor, _row(torch.float32, 1)]
    # Read only from a row's window to its length, so padding and stale entries own nothing.
    page_table: Annotated[Tensor, Buffer(torch.int32, (Dim.ROWS, Dim.PAGES), 0, by_group=True)]

    # Written by the host for prefill rows, and by the device for decode rows.
    seq_lens: Annotated[Tensor, _row(torch.int64, 0)]  # this step's tokens included
    token_ids: Annotated[Tensor, Buffer(torch.int64, (Dim.TOKENS,), -1)]

    # Written by the device.
    accepted: Annotated[Tensor, _row(torch.int64, 0)]  # of the drafts that follow the row
    token_rows: Annotated[Tensor, Buffer(torch.int64, (Dim.TOKENS,), -1)]
    key_counts: Annotated[Tensor, Buffer(torch.int64, (Dim.TOKENS,), 0)]  # keys that a token sees
    # Where a token's keys go: its page times PAGE_SIZE, plus its place in the page.
    cache_indices: Annotated[Tensor, Buffer(torch.int64, (Dim.TOKENS,), -1, by_group=True)]
    # At a sequence's first token in this step: where the hidden state before it is carried. That is
    # the row's slot, or after a full page, the number of slots plus that page.
    carried_at: Annotated[Tensor, Buffer(torch.int64, (Dim.TOKENS,), -1, by_group=True)]
    # One past the last position of the token's image, or 0. The host rewrites prompts with images.
    image_ends: Annotated[Tensor, Buffer(torch.int64, (Dim.TOKENS,), 0)]
    # Time, height and width, which are equal for text. The host rewrites prompts with images.
    positions: Annotated[Tensor, Buffer(torch.int64, (3, Dim.TOKENS), 0)]
    embeddings: Annotated[Tensor, Buffer(None, (Dim.TOKENS, Dim.HIDDEN), 0)]


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


class SlotState(NamedTuple):
    """What the device keeps about each running sequence from step to step."""

    lengths: Tensor  # [slots] int64, tokens in the KV cache
    next_tokens: Tensor  # [slots, 1 + max_drafts] int64: the last one sampled, then the drafts
    # [slots, vocab] int32: twice the count in the output, plus 1 if in the prompt.
    occurrences: Tensor  # valid only in the slots of penalized rows
    biases: Tensor  # [slots, vocab] float32, valid only in the slots of biased rows
    # [slots + rows, vocab / 32] int32, a bit for each token that may be sampled. First come the
    # slots' own, for min_tokens, and then those of this step's rows under a grammar.
    masks: Tensor


class TokenRuns(NamedTuple):
    """Runs of adjacent tokens that each belong to one sequence, as a token and its drafts do."""

    firsts: NDArray[np.int64]
    counts: NDArray[np.int64]
    lengths: NDArray[np.int64]  # of their sequences, roughly
    # Some runs, by number, and the tokens that they share. Each comes before those within it.
    prefixes: Sequence[tuple[Sequence[int], int]] = ()


class HostRows(NamedTuple):
    """What the host knows exactly: how many rows decode, and all about the prefill rows."""

    num_decodes: int
    query_lens: NDArray[np.int64]
    seq_lens: NDArray[np.int64]
    page_table: NDArray[np.int32]
    states: NDArray[np.int64]
    snapshots: dict[int, int]  # the state to save after a token, by its index in the step
    verifies: bool = False  # whether a decode may have drafts. It holds for all replays of a graph.
    decode_runs: TokenRuns | None = None  # if the decode rows attend in tiles. That holds likewise.
    first_token: int = 0  # if these are the rows of a step's second half

    @classmethod
    def of_decodes(cls, rows: int, first_token: int) -> "HostRows":
        none, no_pages = np.empty(0, np.int64), np.empty((0, 0), np.int32)
        return cls(rows, none, none, no_pages, none, {}, first_token=first_token)


class KvCache(NamedTuple):
    """One layer's keys and values, each [pages, PAGE_SIZE, kv_heads, head_dim]."""

    keys: Tensor
    values: Tensor
    sinks: Tensor | None = None  # [heads] float32: the score of one more key, whose value is zero
    scales: CacheScales | None = None


class BlockMask(NamedTuple):
    """Which keys the tokens of a drafter's block see."""

    causal: bool  # or each sees the whole block
    context: int | None = None  # the most keys before the block
    window: int | None = None  # the most keys up to the token's own


class Rotary(NamedTuple):
    table: Tensor  # float32 [positions, rotary_dim]: each position's cosines, then its sines
    mrope: MropeSections | None = None
    proportional: bool = False  # a pair's columns are half a head apart, however few pairs turn


class ValueOptions(NamedTuple):
    """How a layer's values follow from its projections."""

    normed: bool = False  # each head's, without gains
    from_keys: bool = False  # they have no projection of their own
    cached: bool = False  # another layer has written them, and the keys


PLAIN_VALUES = ValueOptions()


class Indexing(NamedTuple):
    """What chooses a sparse layer's keys. The tokens are a step's."""

    keys: Tensor  # [pages, PAGE_SIZE, head_dim]
    queries: Tensor  # [tokens, heads, head_dim]
    head_weights: Tensor  # [tokens, heads]
    first_draft_only: bool = False  # the later drafts of a step keep its choice


class Latents(NamedTuple):
    """All that one layer of latent attention reads, bar its queries."""

    cache: Tensor  # [pages, PAGE_SIZE, rank + rotary_dim]
    expansion: Tensor  # [heads, nope_dim + value_dim, rank]: from a latent to keys, then values
    indexing: Indexing | None  # a sparse layer without it reuses the last choice of keys
    scales: CacheScales | None = None


class Fp8Matrix(NamedTuple):
    """FP8 values, with a scale for each FP8_BLOCK columns of `group` rows, which divides that.

    Or each row has just one scale, and `group` is 1.
    """

    values: Tensor  # [..., rows, columns]
    scales: Tensor  # [..., row groups, blocks] float32
    group: int

    @property
    def by_row(self) -> bool:
        return self.group == self.scales.shape[-1] == 1


class FourBitMatrix(NamedTuple):
    """4-bit codes. A weight is its code's value, times its group's scale, times its row's.

    Each 32 columns of a row take four words, in the order in which threads feed a tensor core:
    column 8j + 2t + e is in word t, from bit 16e + 4j on. A last, partial block ends in zeros.
    An E2M1 code's bits lie where few instructions make a bfloat16 of them: see `_held_bit`.
    """

    values: Tensor  # [..., rows, words] int32
    # [..., groups, rows]. Floats for INT4. For E2M1, E8M0 in uint8, or E5M3 in int8.
    scales: Tensor
    zero_points: Tensor | None  # [..., groups, rows] uint8, only for INT4
    row_scales: Tensor | None  # [..., rows] float32
    codebook: Codebook
    group: int  # the columns that share a scale: 16, 32, 64 or 128. It divides their number.

    def matrices(self, index: Tensor | slice | int) -> "FourBitMatrix":
        """Return some matrices of a stack."""
        zeros, row_scales = (each if each is None else each[index] for each in self[2:4])
        return FourBitMatrix(self.values[index], self.scales[index], zeros, row_scales, *self[4:])


def room_for_fp8(rows: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values and scales for `quantize_rows` to write, for rows as wide as `like`'s."""
    width = like.shape[1]
    scales = like.new_empty((rows, -(-width // FP8_BLOCK)), dtype=torch.float32)
    return like.new_empty((rows, width), dtype=FP8), scales


def require_type(dtype: torch.dtype, **tensors: Tensor | None) -> None:
    """Raise for another type: Triton would build a new kernel, and FlashInfer would misread it."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype != dtype:
            raise TypeError(f"{name} must be {dtype}, and is {tensor.dtype}")
