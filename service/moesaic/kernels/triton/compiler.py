"""Keeps Triton's known faults out of every kernel, whatever sizes a model gives it."""

import os
import subprocess
from tempfile import NamedTemporaryFile
from typing import Any

from triton import knobs
from triton.backends.nvidia.compiler import CUDABackend

from moesaic.core.errors import StartupError
from moesaic.kernels.disassembly import unwritten_descriptors


class MiscompiledError(StartupError):
    pass


def guard_the_compiler() -> None:
    # Triton 3.6 leaves a barrier out of Blackwell's own products (tcgen05), and they race.
    # Without them it uses Ampere's.
    os.environ.setdefault("DISABLE_MMA_V5", "1")
    assemble = CUDABackend.make_cubin

    def assemble_and_check(backend: Any, ptx: str, metadata: dict[str, Any], *rest: Any) -> bytes:
        """Assemble a kernel, and raise if it is miscompiled, so that Triton never caches it."""
        cubin: bytes = assemble(backend, ptx, metadata, *rest)
        if "wgmma" in ptx and (faults := unwritten_descriptors(disassemble(cubin))):
            raise MiscompiledError(
                f"Triton's ptxas built the kernel {metadata['name']} wrongly for this model's "
                f"sizes ({faults[0]}). Set DISABLE_MMA_V3=1, which is right but slower."
            )
        return cubin

    CUDABackend.make_cubin = assemble_and_check


def disassemble(cubin: bytes) -> str:
    with NamedTemporaryFile(buffering=0) as file:
        file.write(cubin)
        command = [knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.PIPE)  # it warns
