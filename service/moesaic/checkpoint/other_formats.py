"""Says what a model is that we cannot read, and what to do about it."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NoReturn

from moesaic.core.errors import StartupError
from moesaic.core.json_files import read_optional_json

ADAPTER_FILE = "adapter_config.json"
MERGE = "Merge it into its base model with PEFT's merge_and_unload, and serve what that saves."
GGUF = "GGUF is not read. Serve the safetensors model that it was made from."
_ORIGINAL = "Serve the safetensors model that it was made from."
_FORMATS = {  # the first that matches
    ("*.gguf",): f"is a GGUF model. {GGUF}",
    ("*.onnx", "*.engine", "*.mlpackage*", "*.tflite", "openvino_model.*", "*.llamafile"): (
        f"was exported for another runtime. {_ORIGINAL}"
    ),
    ("consolidated*",): (
        "is in Mistral's or Meta's own format. Serve its release in transformers' format."
    ),
    ("*.distcp", "zero_to_fp32.py", "*model_world_size_*.pt"): (
        "is a trainer's sharded checkpoint. Merge it with the trainer's own tool, "
        "and save it with transformers' save_pretrained."
    ),
    ("*model*.bin", "*model*.bin.index.json", "*model*.pt", "*.pth", "*.ckpt"): (
        "has its weights in pickles, which can run code and are never read. If you trust them, "
        "load the model with transformers and call save_pretrained, which writes safetensors."
    ),
    ("*.h5", "*.msgpack", "*.npz", "*.nemo"): (
        "has its weights in another framework's format. Convert them to transformers' safetensors."
    ),
}
_LFS_POINTER = b"version https://git-lfs"


def refuse_other_formats(model: str, folder: Path, files: Collection[str]) -> None:
    """For a model without safetensors, raise if its `files` show what it is instead."""
    if ADAPTER_FILE in files:
        base = read_optional_json(folder / ADAPTER_FILE).get("base_model_name_or_path")
        of_base = f" for {base}" if base else ""
        raise StartupError(
            f"{model} is an adapter{of_base}, and no whole model. Serve its base with "
            f"--enable-lora --lora-modules NAME={model}. Or: {MERGE}"
        )
    for patterns, what in _FORMATS.items():
        for name in sorted(files):
            if any(fnmatch(name.lower(), pattern) for pattern in patterns):
                raise StartupError(f"{model}, with {name}, {what}")


def refuse_without_config(model: str, folder: Path, files: Collection[str]) -> NoReturn:
    if inner := sorted(name for name in files if name.endswith("/config.json")):
        refuse_other_formats(model, folder, [name for name in files if "/" not in name])
        raise StartupError(
            f"{model} has no config.json, but its folder {Path(inner[-1]).parent} has one. "
            "Name that folder, on this machine."
        )
    refuse_other_formats(model, folder, files)
    raise StartupError(
        f"{model} has no config.json. A model is a folder as transformers' save_pretrained writes."
    )


def refuse_lfs_pointers(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        with suppress(OSError), (folder / name).open("rb") as file:  # its reader says why not
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise StartupError(
                    f"{folder / name} is a Git LFS pointer, and not the file itself. "
                    "Run `git lfs pull` in that folder, or serve the model by its hub name."
                )
