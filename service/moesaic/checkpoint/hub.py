"""Turns a model's name into a folder on this machine."""

import glob
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.errors import DryRunError, GatedRepoError, HFValidationError
from huggingface_hub.utils.tqdm import tqdm

from moesaic.checkpoint import other_formats
from moesaic.checkpoint.files import INDEX_FILE, TEXT_FILES, WHOLE_FILE, present, weight_names
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings

# Never code and never pickles. The last three only show what we cannot read.
_SMALL_FILES = (
    *TEXT_FILES,
    INDEX_FILE,
    other_formats.ADAPTER_FILE,
    "tokenizer.model",
    "vocab.json",
)

# A process asks for a model's latest commit once, so all its files are of that commit.
_commits: dict[tuple[str, str | None], str] = {}


def locate_model(settings: Settings, *, with_weights: bool) -> Path:
    """Return the model's folder, downloading what is missing if it has a hub name."""
    model, path = settings.model, Path(settings.model).expanduser()
    on_hub = not path.is_dir()
    if on_hub and (model.lower().endswith(".gguf") or "gguf:" in model.lower()):
        raise StartupError(f"{model} names a GGUF file. {other_formats.GGUF}")
    if on_hub and path.exists():
        raise StartupError(f"{model} is a file. Name the folder that holds config.json.")
    folder = _download(settings, _SMALL_FILES) if on_hub else path.resolve()
    if not (folder / "config.json").exists():
        files = _on_hub(settings, folder) or present(folder, ["*", "*/*", "*/*/config.json"])
        other_formats.refuse_without_config(model, folder, files)
    other_formats.refuse_lfs_pointers(folder, present(folder, _SMALL_FILES))
    if with_weights and on_hub:
        _download(settings, map(glob.escape, check_weights(settings, folder) or [WHOLE_FILE]))
    return folder


def check_weights(settings: Settings, folder: Path) -> list[str]:
    """Refuse weights that we cannot read, without downloading any. Return their files' names.

    They need not be in `folder`, since only ranks read them.
    """
    model, listed = settings.model, _on_hub(settings, folder)
    files = listed or present(folder, ["*"])
    names = weight_names(folder, files)
    if not set(names) & set(files):
        other_formats.refuse_other_formats(model, folder, files)
    other_formats.refuse_lfs_pointers(folder, names)
    if listed and (missing := set(names or [WHOLE_FILE]) - set(listed)):
        raise StartupError(f"{model} on the hub lacks {min(missing)}.")
    return names


def _on_hub(settings: Settings, folder: Path) -> list[str]:
    """List the files of a downloaded model's commit, or nothing if the hub does not answer."""
    if _commits.get((settings.model, settings.revision)) == folder.name:
        with suppress(Exception):  # the cache may do, or else the download will say why not
            return list_repo_files(settings.model, revision=folder.name)
    return []


def _download(settings: Settings, patterns: Iterable[str]) -> Path:
    key = settings.model, settings.revision
    revision = _commits.get(key, settings.revision)
    folder = download(settings.model, revision, patterns, settings.download_dir)
    _commits[key] = folder.name
    return folder


def download(model: str, revision: str | None, patterns: Iterable[str], to: str | None) -> Path:
    """Return a folder that is named by its commit, and has the files that match."""
    try:
        return _snapshot(model, revision, list(patterns), Path(to).expanduser() if to else None)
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


def _snapshot(model: str, revision: str | None, patterns: list[str], cache: Path | None) -> Path:
    """Download any missing files. It looks first, since even an empty download draws its bars."""
    fetch = partial(
        snapshot_download, model, revision=revision, allow_patterns=patterns, cache_dir=cache
    )
    with suppress(DryRunError):  # no hub: the real call then uses the cache, or says why not
        files = fetch(dry_run=True, tqdm_class=_NoBar)
        assert isinstance(files, list)
        if files and all(Path(file.local_path).exists() for file in files):
            return Path(files[0].local_path).parents[files[0].filename.count("/")]
    return Path(str(fetch()))


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]
