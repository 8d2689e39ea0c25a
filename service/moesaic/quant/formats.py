"""The table of weight formats, and the choice among them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from moesaic.core.errors import StartupError
from moesaic.core.quantization import PLAIN, Codebook, FourBitScheme, Scheme, int4
from moesaic.kernels.token_formats import TokenFormat
from moesaic.quant.act_order import ActOrder
from moesaic.quant.block_fp8 import BlockFp8
from moesaic.quant.four_bit import FourBit
from moesaic.quant.interface import Region, StoredTensor, WeightFormat
from moesaic.quant.mixed import Mixed
from moesaic.quant.plain import Plain
from moesaic.quant.row_fp8 import RowFp8
from moesaic.quant.stored_four_bit import StoredFourBit

_FORMATS: dict[Scheme, Callable[[int], WeightFormat]] = {
    each.scheme: each for each in (Plain, BlockFp8, RowFp8)
}


class Piece(NamedTuple):
    """The rows of a matrix that one of a checkpoint's weights fills."""

    scheme: Scheme
    source: StoredTensor | None  # None if the config alone decides
    part: Region  # of the source
    row: int  # the first of those rows

    @property
    def groups(self) -> Tensor | None:
        """The group of each of its columns, if it is in act-order."""
        scattered = self.source.scattered if isinstance(self.source, StoredFourBit) else None
        return None if scattered is None else scattered[..., self.part.slices[-1]]


def format_for(scheme: Scheme, row_unit: int = 1) -> WeightFormat:
    """Every piece starts at a multiple of `row_unit` rows, in its source and in the matrix."""
    return FourBit(scheme) if isinstance(scheme, FourBitScheme) else _FORMATS[scheme](row_unit)


def dense_format(pieces: Iterable[Piece], rows: int) -> WeightFormat:
    """Return a matrix's format. Neighbouring pieces that are alike share a product."""
    runs: list[list[Piece]] = []
    for piece in sorted(pieces, key=lambda piece: piece.row):
        if runs and _alike(runs[-1][0], piece):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    formats = [_run_format(run) for run in runs]
    if len(runs) == 1:
        return formats[0]
    starts = [run[0].row for run in runs]
    return Mixed(list(zip(map(range, starts, [*starts[1:], rows]), formats, strict=True)))


def experts_formats(
    gate_up: Sequence[Piece], down: Sequence[Piece], width: int
) -> tuple[WeightFormat, WeightFormat]:
    """Return the formats of a layer's two stacks, which one kernel reads."""
    pieces = (*gate_up, *down)
    for piece in pieces:
        if piece.source is not None and piece.groups is not None:
            raise StartupError(
                f"The tensor {piece.source.names[0]} is in act-order (desc_act, or actorder "
                "group), which routed experts do not support. Serve a release without it."
            )
    scheme = _common_scheme({piece.scheme for piece in pieces})
    # The kernel reads the gate and the up as two matrices.
    first = format_for(scheme, math.gcd(_row_unit(gate_up, 0), width))
    return first, format_for(scheme, _row_unit(down, 0))


def token_format(experts: Iterable[WeightFormat], like: Tensor, top_k: int) -> TokenFormat:
    """Return how tokens travel to experts of these formats. One all-to-all serves all layers."""
    wanted = {each.token_format(like) for each in experts}
    return (wanted.pop() if len(wanted) == 1 else TokenFormat)(like, top_k)


def _alike(first: Piece, second: Piece) -> bool:
    ours, theirs = first.groups, second.groups
    same_order = ours is theirs if ours is None or theirs is None else ours.equal(theirs)
    return first.scheme == second.scheme and same_order


def _run_format(run: Sequence[Piece]) -> WeightFormat:
    scheme, groups = run[0].scheme, run[0].groups
    if isinstance(scheme, FourBitScheme) and groups is not None:
        return ActOrder(scheme, groups)
    return format_for(scheme, _row_unit(run, run[0].row))


def _row_unit(pieces: Iterable[Piece], first: int) -> int:
    return math.gcd(*(math.gcd(piece.part.rows.start, piece.row - first) for piece in pieces))


def _common_scheme(schemes: set[Scheme]) -> Scheme:
    """Return a scheme that holds all of these exactly. Only kinds of INT4 have a packed one."""
    if len(schemes) == 1:
        return next(iter(schemes))
    kinds = [s for s in schemes if isinstance(s, FourBitScheme) and s.codebook is Codebook.INT4]
    if len(kinds) < len(schemes):
        return PLAIN
    types = {kind.scale_type for kind in kinds}
    return int4(
        min((kind.group for kind in kinds if kind.group), default=None),
        zero_points=any(kind.zero_points for kind in kinds),
        scale_type=types.pop() if len(types) == 1 else "F32",
    )
