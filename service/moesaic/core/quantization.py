"""What is known of each weight format without torch: enough to cut a model and to cost it."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

FP8_BLOCK = 128  # the side of a block of weights that share a scale
# The columns that a held 4-bit scale may cover. A longer group is held as several.
SHORTEST_GROUP, LONGEST_GROUP = 16, 128


@dataclass(frozen=True, slots=True, kw_only=True)
class Scheme:
    """The facts of a weight format. Its code is in `quant/`."""

    name: str
    # The input columns that share a scale. A rank's columns start such a run, or lie within one.
    alignment: int = 1
    bits: int | None = None  # of a weight, less its share of a scale. None is the model's type.
    scale_bits: float = 0.0  # that share
    input_bits: int | None = None  # as `bits`, of the inputs that a GPU multiplies it by
    arithmetic_cost: float = 1.0  # of a GEMM, beside one in 16 bits, at published rates
    scratch_share: float = 0.0  # what a quantised copy of the inputs adds to a step's activations

    @property
    def quantized(self) -> bool:
        return self.bits is not None

    def weight_bytes(self, itemsize: int) -> float:
        """Return the size of one weight, in a model whose type takes `itemsize` bytes."""
        return itemsize if self.bits is None else self.bits / 8

    def token_bytes(self, width: int, itemsize: int) -> int:
        """Return the size of a hidden state on its way to the experts, with its float32 scales."""
        if self.input_bits is None:
            return width * itemsize
        return width * self.input_bits // 8 + 4 * width // FP8_BLOCK


class Codebook(Enum):
    """What the sixteen codes of a 4-bit weight stand for."""

    INT4 = auto()  # the code less its group's zero point, which is 8 if there are none
    E2M1 = auto()  # 0, 0.5, 1, 1.5, 2, 3, 4 and 6, negative if the top bit is set


@dataclass(frozen=True, slots=True, kw_only=True)
class FourBitScheme(Scheme):
    """4-bit weights, multiplied by 16-bit inputs. Each row has a scale for each group."""

    bits: int = 4
    codebook: Codebook
    group: int | None  # the columns that share a scale. None is a whole row.
    scale_type: str  # by safetensors' name
    zero_points: bool = False
    row_scales: bool = False  # a second, float32 scale
    scattered: bool = False  # act-order: a group's columns lie anywhere in the row


def int4(
    group: int | None, *, zero_points: bool, scale_type: str = "F16", scattered: bool = False
) -> FourBitScheme:
    group_bits = (32 if scale_type == "F32" else 16) + 8 * zero_points
    return FourBitScheme(
        name="INT4",
        alignment=group or 2 * SHORTEST_GROUP,
        scale_bits=group_bits / min(group or LONGEST_GROUP, LONGEST_GROUP),
        codebook=Codebook.INT4,
        group=group,
        scale_type=scale_type,
        zero_points=zero_points,
        scattered=scattered,
    )


PLAIN = Scheme(name="unquantised")
BLOCK_FP8 = Scheme(
    name="FP8", alignment=FP8_BLOCK, bits=8, input_bits=8, arithmetic_cost=0.5, scratch_share=0.25
)
# A scale for each row. A tensor's one scale is held as that of each of its rows.
ROW_FP8 = Scheme(name="FP8 by row", bits=8, input_bits=8, arithmetic_cost=0.5, scratch_share=0.25)
MXFP4 = FourBitScheme(
    name="MXFP4",
    alignment=32,
    scale_bits=8 / 32,
    codebook=Codebook.E2M1,
    group=32,
    scale_type="F8_E8M0",
)
NVFP4 = FourBitScheme(
    name="NVFP4",
    alignment=16,
    scale_bits=8 / 16,
    codebook=Codebook.E2M1,
    group=16,
    scale_type="F8_E4M3",
    row_scales=True,
)
ON_LOAD = {"fp8": BLOCK_FP8}  # what --quantization can ask for


@dataclass(frozen=True, slots=True, kw_only=True)
class Quantization:
    """The scheme of a model's layers, as config.json or the user states it."""

    scheme: Scheme = PLAIN
    asked: bool = False  # by the user: an unquantised checkpoint is quantised as it loads
    left_out: tuple[str, ...] = ()  # the modules that config.json lists as unquantised
    cache_scales: bool = False  # every layer has scales for an FP8 cache

    def as_asked(self, flag: str) -> Self:
        """Apply the value of --quantization."""
        return self if flag == "auto" else replace(self, scheme=ON_LOAD[flag], asked=True)
