"""Reads the tensors of a folder of safetensors files."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from moesaic.core.errors import StartupError
from moesaic.core.json_files import read_json

_FLOAT_TYPES = {"F16", "BF16", "F32", "F64"}


class Checkpoint:
    """Opening one reads only the files' headers."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Any] = {}  # by tensor name
        self.paths = _weight_files(folder)
        for path in self.paths:
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is not a whole safetensors file: {error}") from None
            for name in file.keys():  # noqa: SIM118 (the file is not iterable)
                if name in self._files:
                    raise StartupError(f"The tensor {name} is stored twice, once in {path.name}")
                self._files[name] = file
        self.names = self._files.keys()

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Raise unless the tensor holds floats of this shape."""
        header = self._files[name].get_slice(name)
        if (stored := tuple(header.get_shape())) != shape:
            raise StartupError(
                f"The tensor {name} has the shape {stored}, but config.json implies {shape}"
            )
        if (dtype := header.get_dtype()) not in _FLOAT_TYPES:
            raise StartupError(f"The tensor {name} has the type {dtype}, which is not supported")

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        """The files are mapped, so only the pages under the slice are fetched."""
        tensor: Tensor = self._files[name].get_slice(name)[index]
        return tensor


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not (index := folder / "model.safetensors.index.json").exists():
        if found := sorted(folder.glob("*.safetensors")):
            return found
        raise StartupError(
            f"{folder} holds no .safetensors file. Other formats are not read; "
            "--load-format dummy serves random weights."
        )
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StartupError(f"{index} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise StartupError(f"{index.name} names {name}, which is not in {folder}")
    return [folder / name for name in names]
