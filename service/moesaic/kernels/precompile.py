"""Builds the FlashInfer modules that a rank can load. Needs no GPU.

Set FLASHINFER_CUDA_ARCH_LIST before importing this, since FlashInfer reads it on import.
"""

import shutil
from collections.abc import Collection, Iterable
from itertools import product
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from flashinfer.jit import build_jit_specs, comm
from flashinfer.jit.attention import modules as attention

from moesaic.host.kernel_cache import LATENT_DIMS, LATENT_HEAD_DIM, prebuilt_folder
from moesaic.kernels.flashinfer import (
    ALL_REDUCE_MAJORS,
    attention_backend,
    place_of,
    put_ninja_on_path,
)
from moesaic.kernels.inputs import FP8

# No position encoding, window, logit cap, 16-bit reduction or scales.
_PLAIN = (0, False, False, False, False)


def list_modules(
    capability: tuple[int, int],
    dtypes: Iterable[str],
    head_dims: Collection[int],
    *,
    fp8_cache: bool = False,
) -> list[Any]:
    modules = [comm.gen_nvlink_one_sided_alltoall_module()]
    if capability[0] in ALL_REDUCE_MAJORS:
        modules.append(comm.gen_trtllm_comm_module())
    for name, size in product(dtypes, head_dims):
        list_for = _latent_modules if size == LATENT_HEAD_DIM else _paged_modules
        modules += list_for(capability, getattr(torch, name), size, fp8_cache)
    return modules


def is_attention_built(
    capability: tuple[int, int], dtype: torch.dtype, head_dim: int, fp8_cache: bool
) -> bool:
    [module] = _paged_modules(capability, dtype, head_dim, fp8_cache)
    return place_of(module, prebuilt_folder(capability)).exists()


def _paged_modules(
    capability: tuple[int, int], dtype: torch.dtype, size: int, fp8_cache: bool
) -> list[Any]:
    backend, generate = attention_backend(capability), attention.gen_batch_prefill_module
    cached = dtype  # FA3 gets an FP8 cache's keys widened
    if backend == "fa2":
        generate, cached = attention._gen_batch_prefill_primary_module, FP8 if fp8_cache else dtype
    return [generate(backend, dtype, cached, dtype, torch.int32, size, size, *_PLAIN)]


def _latent_modules(
    capability: tuple[int, int], dtype: torch.dtype, size: int, fp8_cache: bool
) -> list[Any]:
    typed, (rank, _, rotary, value) = (attention_backend(capability), *[dtype] * 3), LATENT_DIMS
    expanded = attention.gen_single_prefill_module(*typed, size, value, *_PLAIN)
    if fp8_cache:
        return [expanded]
    return [expanded, attention.gen_batch_mla_module(*typed, torch.int32, rank, rotary, False)]


def build(modules: list[Any], folder: Path) -> None:
    """Build modules into `folder`, in one run of ninja so that no core waits for a last file."""
    put_ninja_on_path()
    build_jit_specs(modules, verbose=False, skip_prebuilt=False)
    for module in modules:
        target = place_of(module, folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        # No rank may load half a file, and other nodes may be writing to this folder too.
        partial = target.with_suffix(f".{uuid4().hex}")
        shutil.copy(module.jit_library_path, partial)
        partial.replace(target)
