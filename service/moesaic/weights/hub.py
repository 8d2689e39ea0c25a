"""Turns a model's name into a folder on this machine."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError

from moesaic.core.errors import StartupError

# Never code and never pickles.
_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model*.safetensors"]


def locate_model(model: str, *, with_weights: bool) -> Path:
    """Return the model's folder, downloading what is missing if `model` is a hub name."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists():
        raise StartupError(f"{model} is a file. Name the folder that holds config.json.")
    patterns = _TEXT_FILES + (_WEIGHT_FILES if with_weights else [])
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except HFValidationError:
        raise StartupError(f"{model} is neither a folder nor a valid hub name.") from None
    except GatedRepoError:
        raise StartupError(
            f"{model} is gated. Accept its licence on the hub, then set HF_TOKEN."
        ) from None
    except Exception as error:  # the hub's errors and those of its HTTP client share no base
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(
            f"{model} is not a folder, and could not be downloaded from the hub: {cause}"
        ) from None
