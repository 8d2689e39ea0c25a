"""How fast a checkpoint in the page cache reaches the device, and what its names cost a rank.

python -m benchmarks.bench_loading [bf16] [fp8] [nvfp4] [awq] [names]

The checkpoints have real configs and random bytes. They are written under TMPDIR, one at a time.
For a server's figures, set what its ranks do: OMP_WAIT_POLICY=PASSIVE GOMP_SPINCOUNT=10000.
"""

import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from unittest import mock

import torch

from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.declaration import declare_model
from moesaic.checkpoint.loader import load_weights
from moesaic.checkpoint.names import parameter_forms
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.checkpoint.stored import Submatrix
from moesaic.checkpoint.transfer import Transfer
from moesaic.core.layout import Layout
from moesaic.layers.decoder import Decoder
from tests.support.real_shapes import cut_down

Tensors = dict[str, tuple[str, tuple[int, ...]]]  # each one's type and shape

FILE_BYTES = 2 * 10**9
ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8, "F8_E4M3": 1, "U8": 1}


def fp8(module: str, rows: int, columns: int) -> Tensors:
    return {
        f"{module}.weight": ("F8_E4M3", (rows, columns)),
        f"{module}.weight_scale_inv": ("F32", (-(-rows // 128), -(-columns // 128))),
    }


def nvfp4(module: str, rows: int, columns: int) -> Tensors:
    return {
        f"{module}.weight": ("U8", (rows, columns // 2)),
        f"{module}.weight_scale": ("F8_E4M3", (rows, columns // 16)),
        f"{module}.weight_scale_2": ("F32", ()),
        f"{module}.input_scale": ("F32", ()),
    }


def awq(module: str, rows: int, columns: int) -> Tensors:
    return {
        f"{module}.qweight": ("I32", (columns, rows // 8)),
        f"{module}.qzeros": ("I32", (columns // 128, rows // 8)),
        f"{module}.scales": ("F16", (columns // 128, rows)),
    }


FORMATS: dict[str, tuple[Callable[[str, int, int], Tensors] | None, dict[str, object] | None]] = {
    "bf16": (None, None),
    "fp8": (fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "nvfp4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}),
}
# Each has about 16 GB.
MODELS = [
    ("llama-3.1-8b", "bf16", 32),
    ("llama-3.1-8b", "fp8", 64),
    ("llama-3.1-8b", "awq", 120),
    ("qwen3-30b-a3b", "bf16", 12),
    ("qwen3-30b-a3b", "fp8", 24),
    ("qwen3-30b-a3b", "nvfp4", 42),
    ("qwen3-30b-a3b", "awq", 46),
]


def published(folder: Path, model: str, format: str, layers: int) -> Tensors:
    """Write the config, and return the tensors as publishers store them: experts one by one."""
    pack, declared = FORMATS[format]
    cut_down(model, folder, num_hidden_layers=layers, quantization_config=declared)
    tensors: Tensors = {}
    for *_, form in parameter_forms(Decoder(read_config(folder))):
        for name, (shape, [(_, target), *_], *_) in form.items():
            packed = isinstance(target, Submatrix) and target.matrix.quantizable
            if pack and packed and name != "lm_head.weight":
                tensors |= pack(name.removesuffix(".weight"), *shape)
            else:
                tensors[name] = "BF16", shape
    return tensors


def headers(tensors: Tensors) -> list[dict[str, dict]]:
    """Share tensors out over files. In each, the widest types come first, then names in order."""
    sizes = {name: ITEM_BYTES[dtype] * math.prod(shape) for name, (dtype, shape) in tensors.items()}
    files: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            files.append([])
            room = FILE_BYTES
        files[-1].append(name)
        room -= size
    result = []
    for names in files:
        header, end = {}, 0
        for name in sorted(names, key=lambda name: (-ITEM_BYTES[tensors[name][0]], name)):
            (dtype, shape), start, end = tensors[name], end, end + sizes[name]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
        result.append(header)
    return result


def write(folder: Path, tensors: Tensors, *, sparse: bool) -> None:
    block = memoryview(os.urandom(64 * 2**20))

    def write_file(n: int, header: dict[str, dict]) -> None:
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        size = max(each["data_offsets"][1] for each in header.values())
        with (folder / f"model-{n:05}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for first in () if sparse else range(0, size, len(block)):
                file.write(block[: size - first])
            file.truncate(8 + len(text) + size)

    with ThreadPoolExecutor(8) as writers:
        list(writers.map(write_file, count(), headers(tensors)))


def start(folder: Path, layout: Layout, device: torch.device) -> tuple[float, float, float, int]:
    """Return the seconds to open, to declare and to load, and the bytes that the rank holds."""
    spec, began = read_config(folder), time.perf_counter()
    checkpoint = Checkpoint(folder)
    opened = time.perf_counter()
    model = declare_model(spec, spec.part(layout, layout.size - 1), checkpoint)
    declared = time.perf_counter()
    model.allocate(device, torch.bfloat16)
    if device.type == "cuda":
        torch._C._host_emptyCache()  # so that every load pins its buffers anew
        torch.cuda.synchronize()
    allocated = time.perf_counter()
    load_weights(model, checkpoint)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return opened - began, declared - opened, time.perf_counter() - allocated, model.weight_bytes(2)


def rate(wanted: str) -> None:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    for model, format, layers in (each for each in MODELS if each[1] == wanted):
        with tempfile.TemporaryDirectory() as temporary:
            tensors = published(folder := Path(temporary), model, format, layers)
            write(folder, tensors, sparse=False)
            for tp in (1, 4):
                opening, _, loading, size = start(folder, Layout(tp=tp), device)
                print(
                    f"{model}, {format}, {len(tensors):,} tensors, tp{tp}: opened in "
                    f"{opening:.2f} s, {size / 1e9:.1f} GB at {size / 1e9 / loading:.1f} GB/s",
                    flush=True,
                )


def names() -> None:
    """Time all of a start but the bytes themselves: tensors are meta, and files are holes."""

    def no_bytes(_, places, runs):
        return torch.empty(
            len(places) * len(runs.starts) * runs.length, dtype=torch.uint8, device="meta"
        )

    with tempfile.TemporaryDirectory() as temporary, mock.patch.object(Transfer, "read", no_bytes):
        tensors = published(folder := Path(temporary), "deepseek-v3", "fp8", 61)
        write(folder, tensors, sparse=True)
        for layout in (Layout(tp=8), Layout(dp=16, expert_parallel=True)):
            opening, declaring, loading, _ = start(folder, layout, torch.device("meta"))
            print(
                f"DeepSeek-V3, {len(tensors):,} tensors, {layout}: {opening:.2f} s to open, "
                f"{declaring:.2f} s to declare, {loading:.2f} s to address and place the pieces"
            )


if __name__ == "__main__":
    for name in sys.argv[1:] or (*FORMATS, "names"):
        if name == "names":
            names()
        else:
            rate(name)
