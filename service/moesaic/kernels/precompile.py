"""Builds the FlashInfer modules that a rank would build at its first start. Needs no GPU.

Set FLASHINFER_CUDA_ARCH_LIST before importing this, since FlashInfer reads it on import.
"""

import shutil
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Any

import torch
from flashinfer.jit import build_jit_specs, comm
from flashinfer.jit.attention import modules as attention

from moesaic.kernels.flashinfer import attention_backend, put_ninja_on_path


def list_modules(
    capability: tuple[int, int], dtypes: Iterable[str], head_dims: Iterable[int]
) -> list[Any]:
    backend = attention_backend(capability)
    generate = attention.gen_batch_prefill_module
    if backend == "fa2":
        generate = attention._gen_batch_prefill_primary_module
    # No position encoding, window, logit cap or 16-bit reduction.
    plain = (0, False, False, False, False)
    return [
        comm.gen_nvlink_one_sided_alltoall_module(),
        *(
            generate(backend, *[getattr(torch, dtype)] * 3, torch.int32, size, size, *plain)
            for dtype, size in product(dtypes, head_dims)
        ),
    ]


def build(modules: list[Any], folder: Path) -> None:
    """One run of ninja for all, so that no core waits for a module's last file."""
    put_ninja_on_path()
    build_jit_specs(modules, verbose=False, skip_prebuilt=False)
    for module in modules:
        target = folder / module.name / module.jit_library_path.name
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(".partial")  # a rank that starts now must not load half
        shutil.copy(module.jit_library_path, partial)
        partial.replace(target)
