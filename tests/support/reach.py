"""Notes which kernels and layers a process runs."""

import inspect
import pkgutil
import traceback
from contextlib import contextmanager
from importlib import import_module
from itertools import islice
from unittest import mock

from torch import nn
from triton.runtime.jit import KernelInterface

from moesaic import layers
from moesaic.core.step import GraphMode
from moesaic.engine.rank import ReadyRank
from moesaic.kernels import ops, triton


def _modules_of(package):
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    return [import_module(each.name) for each in found]


def kernel_names():
    """Those of `ops` that are written in Triton."""
    in_triton = {name for module in _modules_of(triton) for name in vars(module)}
    return {name for name in in_triton if hasattr(getattr(ops, name, None), "is_kernel")}


def layer_names():
    """The modules that take part in a step, and so take its context."""
    return {
        kind.__name__
        for module in _modules_of(layers)
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, nn.Module)
        and "ctx" in inspect.signature(getattr(kind, "paced", kind.forward)).parameters
    }


def _in_mode(names, mode):
    return {f"{name} ({mode.name.lower()})" for name in names}


@contextmanager
def noting_what_is_reached():
    """Yield the set of those that are still missed. For a layer, warm-up does not count."""
    missed = kernel_names().union(*(_in_mode(layer_names(), mode) for mode in GraphMode))
    launch_kernel, launch_step = KernelInterface.__getitem__, ReadyRank.launch

    def note_kernel(kernel, grid):
        for frame, _ in islice(traceback.walk_stack(inspect.currentframe()), 8):
            if frame.f_globals["__name__"].startswith(triton.__name__):
                missed.discard(frame.f_code.co_name)
        return launch_kernel(kernel, grid)

    def note_layers(rank, plan, shape, *rest):
        models = filter(None, (rank.runner.model, getattr(rank.runner.drafter, "model", None)))
        kinds = {kind for each in models for own in each.modules() for kind in type(own).__mro__}
        missed.difference_update(_in_mode((kind.__name__ for kind in kinds), shape.mode))
        return launch_step(rank, plan, shape, *rest)

    with (
        mock.patch.object(KernelInterface, "__getitem__", note_kernel),
        mock.patch.object(ReadyRank, "launch", note_layers),
    ):
        yield missed
