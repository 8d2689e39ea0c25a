"""Where `moesaic precompile` and `moesaic tune` leave their results, and where a rank looks."""

import os
from importlib.metadata import version
from pathlib import Path

FOLDER_VARIABLE = "MOESAIC_KERNEL_DIR"
HEAD_DIMS = (64, 128, 256)  # those that FlashInfer's attention takes
LATENT_DIMS = (512, 128, 64, 128)  # and its MLA: the rank, a key's two parts, and a value
LATENT_HEAD_DIM = sum(LATENT_DIMS[1:3])


def kernel_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get(FOLDER_VARIABLE) or cache / "moesaic" / "kernels")


def prebuilt_folder(capability: tuple[int, int]) -> Path:
    """FlashInfer loads such a module unchecked, so the path holds all that it must match."""
    release = f"flashinfer-{version('flashinfer-python')}"
    return kernel_folder() / release / "sm{}{}".format(*capability)
