"""Each kernel test runs in Triton's interpreter on the CPU, and at real sizes on a GPU."""

import pytest
import torch


@pytest.fixture
def device(device_type):
    torch.manual_seed(0)
    with torch.device(device_type):
        yield torch.device(device_type)


@pytest.fixture
def dtype(device):
    # The interpreter has no bfloat16.
    return torch.bfloat16 if device.type == "cuda" else torch.float32
