"""The table of weight formats, and the choice among them."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from moesaic.core.quantization import PLAIN, FourBitScheme, Quantization, Scheme
from moesaic.kernels.token_formats import TokenFormat
from moesaic.quant.block_fp8 import BlockFp8
from moesaic.quant.config import declared_schemes
from moesaic.quant.four_bit import FourBit
from moesaic.quant.interface import Shape, StoredTensor, TensorFiles, WeightFormat
from moesaic.quant.plain import Plain
from moesaic.quant.row_fp8 import RowFp8

_FORMATS: dict[Scheme, Callable[[int], WeightFormat]] = {
    each.scheme: each for each in (Plain, BlockFp8, RowFp8)
}


def format_for(scheme: Scheme, row_unit: int = 1) -> WeightFormat:
    """Every piece starts at a multiple of `row_unit` rows, in its source and in the matrix."""
    return FourBit(scheme) if isinstance(scheme, FourBitScheme) else _FORMATS[scheme](row_unit)


def require_device(scheme: Scheme, device: torch.device) -> None:
    format_for(scheme).require_device(device)


def open_stored(files: TensorFiles, name: str, shape: Shape) -> StoredTensor:
    """Return a checkpoint's weight, unchecked. If no format stores it, its check says why."""
    return _stored_format(files, name).open(files, name, shape)


def tensor_schemes(
    quantization: Quantization, files: TensorFiles | None
) -> Callable[[str], Scheme]:
    """Return a function from a weight's name to the scheme to hold it in.

    A checkpoint's own types overrule config.json, unless it is to be quantised as it loads.
    """
    if files is not None:
        stored = partial(_stored_scheme, files)
        if not quantization.asked or any(stored(name).quantized for name in files.names):
            return stored
    return declared_schemes(quantization)


def choose_format(schemes: set[Scheme], row_unit: int) -> WeightFormat:
    """Return the format for weights that one kernel reads. If they differ, all are dequantised."""
    return format_for(next(iter(schemes)) if len(schemes) == 1 else PLAIN, row_unit)


def token_format(experts: Iterable[WeightFormat], like: Tensor, top_k: int) -> TokenFormat:
    """Return how tokens travel to experts of these formats. One all-to-all serves all layers."""
    wanted = {each.token_format(like) for each in experts}
    return (wanted.pop() if len(wanted) == 1 else TokenFormat)(like, top_k)


def _stored_format(files: TensorFiles, name: str) -> type[Plain | BlockFp8]:
    return BlockFp8 if BlockFp8.stores(files, name) else Plain


def _stored_scheme(files: TensorFiles, name: str) -> Scheme:
    return _stored_format(files, name).scheme
