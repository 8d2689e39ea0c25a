"""Tile sizes for the kernels that multiply matrices. Nothing is tuned while serving."""

import math
from functools import cache
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from moesaic.core.quantization import FP8_BLOCK
from moesaic.kernels.inputs import Fp8Matrix
from moesaic.kernels.tuned_tiles import ExpertTable, ExpertTiles, TileSizes, read_tuned

T = TypeVar("T")


class AttentionTiles(NamedTuple):
    keys: int
    warps: int
    stages: int
    programs: int  # contexts are split until there are about this many


class PromptTiles(NamedTuple):
    queries: int  # tokens times heads
    keys: int
    warps: int
    stages: int


class PieceTiles(NamedTuple):
    queries: int  # tokens times heads
    keys: int
    warps: int
    stages: int
    programs: int


class PieceTilings(NamedTuple):
    """The tilings of the two launches that follow a plan of tiles."""

    wide: PieceTiles
    narrow: PieceTiles


class WalkTiles(NamedTuple):
    """The tiling of the kernel that carries a Gated DeltaNet matrix through a prompt."""

    columns: int
    warps: int
    stages: int


class LatentTiles(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int
    programs: int  # contexts are split until there are about this many


# By the most pairs an expert, on average. Each bound is at least twice the last, so that warm-up,
# which doubles its sizes, meets every variant.
_HOPPER = {
    8: ExpertTiles(TileSizes(16, 64, 128, 4, 3), TileSizes(16, 128, 128, 4, 3)),
    20: ExpertTiles(TileSizes(32, 64, 128, 4, 3), TileSizes(32, 128, 128, 4, 3)),
    48: ExpertTiles(TileSizes(64, 64, 64, 4, 4), TileSizes(64, 128, 64, 4, 4)),
    math.inf: ExpertTiles(TileSizes(128, 128, 64, 8, 4), TileSizes(128, 256, 64, 8, 4)),
}
# These fit the shared memory of any card, in float32 too.
_MODEST = {
    16: ExpertTiles(TileSizes(16, 32, 64, 4, 3), TileSizes(16, 64, 64, 4, 3)),
    math.inf: ExpertTiles(TileSizes(64, 64, 32, 4, 3), TileSizes(64, 128, 32, 4, 3)),
}

MOST_VECTOR_PAIRS = 0.25  # an expert. Up to this, each pair multiplies alone.
# From this many tokens, such pairs' programs start side by side for each tile of rows. So all that
# chose an expert ask for the same weights at once, and the L2 cache reads them from memory once.
FEWEST_SHARING_TOKENS = 2

_GATED = TileSizes(128, 128, 64, 8, 3)

_FP8_LINEAR = {  # by the most tokens
    16: TileSizes(16, 64, 128, 4, 8),
    256: TileSizes(64, 64, 128, 4, 4),
    math.inf: TileSizes(64, 128, 128, 4, 4),
}
# Each block's sums are scaled apart. Rescaling them in place would allow larger tiles, but the
# tensor cores would then add with fewer bits.
_FP8_EXPERTS = {
    9: ExpertTiles(TileSizes(16, 64, 128, 4, 5), TileSizes(16, 128, 128, 4, 3)),
    18: ExpertTiles(TileSizes(32, 128, 128, 4, 3), TileSizes(16, 128, 128, 4, 2)),
    36: ExpertTiles(TileSizes(32, 128, 128, 4, 3), TileSizes(32, 128, 128, 4, 2)),
    math.inf: ExpertTiles(TileSizes(64, 128, 128, 8, 4), TileSizes(64, 128, 128, 4, 3)),
}
_FP8_MODEST = TileSizes(32, 64, 128, 4, 3)
_LARGE_MATRIX = 2048 * 4096  # for which cuBLAS is quicker even at a hundred tokens
# It replaces any table's second product once its rows are full, so they too are a bound as above.
FP8_NARROW = TileSizes(128, 64, 128, 8, 3)
NARROW_SPAN = 1024  # the columns of one program
_MOST_NARROW_DEPTH = 512  # that fits in shared memory

_ATTENTION = {  # by the most bytes of a head
    256: AttentionTiles(64, 4, 4, 264),
    512: AttentionTiles(32, 4, 3, 264),
    math.inf: AttentionTiles(16, 4, 3, 264),
}
_PROMPTS = {  # by head size
    128: PromptTiles(128, 64, 8, 3),
    256: PromptTiles(128, 64, 8, 2),
    512: PromptTiles(64, 32, 8, 2),
}
_PROMPTS_MODEST = {  # by the most bytes of a head
    256: PromptTiles(64, 32, 4, 3),
    512: PromptTiles(32, 16, 4, 3),
    math.inf: PromptTiles(16, 16, 4, 1),
}
_LATENT = {  # by the most heads
    16: LatentTiles(16, 32, 4, 3, 264),
    32: LatentTiles(32, 64, 8, 3, 132),
    math.inf: LatentTiles(64, 64, 8, 2, 132),
}
_LATENT_MODEST = LatentTiles(16, 16, 4, 1, 264)
_NARROW_QUERIES = 32  # a token and three drafts, where eight heads share a KV head
_INDEXER = PieceTilings(PieceTiles(256, 64, 4, 3, 264), PieceTiles(64, 64, 4, 3, 528))


def multiplies_pairs_alone(pairs_per_expert: float) -> bool:
    return pairs_per_expert <= MOST_VECTOR_PAIRS


def shares_reads(tokens: int) -> bool:
    return tokens >= FEWEST_SHARING_TOKENS


def choose_tilings(pairs_per_expert: float, weights: Tensor) -> ExpertTiles:
    if tuned := _tuned(weights.element_size(), weights.device):
        return first_within(tuned, pairs_per_expert)
    return shipped_tilings(pairs_per_expert, weights.element_size(), weights.device)


@cache
def _tuned(weight_bytes: int, device: torch.device) -> ExpertTable | None:
    if device.type != "cuda":
        return None
    return read_tuned(torch.cuda.get_device_name(device), weight_bytes)


def shipped_tilings(
    pairs_per_expert: float, weight_bytes: int, device: torch.device
) -> ExpertTiles:
    if is_hopper(device) and weight_bytes <= 2:
        return first_within(_HOPPER if weight_bytes == 2 else _FP8_EXPERTS, pairs_per_expert)
    if weight_bytes == 1:
        return ExpertTiles(_FP8_MODEST, _FP8_MODEST)
    return first_within(_MODEST, pairs_per_expert)


def choose_gated_tiling(out: Tensor, weight: Tensor) -> tuple[TileSizes, int] | None:
    """Return the tiling and the number of programs, or None where cuBLAS would be quicker."""
    (tokens, width), depth = out.shape, weight.shape[1]
    if not is_hopper(out.device) or out.element_size() != 2 or width % 8 or depth % 8:
        return None
    programs = processors(out.device)
    tiles = tokens // _GATED.rows * (width // _GATED.columns)
    return (_GATED, programs) if tokens >= 2048 and tiles >= 10 * programs else None


def cublas_suits_fp8(out: Tensor, weight: Fp8Matrix) -> bool:
    """Whether cuBLAS should run it: many tokens, scales that it can apply, and aligned rows."""
    tokens, (width, depth) = len(out), weight.values.shape
    if weight.by_row:
        regular = out.dtype == torch.bfloat16 and out.is_contiguous()
    else:
        regular = out.itemsize == 2 and weight.group == FP8_BLOCK and depth > FP8_BLOCK
    aligned = width % 16 == depth % 16 == out.stride(0) % 8 == out.data_ptr() % 16 == 0
    many = tokens > 512 or (tokens > 64 and width * depth >= _LARGE_MATRIX)
    return many and regular and aligned and _cublas_scales_blocks(out.device)


def holds_narrow_inputs(pairs_per_expert: float, down: Fp8Matrix) -> bool:
    """Whether a program of the experts' second product keeps its inputs for many columns."""
    _, width, depth = down.values.shape
    regular = width % NARROW_SPAN == depth % FP8_BLOCK == 0
    regular &= down.by_row or down.group == FP8_BLOCK
    full = pairs_per_expert >= FP8_NARROW.rows
    return full and regular and depth <= _MOST_NARROW_DEPTH and is_hopper(down.values.device)


def loads_by_descriptor(tiling: TileSizes, weights: Tensor) -> bool:
    """Whether to load tiles by TMA. That needs aligned rows, and older cards would go bytewise."""
    return tiling.rows >= 64 and weights.shape[-1] % 16 == 0 and is_hopper(weights.device)


def choose_fp8_tiling(tokens: int, device: torch.device) -> TileSizes:
    return first_within(_FP8_LINEAR, tokens) if is_hopper(device) else _FP8_MODEST


def choose_attention_tiling(
    head_bytes: int, window: int | None, device: torch.device
) -> AttentionTiles:
    tiling = first_within(_ATTENTION, head_bytes)
    if window and head_bytes <= 128 and tiling.keys < window <= 2 * tiling.keys:
        return tiling._replace(keys=2 * tiling.keys, stages=2)  # one round, and nothing to merge
    if window and head_bytes == 512:  # equally long programs do best at two a processor, not three
        tiling = tiling._replace(stages=4)
    return tiling if is_hopper(device) else tiling._replace(stages=3)  # less shared memory


def choose_prompt_tiling(query: Tensor) -> PromptTiles:
    size = power_of_2(query.shape[2])
    if query.element_size() == 2 and is_hopper(query.device) and 64 <= size <= 512:
        return _PROMPTS[max(size, 128)]
    return first_within(_PROMPTS_MODEST, size * query.element_size())


def choose_latent_tiling(heads: int, x: Tensor) -> LatentTiles:
    tuned = x.element_size() == 2 and is_hopper(x.device)
    return first_within(_LATENT, heads) if tuned else _LATENT_MODEST


def choose_tiled_tilings(group: int, query: Tensor) -> PieceTilings:
    """Wide tiles are a prompt's, and narrow ones a decode's with more queries."""
    wide = choose_prompt_tiling(query)
    head_bytes = max(power_of_2(query.shape[2]), 16) * query.element_size()
    narrow = choose_attention_tiling(head_bytes, None, query.device)
    queries = max(min(_NARROW_QUERIES, wide.queries), power_of_2(group))
    programs = narrow.programs * narrow.warps // wide.warps
    return PieceTilings(PieceTiles(*wide, programs), PieceTiles(queries, *narrow))


def choose_tiled_latent_tilings(x: Tensor) -> PieceTilings:
    tilings = (choose_latent_tiling(queries, x) for queries in (64, _NARROW_QUERIES))
    return PieceTilings._make(map(PieceTiles._make, tilings))


def choose_indexer_tilings(queries: Tensor) -> PieceTilings:
    """A narrow tile is one token."""
    wide, narrow = _INDEXER
    lanes = max(power_of_2(queries.shape[1]), 16)
    if queries.element_size() > 2 or not is_hopper(queries.device):  # less shared memory
        wide = wide._replace(queries=wide.queries // queries.element_size(), stages=2)
    wide = wide._replace(queries=min(wide.queries, 4 * lanes))
    return PieceTilings(wide, narrow._replace(queries=lanes))


def choose_walk_tiling(matrices: int, key_dim: int, out: Tensor) -> WalkTiles:
    """Return the tiling of a program that carries a recurrent head's matrix along.

    More columns read the keys less often. Fewer end a long prompt sooner, if the card has room.
    """
    if _has_tensor_memory(device := out.device):
        # There Triton's code for this loop races at 4 and 8 warps. This fits the registers of 2.
        return WalkTiles(16, 2, 1)
    columns, stages = 32, 2  # as shared memory allows
    if out.dtype == torch.float32:  # its tiles are too large to prefetch
        stages = 1
    elif is_hopper(device):
        crowded = matrices > 0.75 * processors(device)
        columns, stages = (64 if crowded else 32), 3
    if key_dim > 128:
        stages = max(stages - 1, 1)
    return WalkTiles(min(max(power_of_2(out.shape[2]), 16), columns), 4, stages)


def power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def first_within(table: dict[float, T], size: float) -> T:
    return next(choice for bound, choice in table.items() if size <= bound)


@cache
def _cublas_scales_blocks(device: torch.device) -> bool:
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return is_hopper(device) and cuda >= (12, 9)


def streams_matrices(heads: int, device: torch.device) -> bool:
    """Whether a step has enough Gated DeltaNet heads to fill the card with one warp for each."""
    return heads >= 6 * processors(device)


@cache
def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def is_hopper(device: torch.device) -> bool:
    return _generation(device) == 9


def _has_tensor_memory(device: torch.device) -> bool:
    """Whether it is a Blackwell for data centres. The RTX cards, generation 12, have none."""
    return _generation(device) in (10, 11)


@cache
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
