"""What is known of each weight format without torch: enough to cut a model and to cost it."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Literal, Self

from moesaic.core.errors import StartupError
from moesaic.core.module_patterns import ModulePatterns

FP8_BLOCK = 128  # the side of a block of weights that share a scale
# The columns that a held 4-bit scale may cover. A longer group is held as several.
SHORTEST_GROUP, LONGEST_GROUP = 16, 128
FOUR_BIT_SCRATCH = 128 << 20  # for the sums of programs that share tiles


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
    scratch_bytes: int = 0  # what a GPU's products take besides, whatever the step

    @property
    def quantized(self) -> bool:
        return self.bits is not None

    def weight_bytes(self, itemsize: int) -> float:
        """Return the size of a weight and its scales, if the model's type takes `itemsize`."""
        return itemsize if self.bits is None else (self.bits + self.scale_bits) / 8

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
    scratch_bytes: int = FOUR_BIT_SCRATCH
    codebook: Codebook
    group: int | None  # the columns that share a scale. None is a whole row.
    scale_type: str  # by safetensors' name
    zero_points: bool = False
    row_scales: bool = False  # a second, float32 scale


def int4(group: int | None, *, zero_points: bool, scale_type: str = "F16") -> FourBitScheme:
    group = None if group == -1 else group  # as configs write a whole row
    group_bits = (32 if scale_type == "F32" else 16) + 8 * zero_points
    return FourBitScheme(
        name="INT4",
        alignment=group or 2 * SHORTEST_GROUP,
        scale_bits=group_bits / min(group or LONGEST_GROUP, LONGEST_GROUP),
        codebook=Codebook.INT4,
        group=group,
        scale_type=scale_type,
        zero_points=zero_points,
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
ON_LOAD = {"fp8": BLOCK_FP8}  # what --quantization can make of unquantised weights
QuantizationFlag = Literal[
    "auto",
    "fp8",
    "awq",
    "gptq",
    "moe_wna16",
    "compressed-tensors",
    "modelopt",
    "modelopt_fp4",
    "mxfp4",
]
# vLLM's other names for them. Most choose among its kernels.
FLAG_ALIASES = {
    "awq_marlin": "awq",
    "auto_awq": "awq",
    "gptq_marlin": "gptq",
    "auto_gptq": "gptq",
    "compressed_tensors": "compressed-tensors",
    "fp4": "modelopt_fp4",
    "modelopt_fp8": "modelopt",
    "modelopt_mixed": "modelopt",
    "gpt_oss_mxfp4": "mxfp4",
    "deepseek_v4_fp8": "fp8",
    "fbgemm_fp8": "fp8",
    "fp8_per_block": "fp8",
    "fp8_e4m3": "fp8",
    "none": "auto",
}


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """The schemes of a model's matrices, as its config or the user states them."""

    method: str | None = None  # the quantiser, by its `quant_method`
    # A module is unquantised if `left_out` has it, or else as `targets` says, or else of `scheme`.
    scheme: Scheme = PLAIN
    targets: tuple[tuple[str, Scheme], ...] = ()
    left_out: tuple[str, ...] = ()
    asked: bool = False  # by the user: an unquantised checkpoint is quantised as it loads
    cache_scales: bool = False  # every layer has scales for an FP8 cache
    act_order: bool = False  # every INT4 weight says which group each of its columns is in
    lowered_zero_points: bool = False  # each is stored less one, as in GPTQ's first version

    def __post_init__(self) -> None:
        _ = self._patterns  # a broken pattern fails at once

    @cached_property
    def schemes(self) -> tuple[Scheme, ...]:
        """All but the unquantised one."""
        stated = dict.fromkeys((self.scheme, *(scheme for _, scheme in self.targets)))
        return tuple(each for each in stated if each.quantized)

    @property
    def quantized(self) -> bool:
        return bool(self.schemes)

    @property
    def alignment(self) -> int:
        return max((each.alignment for each in self.schemes), default=1)

    def scheme_of(self, *names: str) -> Scheme:
        """Return a weight's scheme, by any of its names. The head has one only as a target."""
        found = (patterns.find(name) for patterns in self._patterns for name in names)
        return next(filter(None, found), PLAIN if names[0].startswith("lm_head") else self.scheme)

    def as_asked(self, flag: QuantizationFlag) -> Self:
        """Apply the value of --quantization. Raise if the checkpoint contradicts it."""
        if flag in ON_LOAD and not self.quantized:
            return replace(self, scheme=ON_LOAD[flag], asked=True)
        if flag == "auto" or self._goes_by(flag):
            return replace(self, asked=flag in ON_LOAD)
        names = " and ".join(sorted({each.name for each in self.schemes}))
        found = f"{names} from {self.method}" if names else "not quantised"
        raise StartupError(
            f"--quantization is {flag}, but the model's weights are {found}. Leave the flag out, "
            "since a checkpoint states its own format. Only fp8 quantises weights as they load."
        )

    def _goes_by(self, flag: QuantizationFlag) -> bool:
        return flag == self.method or {
            "fp8": all(each.bits == 8 for each in self.schemes),
            "moe_wna16": self.method in ("awq", "gptq"),
            "modelopt_fp4": self.method == "modelopt" and NVFP4 in self.schemes,
            "mxfp4": MXFP4 in self.schemes,
        }.get(flag, False)

    @cached_property
    def _patterns(self) -> tuple[ModulePatterns[Scheme], ModulePatterns[Scheme]]:
        return ModulePatterns((each, PLAIN) for each in self.left_out), ModulePatterns(self.targets)
