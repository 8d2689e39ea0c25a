"""Each kernel test runs in Triton's interpreter on the CPU, and at real sizes on a GPU."""

from dataclasses import replace

import pytest
import torch

from moesaic.core.step import DecodeRow, GraphMode, PageGrant, PrefillRow, StepPlan, StepShape
from tests.support.steps import CAPACITY, NUM_PAGES, TOKENS, filled_step


def adjust_the_interpreter(monkeypatch):
    from triton.runtime import interpreter

    # A third of its time goes to overflow checks, whose results only `debug` would read.
    builder, give_methods = interpreter.interpreter_builder, interpreter._patch_lang_tensor
    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)

    def give_index_too(tensor, scope):
        """Its own calls int() on an array, which NumPy 2.4 refuses."""
        give_methods(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", give_index_too)


@pytest.fixture
def device(device_type, monkeypatch):
    if device_type == "cpu":
        adjust_the_interpreter(monkeypatch)
    torch.manual_seed(0)
    with torch.device(device_type):
        yield torch.device(device_type)


@pytest.fixture
def dtype(device):
    # The interpreter has no bfloat16.
    return torch.bfloat16 if device.type == "cuda" else torch.float32


@pytest.fixture
def as_on_hopper(device, monkeypatch):
    """Make the CPU choose among the kernels as an H100 does."""
    if device.type == "cpu":
        from moesaic.kernels.triton import tiles

        monkeypatch.setattr(tiles, "is_hopper", lambda _: True)
        monkeypatch.setattr(tiles, "processors", lambda _: 132)


@pytest.fixture
def mixed_step(device):
    """Three decodes, a chunk in mid-prompt, a whole prompt and padding, on shuffled pages."""
    pages = torch.randperm(NUM_PAGES).view(5, -1).tolist()
    plan = StepPlan(
        decodes=(DecodeRow(4), DecodeRow(0), DecodeRow(2)),
        prefills=(PrefillRow(1, 150, range(23), False), PrefillRow(3, 0, range(17), True)),
        grants=tuple(PageGrant(slot, 0, pages[slot]) for slot in range(5)),
    )
    shape = StepShape(GraphMode.PIECEWISE, TOKENS)
    return filled_step(plan, shape, device, CAPACITY, lengths={4: 300, 0: 16, 2: 1})
