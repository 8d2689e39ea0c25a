"""What a card can do, for the kernels and for those who choose among them."""

from functools import cache

import torch


@cache
def has_fp8(device: torch.device) -> bool:
    """Whether it has FP8 instructions. Triton's interpreter stands for a card that has."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)
