"""What holds the quick GPU gate complete. These need no card."""

import sys

import torch

from moesaic.kernels import ops
from moesaic.kernels.triton import dense
from moesaic.models.spec import SWIGLU
from tests.kernels.conftest import adjust_the_interpreter
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import generate, tiny_engine
from tests.support.reach import kernel_names, noting_what_is_reached
from tests.support.tools import run


def test_each_pattern_still_finds_a_test(request):
    options = ("-m", "gpu", "-p", "tests.gpu.quick", "--collect-only", "-q")
    listing = run(sys.executable, "-m", "pytest", *options, cwd=request.config.rootpath)
    assert "[granitemoe-dp2+ep-flashinfer]" in listing
    assert "[granitemoe-dp2+ep-collective]" in listing
    assert "tp2xdp2" not in listing


def test_it_asks_for_every_kernel_that_is_not_torchs_own():
    kernels = {name for name, value in vars(ops).items() if hasattr(value, "is_kernel")}
    assert kernels - kernel_names() == {"linear_by_head", "fill_tiles"}


def test_only_what_has_run_counts_as_reached(tmp_path, monkeypatch):
    adjust_the_interpreter(monkeypatch)
    folder = save_tiny_checkpoint("llama", tmp_path)
    with noting_what_is_reached() as missed:
        engine = tiny_engine(folder, max_num_batched_tokens=8, max_num_seqs=1)
        assert {"activate", "Attention (piecewise)"} <= missed
        generate(engine, [[1, 2]], 1)
        dense.activate(torch.empty(1, 4), torch.ones(1, 8), SWIGLU)
    assert missed.isdisjoint({"activate", "Attention (piecewise)"})
    assert {"rms_norm", "Attention (eager)", "Attention (decode)", "DeltaNet (piecewise)"} <= missed
