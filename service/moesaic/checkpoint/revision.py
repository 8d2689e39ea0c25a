"""Holds all the processes of a service to one model, though its folder may change at any time.

A deployment pins the files by content. Each process reads all that it will ever need as it starts,
within `same_files`, and does not start if they are not the pinned ones.
"""

from collections.abc import Iterator, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from hashlib import blake2b
from pathlib import Path
from typing import Any

from pydantic import Field

from moesaic.checkpoint.adapter_files import about_adapter, pin_adapter
from moesaic.checkpoint.files import SAFETENSORS, TEMPLATE_FILES, read_text_files, weight_names
from moesaic.checkpoint.hub import locate_model
from moesaic.core.adapters import Adapter
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.models.spec import ModelSpec

Digests = dict[str, str]  # by file name

# Hashing all the weights would take minutes. Training changes nearly every block.
_BLOCKS_A_FILE = 64
_BLOCK_BYTES = 4096
_READERS = 8


class PinnedSettings(Settings):
    """Settings with the digests of the model's files, as a deployment gives its processes."""

    files: Digests  # with those of the weights that the deploying node has
    drafter_files: Digests
    adapters: dict[str, Adapter] = Field(default={})


def pin_model(settings: Settings, *, adapters_change: bool = False) -> PinnedSettings:
    """Where adapters may be replaced or unloaded, groups must start without their first files."""

    def pinned(own: Settings | None) -> Digests:
        if own is None:
            return {}
        folder = locate_model(own, with_weights=False)
        return _digests(folder, with_weights=own.load_format != "dummy")

    files = {"files": pinned(settings), "drafter_files": pinned(of_drafter(settings))}
    adapters = {
        name: each.model_copy(update={"optional": adapters_change})
        for name, each in pinned_adapters(settings).items()
    }
    values = dict(settings) | files | {"adapters": adapters}
    return PinnedSettings.model_construct(settings.model_fields_set, **values)


def pinned_adapters(settings: Settings) -> dict[str, Adapter]:
    """Return --lora-modules as the deployment pinned them, or outside one, as they are now."""
    if isinstance(settings, PinnedSettings):
        return settings.adapters
    adapters = {}
    for name, path in settings.lora_modules:
        with about_adapter(name):
            adapters[name] = pin_adapter(path, settings)
    return adapters


def of_drafter(settings: Settings) -> Settings | None:
    """Return settings whose model is the drafter, to find and check its files, if there is one."""
    if settings.speculative_model is None:
        return None
    own: dict[str, Any] = {"model": settings.speculative_model}
    if isinstance(settings, PinnedSettings):
        own["files"] = settings.drafter_files
    return settings.model_copy(update=own | {"revision": settings.speculative_revision})


def pinned_files(settings: Settings) -> Digests:
    """Return the pinned digests. An engine outside a deployment, as in a benchmark, has none."""
    return settings.files if isinstance(settings, PinnedSettings) else {}


@contextmanager
def same_files(
    settings: Settings, folder: Path, *, on_rank: bool = False, with_weights: bool = False
) -> Iterator[Digests]:
    """Raise unless the folder holds the pinned files, from before the block to after it."""
    pinned, found = pinned_files(settings), _digests(folder, with_weights=with_weights)
    names = {name for name in {*pinned, *found} if not name.endswith(SAFETENSORS)}
    weights = pinned.keys() - names
    if on_rank and weights:  # it reads no template, and the weights show which model this is
        names = set(filter(_is_no_template, names))
    names |= weights if with_weights else set()
    if pinned and (changed := differing(pinned, found, names)):
        raise StartupError(
            f"{folder} no longer holds the model that the service started with. It differs in "
            f"{changed}. Put the old files back. Or, for the new ones, restart the server; on a "
            "cluster, copy them to every node and deploy with another `revision`."
        )
    yield found
    if changed := differing(found, _digests(folder, with_weights=with_weights)):
        raise StartupError(f"{folder} changed while it was being read, in {changed}.")


def fingerprint(spec: ModelSpec, files: Digests) -> str:
    """Return a hash that names the model. `spec` is as published, after any overrides."""
    read = sorted(item for item in files.items() if _is_no_template(item[0]))
    return blake2b(repr((spec, read)).encode(), digest_size=12).hexdigest()


def weights_digest(folder: Path, files: Digests | None = None) -> str:
    """Return a hash that names a folder's weights, from its digests if they are known."""
    files = _digests(folder, with_weights=True) if files is None else files
    weights = sorted(item for item in files.items() if item[0].endswith(SAFETENSORS))
    return blake2b(repr(weights).encode(), digest_size=12).hexdigest()


def _is_no_template(name: str) -> bool:
    return not any(fnmatch(name, pattern) for pattern in TEMPLATE_FILES)


def differing(
    first: Mapping[str, Any], second: Mapping[str, Any], among: Set[str] = frozenset()
) -> str:
    """List the first few keys whose values differ. Empty if none does."""
    names = sorted(n for n in among or {*first, *second} if first.get(n) != second.get(n))
    return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)


def _digests(folder: Path, *, with_weights: bool) -> Digests:
    contents = read_text_files(folder)
    if with_weights:
        names = [name for name in weight_names(folder) if (folder / name).is_file()]
        with ThreadPoolExecutor(_READERS) as readers:
            samples = readers.map(_sample, (folder / name for name in names))
            contents |= zip(names, samples, strict=True)
    return {name: blake2b(data, digest_size=12).hexdigest() for name, data in contents.items()}


def _sample(path: Path) -> bytes:
    try:
        last, blocks = max(path.stat().st_size - _BLOCK_BYTES, 0), []
        with path.open("rb", buffering=0) as file:
            for block in range(_BLOCKS_A_FILE + 1):
                file.seek(last * block // _BLOCKS_A_FILE)
                blocks.append(file.read(_BLOCK_BYTES))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}") from None
    return b"".join(blocks)
