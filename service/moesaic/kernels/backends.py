"""Chooses a device's kernels, and counts how many have been compiled."""

import logging
import shutil
import sys
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch

from moesaic.core.errors import StartupError
from moesaic.core.step import Capacity
from moesaic.host.kernel_cache import LATENT_DIMS, keep_builds_local, prebuilt_folder
from moesaic.kernels.attention import PagedAttention
from moesaic.kernels.cards import has_fp8
from moesaic.kernels.latent_attention import LatentBackend
from moesaic.kernels.prompt_routes import suits_flashinfer
from moesaic.models.spec import AttentionSpec, LatentSpec

logger = logging.getLogger(__name__)

# What the kernels ran with on a GPU. Each release of a compiler has faults of its own.
TESTED_RELEASES = {"torch": "2.11.0", "triton": "3.6.0"}


def require_kernels(device: torch.device) -> None:
    """Get ready to build the device's kernels, or raise. A GPU never runs the references."""
    if device.type != "cuda":
        return
    for package in ("triton", "flashinfer"):
        if find_spec(package) is None:
            raise StartupError(
                f"Serving on a GPU needs {package}. Install Moesaic with the extra cu13 or cu12, "
                "or pass --device cpu."
            )
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise StartupError(
            f"{torch.cuda.get_device_name(device)} is too old: the kernels need compute "
            "capability 8.0 or later. Pass --device cpu."
        )
    if not any(map(shutil.which, ("gcc", "clang"))):
        raise StartupError("Triton needs a C compiler, and neither gcc nor clang is on PATH.")
    keep_builds_local()


def untested_releases() -> str | None:
    """Name what is installed in place of a tested release."""
    found = {name: version(name).partition("+")[0] for name in TESTED_RELEASES}
    others = [
        f"{name} {found[name]} is installed, but the kernels were tested with {tested}. "
        for name, tested in TESTED_RELEASES.items()
        if found[name] != tested
    ]
    return f"{''.join(others)}The extras cu13 and cu12 install that." if others else None


def require_fp8(device: torch.device) -> None:
    if not has_fp8(device):
        raise StartupError(
            f"{torch.cuda.get_device_name(device)} has no FP8, which needs compute capability 8.9 "
            "or later. Serve without --kv-cache-dtype fp8."
        )


def choose_attention(
    spec: AttentionSpec,
    capacity: Capacity,
    device: torch.device,
    dtype: torch.dtype,
    *,
    fp8_cache: bool,
) -> PagedAttention:
    """Return FlashInfer's back end if it suits and is prebuilt, and otherwise our own.

    FlashInfer is a little quicker, but not worth the minutes that it would take to build now.
    """
    if device.type == "cuda" and suits_flashinfer(spec, dtype.itemsize):
        capability = torch.cuda.get_device_capability(device)
        if prebuilt_folder(capability).is_dir():  # first, to spare a slow import
            from moesaic.kernels.flashinfer import FlashInferAttention
            from moesaic.kernels.precompile import is_attention_built

            if is_attention_built(capability, dtype, spec.head_dim, fp8_cache):
                return FlashInferAttention(spec, capacity, device, dtype, fp8_cache=fp8_cache)
        flags = "--arch {}.{} --dtype {}".format(*capability, str(dtype).removeprefix("torch."))
        flags += f" --head-dim {spec.head_dim}" + " --kv-cache-dtype fp8" * fp8_cache
        logger.info("`moesaic precompile %s` may make long prompts quicker.", flags)
    return PagedAttention(spec, capacity, device, dtype)


def choose_latent_attention(
    spec: LatentSpec,
    capacity: Capacity,
    device: torch.device,
    dtype: torch.dtype,
    *,
    fp8_cache: bool,
) -> LatentBackend:
    dims = (spec.rank, spec.nope_dim, spec.rope.dim, spec.value_dim)
    if device.type == "cuda" and dtype.itemsize == 2 and dims == LATENT_DIMS:
        from moesaic.kernels.flashinfer import FlashInferLatentBackend

        logger.info("Without `moesaic precompile`, this model's first start builds for minutes.")
        return FlashInferLatentBackend(spec, capacity, device, dtype, fp8_cache=fp8_cache)
    return LatentBackend(spec, capacity, device, dtype)


class CompileCounter:
    """Counts the Triton variants and FlashInfer modules that this process builds or loads."""

    def __init__(self, device: torch.device) -> None:
        self._triton_variants = 0
        if device.type == "cuda":
            from triton import knobs

            earlier = knobs.runtime.jit_post_compile_hook

            def note_variant(**details: Any) -> Any:
                self._triton_variants += 1
                return earlier(**details) if earlier else None

            knobs.runtime.jit_post_compile_hook = note_variant

    @property
    def count(self) -> int:
        bindings = sys.modules.get("moesaic.kernels.flashinfer")
        return self._triton_variants + (bindings.count_modules() if bindings else 0)
