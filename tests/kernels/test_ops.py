"""`ops` names each Triton kernel, so that editors find it, and imports none until it is used."""

import runpy
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

from moesaic.kernels import ops
from tests.support.reach import kernel_names
from tests.support.tools import run


def test_a_gpus_tensor_goes_to_the_triton_kernel_of_the_same_name():
    fresh, on_gpu = runpy.run_path(ops.__file__), SimpleNamespace(is_cuda=True)
    for name in kernel_names():
        module = import_module(fresh[name].__module__.replace(".reference.", ".triton."))
        with mock.patch.object(module, name) as kernel:
            fresh[name](on_gpu)
        kernel.assert_called_once_with(on_gpu)


def test_the_cpu_runs_a_kernel_without_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch
from moesaic.kernels import ops
from moesaic.models.spec import SWIGLU
ops.activate(out := torch.empty(1, 1), torch.tensor([[100.0, 2.0]]), SWIGLU)
print(out.item())
"""
    assert run(sys.executable, "-c", program) == "200.0\n"
