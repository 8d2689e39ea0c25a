"""Slices of stored tensors, against the safetensors library."""

import os
import random
from functools import partial
from itertools import repeat
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from moesaic.checkpoint import transfer
from moesaic.checkpoint.rearranged import in_usual_order
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.checkpoint.stored import Stored
from moesaic.core.errors import StartupError

TYPES = [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.int32, torch.float64]
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
EXPERTS = 5


@pytest.fixture(autouse=True)
def small_thresholds():
    """So that tiny tensors are cut into runs, and fill several buffers."""
    with mock.patch.multiple(transfer, _BUFFER_BYTES=1000, _LONGEST_RUN=128):
        yield


def random_bytes(shape, dtype):
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.randint(256, (size,), dtype=torch.uint8).view(dtype).view(shape)


def random_index(rng, shape):
    def part(size):
        first, end = sorted(rng.choices(range(size + 1), k=2))
        cut = slice(first, end, rng.choice([None, None, 2]))
        return rng.choice([rng.randrange(size), slice(None), slice(None), slice(first, None), cut])

    return tuple(map(part, shape[: rng.randint(0, len(shape))]))


def test_any_slice_has_the_stored_bytes(tmp_path, device_type):
    rng, files, expected = random.Random(0), [{}, {}], {}
    torch.manual_seed(0)
    for n in range(20):
        shape = [rng.randint(1, 24) for _ in range(n % 4)]
        stack = expected[f"model.{n}.experts.*.w"] = random_bytes([EXPERTS, *shape], TYPES[n % 5])
        for expert, each in enumerate(stack):
            rng.choice(files)[f"model.{n}.experts.{expert}.w"] = each.clone()
        expected[f"model.{n}.w"] = files[0][f"model.{n}.w"] = random_bytes(shape, TYPES[n % 5])
    for n, tensors in enumerate(files):
        save_file(tensors, tmp_path / f"{n}.safetensors")
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.names == expected.keys()

    reads = [(name, random_index(rng, x.shape)) for name, x in expected.items() for _ in range(12)]
    device = torch.empty(0, device=device_type).device
    results = {}

    def read_one(n):
        results[n] = checkpoint.read(*reads[n])

    checkpoint.run_on(device, (partial(read_one, n) for n in range(len(reads))))
    for n, (name, index) in enumerate(reads):
        read, wanted = results[n], expected[name][index]
        assert (read.device, read.dtype, read.shape) == (device, wanted.dtype, wanted.shape)
        as_bytes = (x.cpu().view(INTEGERS[x.itemsize]) for x in (read, wanted))
        assert torch.equal(*as_bytes), (name, index)
    assert checkpoint.read("model.1.w", ()).is_cpu


@pytest.mark.parametrize("index", [(), (slice(None), slice(2, 9))], ids=["whole", "columns"])
def test_a_file_that_is_cut_short_after_it_was_opened_is_named(tmp_path, device_type, index):
    save_file({"model.w": torch.ones(400, 16)}, path := tmp_path / "model.safetensors")
    checkpoint = Checkpoint(tmp_path)
    os.truncate(path, 9000)
    device = torch.empty(0, device=device_type).device
    job = partial(checkpoint.read, "model.w", index)
    with pytest.raises(StartupError, match=r"model\.safetensors was cut short"):
        checkpoint.run_on(device, repeat(job))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_rearranged_stacks_read_in_the_usual_order(tmp_path, transposed, interleaved):
    """Both are published transposed. Only the first one's shape shows whether they still are."""
    usual = {"model.gate_up": torch.randn(3, 12, 6), "model.down": torch.randn(3, 6, 6)}
    stored = dict(usual)
    if interleaved:
        stored["model.gate_up"] = torch.stack(usual["model.gate_up"].chunk(2, 1), 2).flatten(1, 2)
    stored = {name: (x.mT if transposed else x).contiguous() for name, x in stored.items()}
    save_file(stored, tmp_path / "model.safetensors")
    form = {
        name: Stored(tuple(x.shape), transposed=True, interleaved=interleaved and "up" in name)
        for name, x in usual.items()
    }
    rng = random.Random(0)
    for name, view in in_usual_order(Checkpoint(tmp_path), form).items():
        view.require(name, form[name].shape, {"F32"})
        for _ in range(50):
            cuts = [slice(*sorted(rng.choices(range(n + 1), k=2))) for n in form[name].shape]
            index = (rng.choice([1, cuts[0]]), *cuts[1:])[: rng.randint(0, 3)]
            assert torch.equal(view.read(name, index), usual[name][index]), (name, index)


def test_an_expert_in_two_files_is_refused(tmp_path):
    for name in "ab":
        save_file({"model.mlp.experts.0.w": torch.ones(2)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(StartupError, match=r"experts\.0\.w is stored twice.*b\.safetensors"):
        Checkpoint(tmp_path)
