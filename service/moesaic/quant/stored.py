"""Finds the reader for one of a checkpoint's weights."""

from contextlib import suppress

from moesaic.core.errors import StartupError
from moesaic.core.quantization import (
    BLOCK_FP8,
    MXFP4,
    NVFP4,
    ROW_FP8,
    Codebook,
    FourBitScheme,
    Quantization,
    Scheme,
)
from moesaic.quant.block_fp8 import StoredFp8
from moesaic.quant.interface import Shape, StoredTensor, TensorFiles
from moesaic.quant.plain import StoredFloats
from moesaic.quant.row_fp8 import StoredRowFp8
from moesaic.quant.stored_four_bit import (
    StoredAwq,
    StoredFourBit,
    StoredFp4,
    StoredGptq,
    StoredPackedInt4,
)

# The schemes that a type may hold, and that need no config to be read.
_SELF_EVIDENT: dict[str | None, tuple[Scheme, ...]] = {
    "F8_E4M3": (BLOCK_FP8, ROW_FP8),
    "U8": (MXFP4, NVFP4),
    "I8": (MXFP4,),
}
_INT4_READERS: dict[str | None, type[StoredFourBit]] = {
    "awq": StoredAwq,
    "gptq": StoredGptq,
    "compressed-tensors": StoredPackedInt4,
}


def open_stored(files: TensorFiles, name: str, shape: Shape, how: Quantization) -> StoredTensor:
    """Return a checkpoint's weight, unchecked. If it cannot be read, its check says why.

    Its type narrows the config's schemes down, and its shapes decide. The config's lists of
    modules only break a tie, since they may spell names as another runtime does.
    """
    dtype = files.dtype(name)
    evident = _SELF_EVIDENT.get(dtype, ())
    declared = [each for each in how.schemes if each in evident or _is_int4(each, dtype)]
    if len(shape) < 2 or not (declared or evident):
        return StoredFloats(files, name, shape)
    if len(declared) > 1:
        named = how.scheme_of(name)
        declared.sort(key=lambda each: each != named)
    readers = [_reader(files, name, shape, each, how) for each in declared or evident]
    for reader in readers if len(declared) != 1 else ():
        with suppress(StartupError):
            reader.check()
            return reader
    return readers[0] if declared or dtype == "F8_E4M3" else StoredFloats(files, name, shape)


def _is_int4(scheme: Scheme, dtype: str | None) -> bool:
    return dtype == "I32" and isinstance(scheme, FourBitScheme) and scheme.codebook is Codebook.INT4


def _reader(
    files: TensorFiles, name: str, shape: Shape, scheme: Scheme, how: Quantization
) -> StoredTensor:
    if not isinstance(scheme, FourBitScheme):
        return (StoredFp8 if scheme == BLOCK_FP8 else StoredRowFp8)(files, name, shape)
    reader = _INT4_READERS[how.method] if scheme.codebook is Codebook.INT4 else StoredFp4
    return reader(files, name, shape, scheme, how)
