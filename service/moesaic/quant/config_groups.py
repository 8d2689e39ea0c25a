"""Reads the declarations of compressed-tensors and ModelOpt, which may mix several schemes."""

from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field

from moesaic.core.errors import StartupError
from moesaic.core.module_patterns import REGEX
from moesaic.core.quantization import (
    BLOCK_FP8,
    MXFP4,
    NVFP4,
    PLAIN,
    ROW_FP8,
    Quantization,
    Scheme,
    int4,
)
from moesaic.core.schema import validate

GroupSize = Literal[-1, 16, 32, 64, 128, 256, 512, 1024]  # -1 is a whole row
_Format = Literal[
    "dense",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
]
# Their inputs may have been calibrated for fewer bits than we give them, which does no harm.
_ALGORITHMS = {
    "FP8": ROW_FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": ROW_FP8,
    "FP8_PB_WO": BLOCK_FP8,
    "FP8_BLOCK_SCALES": BLOCK_FP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "W4A8_NVFP4_FP8": NVFP4,
    "MXFP4": MXFP4,
    "W4A16_MXFP4": MXFP4,
    "W4A8_MXFP4_FP8": MXFP4,
}


class _CacheKeys(BaseModel):
    type: Literal["float"]
    num_bits: Literal[8]
    symmetric: Literal[True] = True
    dynamic: Literal[False] = False


class _WeightKeys(BaseModel):
    type: Literal["int", "float"] = "int"
    num_bits: Literal[4, 8] = 8
    strategy: str | None = None
    group_size: GroupSize | None = None
    block_structure: list[int] | str | None = None
    symmetric: bool = True
    actorder: str | bool = False

    def scheme(self, place: str) -> Scheme:
        implied = {None: "tensor", -1: "channel"}.get(self.group_size, "group")
        match self.type, self.num_bits, self.strategy or implied, self.symmetric:
            case "int", 4, "group" | "channel", _:
                # The scales are of the model's type.
                return int4(self.group_size, zero_points=not self.symmetric, scale_type="BF16")
            case "float", 8, "tensor" | "channel", True:
                return ROW_FP8
            case "float", 8, "block", True if self.block_structure in ([128, 128], "128x128"):
                return BLOCK_FP8
            case "float", 4, "group" | "tensor_group", True if self.group_size in (16, 32):
                return NVFP4 if self.group_size == 16 else MXFP4
        stated = self.model_dump(exclude_none=True, exclude={"actorder"})
        keys = ", ".join(f"{key} {value}" for key, value in stated.items())
        raise StartupError(f"{place} has weights of {keys}, which is not supported")


class _GroupKeys(BaseModel):
    targets: list[str]
    weights: _WeightKeys | None = None
    format: _Format = "dense"


class _SparsityKeys(BaseModel):
    format: Literal["dense"] = "dense"


class _TransformTarget(BaseModel):
    location: Literal["weight_input", "weight_output"]  # these are part of the stored weights


class _TransformGroup(BaseModel):
    apply: list[_TransformTarget] = []


class _TransformKeys(BaseModel):
    config_groups: dict[str, _TransformGroup] = {}


class _CompressedKeys(BaseModel):
    format: _Format
    config_groups: dict[str, _GroupKeys] = {}
    ignore: tuple[str, ...] = ()
    kv_cache_scheme: _CacheKeys | None = None
    sparsity_config: _SparsityKeys | None = None
    transform_config: _TransformKeys | None = None


class _AlgorithmKeys(BaseModel):
    quant_algo: str | None = None
    group_size: int | None = None

    def scheme(self, place: str) -> Scheme:
        if self.quant_algo is None:  # only the cache was calibrated
            return PLAIN
        if (scheme := _ALGORITHMS.get(self.quant_algo.upper())) is None:
            raise StartupError(
                f"{place}: quant_algo is {self.quant_algo!r}, which is not supported. "
                f"These are: {', '.join(_ALGORITHMS)}"
            )
        if scheme != ROW_FP8 and self.group_size not in (None, scheme.alignment):
            raise StartupError(
                f"{place}: group_size is {self.group_size}, and {self.quant_algo} "
                f"is read only with {scheme.alignment}"
            )
        return scheme


class _ModelOptKeys(_AlgorithmKeys):
    quantized_layers: dict[str, _AlgorithmKeys] = {}
    ignore: tuple[str, ...] = Field(
        default=(), validation_alias=AliasChoices("ignore", "exclude_modules")
    )
    # It declares an FP8 cache even if it stores no scales for one.
    kv_cache_quant_algo: Literal["FP8", "fp8", "none"] | None = None
    kv_cache_scheme: _CacheKeys | Literal["FP8"] | None = None


def read_compressed_tensors(stored: dict[str, Any], place: str) -> Quantization:
    keys = validate(_CompressedKeys, stored, place)
    weights = {name: each.weights for name, each in keys.config_groups.items() if each.weights}
    targets = {
        target: each.scheme(f"{place}: {name}")
        for name, each in weights.items()
        for target in keys.config_groups[name].targets
    }
    orders = {w.actorder in (True, "group", "dynamic") for w in weights.values() if w.type == "int"}
    usual = targets.pop("Linear", PLAIN)
    return Quantization(
        method="compressed-tensors",
        scheme=usual,
        targets=(*targets.items(), ("re:lm_head", usual)),
        left_out=tuple(map(_own_weights, keys.ignore)),
        cache_scales=keys.kv_cache_scheme is not None,
        act_order=orders == {True},
    )


def _own_weights(module: str) -> str:
    """Spare the modules within one: llm-compressor lists DeltaNets whose matrices it quantised."""
    is_path = not module.startswith(REGEX) and "*" not in module
    return f"{module}.weight" if is_path and not module.endswith("experts") else module


def read_modelopt(stored: dict[str, Any], place: str) -> Quantization:
    keys = validate(_ModelOptKeys, stored, place)
    layers, mixed = keys.quantized_layers, keys.quant_algo == "MIXED_PRECISION"
    if "quant_algo" not in stored or (mixed and not layers):
        raise StartupError(f"{place}: {'quantized_layers' if mixed else 'quant_algo'} is missing")
    return Quantization(
        method="modelopt",
        scheme=PLAIN if mixed else keys.scheme(place),
        targets=tuple((name, each.scheme(f"{place}, {name}")) for name, each in layers.items()),
        left_out=keys.ignore,
    )
