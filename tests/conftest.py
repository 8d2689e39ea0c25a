import os

import pytest


def pytest_configure(config):
    """Keep every run but `-m gpu` on the CPU. Both are read when torch and Triton are imported."""
    if config.getoption("markexpr") != "gpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_type(request):
    return request.param
