import os
import subprocess
import sys

import pytest
import torch

from moesaic.cli import run
from moesaic.commands import precompile
from moesaic.host.kernel_cache import FOLDER_VARIABLE, prebuilt_folder
from tests.support import tools
from tests.support.checkpoints import save_tiny_checkpoint

# In a fresh process, since FlashInfer keeps what it has loaded.
START = """
import sys
from flashinfer.comm.trtllm_ar import get_trtllm_comm_module
from flashinfer.jit import jit_spec_registry
from moesaic.core.settings import Settings
from moesaic.engine.engine import Engine
from flashinfer.moe_ep.backends.split.comm.nvlink_one_sided import kernels
from moesaic.kernels.precompile import list_modules
import torch

Engine.load(Settings(model=sys.argv[1], enforce_eager=True, max_num_seqs=1, kv_cache_tokens=256,
                     max_num_batched_tokens=16, gpu_memory_utilization=0.1))
kernels.get_nvlink_one_sided_alltoall_module()  # a rank would, if the card had NVLink
get_trtllm_comm_module()
asked = set(jit_spec_registry.get_all_specs())
modules = list_modules(torch.cuda.get_device_capability(), ["bfloat16"], [64])
listed = {each.name for each in modules}
assert listed <= asked, (listed, asked)
mapped = {line.split()[-1] for line in open("/proc/self/maps")}
print(*(path for path in mapped if any(name in path for name in asked)))
"""


@pytest.mark.parametrize("typed", ["9.0", "90", "sm_90", "9.0a", "SM90a"])
def test_any_spelling_of_an_architecture(typed):
    assert precompile._capability(typed) == (9, 0)


LISTING = """
import sys
from unittest.mock import MagicMock
for name in ("flashinfer", "flashinfer.jit", "flashinfer.jit.attention"):
    sys.modules[name] = MagicMock()
from moesaic.kernels.precompile import comm, list_modules
module = comm.gen_trtllm_comm_module()
print(*(major for major in range(8, 14) if module in list_modules((major, 0), [], [])))
"""


@pytest.mark.slow
def test_the_all_reduce_is_left_out_where_flashinfer_would_refuse_the_whole_build():
    listed = subprocess.check_output([sys.executable, "-c", LISTING], text=True, timeout=120)
    assert listed.split() == ["9", "10", "12"]  # as `gen_trtllm_comm_module` has them


@pytest.mark.parametrize("typed", ["7.5", "hopper", "9"])
def test_a_wrong_architecture_is_refused(typed, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(["precompile", "--arch", typed])
    assert "8.0 or later" in capsys.readouterr().err


@pytest.mark.parametrize(("installed", "said"), [(None, "extra cu13"), (True, "set CUDA_HOME")])
def test_what_is_missing_is_named(monkeypatch, tmp_path, capsys, installed, said):
    monkeypatch.setattr(precompile, "find_spec", lambda _: installed)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert run(["precompile"]) == 1
    assert said in capsys.readouterr().err


@pytest.mark.gpu
def test_a_rank_starts_on_what_was_built_without_a_gpu(tmp_path, monkeypatch):
    """Builds into MOESAIC_KERNEL_DIR if that is set, and takes what is there already."""
    monkeypatch.setenv(FOLDER_VARIABLE, os.environ.get(FOLDER_VARIABLE, str(tmp_path)))
    capability = torch.cuda.get_device_capability()
    if not (folder := prebuilt_folder(capability)).exists():
        flags = ("--arch", "{}.{}".format(*capability), "--head-dim", 64)
        no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        tools.run(sys.executable, "-m", "moesaic", "precompile", *flags, env=no_gpu)
    model = save_tiny_checkpoint("llama", tmp_path / "model", head_dim=64)
    no_compiler = os.environ | {"FLASHINFER_DISABLE_JIT": "1"}
    loaded = tools.run(sys.executable, "-c", START, model, env=no_compiler).splitlines()[-1].split()
    assert len(loaded) == 3
    assert all(path.startswith(str(folder)) for path in loaded)
