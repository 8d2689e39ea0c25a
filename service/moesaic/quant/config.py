"""Reads what a model's files say of quantisation. No torch, since the router reads configs too."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field

from moesaic.core.errors import StartupError
from moesaic.core.json_files import read_json
from moesaic.core.module_patterns import REGEX
from moesaic.core.quantization import BLOCK_FP8, MXFP4, PLAIN, ROW_FP8, Quantization, Scheme, int4
from moesaic.core.schema import any_spelling, validate
from moesaic.quant.config_groups import GroupSize, read_compressed_tensors, read_modelopt

QUANTISATIONS = (
    "Weights may be unquantised, FP8, MXFP4, NVFP4, or INT4 from compressed-tensors, AWQ or GPTQ. "
    "Serve such a release of the model; --quantization fp8 halves an unquantised one as it loads."
)
# Of tools that may leave config.json as it was, with the method of a file that names none.
QUANTISER_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_HEAD = f"{REGEX}lm_head"
_ROUTED_EXPERTS = (("experts", MXFP4),)


class _Keys(BaseModel):
    left_out: tuple[str, ...] = Field(default=(), validation_alias=any_spelling("ignored_layers"))


class _Fp8Keys(_Keys):
    weight_block_size: tuple[Literal[128], Literal[128]] | None = None
    fmt: Literal["e4m3", "e4m3fn", "float8_e4m3fn"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    kv_cache_scheme: Literal["static"] | None = None
    expert_dtype: Literal["fp8", "fp4"] = "fp8"


class _AwqKeys(_Keys):
    bits: Literal[4] = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Literal["gemm", "GEMM"] = Field(
        default="gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format")
    )


class _GptqGroups(BaseModel):
    bits: Literal[4]
    group_size: GroupSize = -1
    sym: bool = True

    def scheme(self) -> Scheme:
        return int4(self.group_size, zero_points=not self.sym)


class _GptqKeys(_Keys, _GptqGroups):
    desc_act: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        default="gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"
    adapter: None = None
    lm_head: bool = False
    dynamic: dict[str, dict[str, Any]] = {}  # other keys for some modules; `-:` leaves them out


def read_quantization(values: Mapping[str, Any], folder: Path) -> Quantization:
    """Return what config.json's values declare, or else a quantiser's own file."""
    method, stored, place = _declaration(values, folder)
    if not place:
        return Quantization()
    if method not in _METHODS:
        raise StartupError(
            f"The weights are quantised by {method}, as {place} shows. {QUANTISATIONS}"
        )
    if "expert_dtype" in values:  # DeepSeek states it beside the others
        stored = {"expert_dtype": values["expert_dtype"]} | stored
    try:
        return _METHODS[method](stored, place)
    except StartupError as error:
        message = str(error).removesuffix(".")
        raise StartupError(
            f"{message}. The weights are quantised by {method}. {QUANTISATIONS}"
        ) from None
    except re.error as error:
        raise StartupError(
            f"{place}: {error.pattern!r} is no regular expression: {error}"
        ) from None


def _declaration(values: Mapping[str, Any], folder: Path) -> tuple[str, dict[str, Any], str]:
    """Return the method, its keys, and where they stand. No place means no quantisation."""
    files = {name: method for name, method in QUANTISER_FILES.items() if (folder / name).exists()}
    if not isinstance(stored := values.get("quantization_config"), dict | None):
        raise StartupError(f"config.json: quantization_config is {stored!r}, and not an object.")
    # The others are those of early compressed-tensors, and of MLX.
    for key in ("quantization_config", "compression_config", "quantization"):
        if isinstance(stored := values.get(key), dict) and stored:
            guess = "MLX" if "group_size" in stored else "its maker"
            method = _method(stored, next(iter(files.values()), guess))
            for name in files if method == "modelopt" else ():
                if files[name] == method:  # config.json may hold only some of its keys
                    stored = _flat(read_json(folder / name)) | _flat(stored)
            return method, _flat(stored), f"config.json's {key}"
    for name, usual in files.items():
        stored = read_json(folder / name)
        return _method(stored, usual), _flat(stored), name
    return "", {}, ""


def _method(stored: dict[str, Any], otherwise: str) -> str:
    if "quant_method" not in stored:
        return "modelopt" if "quant_algo" in _flat(stored) else otherwise
    method = str(stored["quant_method"]).lower().replace("_", "-")
    return "modelopt" if method.startswith("modelopt") else method


def _flat(stored: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt's own file nests its keys."""
    return stored | nested if isinstance(nested := stored.get("quantization"), dict) else stored


def _fp8(stored: dict[str, Any], place: str) -> Quantization:
    keys = validate(_Fp8Keys, stored, place)
    return Quantization(
        method="fp8",
        scheme=BLOCK_FP8 if keys.weight_block_size else ROW_FP8,
        targets=_ROUTED_EXPERTS if keys.expert_dtype == "fp4" else (),
        left_out=keys.left_out,
        cache_scales=keys.kv_cache_scheme is not None,
    )


def _mxfp4(stored: dict[str, Any], place: str) -> Quantization:
    left_out = validate(_Keys, stored, place).left_out
    return Quantization(method="mxfp4", targets=_ROUTED_EXPERTS, left_out=left_out)


def _awq(stored: dict[str, Any], place: str) -> Quantization:
    keys = validate(_AwqKeys, stored, place)
    scheme = int4(keys.group_size, zero_points=True)  # they are stored even if they are all 8
    return Quantization(method="awq", scheme=scheme, left_out=keys.left_out)


def _gptq(stored: dict[str, Any], place: str) -> Quantization:
    keys = validate(_GptqKeys, stored, place)
    targets = [] if keys.lm_head else [(_HEAD, PLAIN)]  # even if `dynamic` lists it
    for pattern, own in keys.dynamic.items():
        if pattern.startswith("-:"):
            targets.append((REGEX + pattern.removeprefix("-:"), PLAIN))
        else:
            groups = validate(_GptqGroups, stored | own, f"{place}, dynamic {pattern}")
            targets.append((REGEX + pattern.removeprefix("+:"), groups.scheme()))
    return Quantization(
        method="gptq",
        scheme=keys.scheme(),
        targets=(*targets, (_HEAD, keys.scheme())),
        left_out=keys.left_out,
        act_order=keys.desc_act,
        lowered_zero_points=keys.checkpoint_format == "gptq",
    )


_METHODS: dict[str, Callable[[dict[str, Any], str], Quantization]] = {
    "fp8": _fp8,
    "fbgemm-fp8": _fp8,  # by channel, as in Meta's FP8 releases
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": read_compressed_tensors,
    "modelopt": read_modelopt,
}
