"""How much memory a device has to give."""

import psutil
import torch

from moesaic.core.errors import StartupError
from moesaic.host.memory import container_limits
from moesaic.runner.footprint import CUDA_RUNTIME_BYTES, GIB

_CPU_SERVICE_BYTES = 2 * GIB  # left for Ray, the router and torch itself


def memory_budget(device: torch.device, utilization: float, ranks_on_node: int = 1) -> int:
    if device.type != "cuda":
        limits = [each.total - _CPU_SERVICE_BYTES for each in container_limits()]
        return min([int(psutil.virtual_memory().available), *limits]) // ranks_on_node
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    budget = int(total * utilization)
    # Part of what is not free is this process's own context, which the plan counts.
    if budget > free + CUDA_RUNTIME_BYTES // 2:
        raise StartupError(
            f"--gpu-memory-utilization {utilization} asks for {budget / GIB:.2f} GiB, but only "
            f"{free / GIB:.2f} of the GPU's {total / GIB:.2f} GiB are free. Lower it, or end the "
            "other programs on this GPU."
        )
    return budget


def used_gpu_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return total - free
