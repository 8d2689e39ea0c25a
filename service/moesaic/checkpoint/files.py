"""Which of a folder's files make up its model. It imports no torch, as every launch imports it."""

from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from moesaic.checkpoint.tokenizer_files import CONFIG_FILE, RANKS_FILE
from moesaic.core.errors import StartupError
from moesaic.core.json_files import read_json
from moesaic.quant.config import QUANTISER_FILES

TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
MODULE_FOLDERS = "[0-9]*_*"  # of sentence-transformers, such as 1_Pooling
# All that is read besides the weights. A file that is not here is neither downloaded nor pinned.
TEXT_FILES = (
    "config.json",
    "generation_config.json",
    *QUANTISER_FILES,
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    RANKS_FILE,
    CONFIG_FILE,
    "special_tokens_map.json",
    *TEMPLATE_FILES,
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    f"{MODULE_FOLDERS}/config.json",
    "[0-9]*_Dense/model.safetensors",
)
SAFETENSORS = ".safetensors"
WHOLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def present(folder: Path, patterns: Collection[str]) -> list[str]:
    """Return the names, from `folder` on, of the files that match."""
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def read_text_files(folder: Path) -> dict[str, bytes]:
    try:
        return {name: (folder / name).read_bytes() for name in present(folder, TEXT_FILES)}
    except OSError as error:
        raise StartupError(f"Cannot read {error.filename}: {error.strerror}") from None


def weight_names(folder: Path, files: Collection[str] | None = None) -> list[str]:
    """Name the weight files among `files` or the folder's. An index may name a missing one."""
    files = present(folder, ["*"]) if files is None else files
    if WHOLE_FILE in files:
        with suppress(StartupError):  # llm-compressor adds an index, and a file for the MTP head
            if WHOLE_FILE in (indexed := _indexed(folder / INDEX_FILE)):
                return [name for name in indexed if name in files]
        return [WHOLE_FILE]
    if (folder / INDEX_FILE).exists():
        return _indexed(folder / INDEX_FILE)
    # An adapter is no model, and a consolidated file is a second copy under other tensor names.
    others = ("*/*", ".*", "adapter_*", "consolidated*")
    return sorted(
        name
        for name in files
        if name.endswith(SAFETENSORS) and not any(fnmatch(name, other) for other in others)
    )


def _indexed(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise StartupError(f"{index} has no weight_map")
    paths = sorted({PurePosixPath(name) for name in set(map(str, weight_map.values()))})
    for path in paths:
        if path.is_absolute() or ".." in path.parts:
            raise StartupError(f"{INDEX_FILE} names {path}, which is outside the model's folder.")
        if path.suffix != SAFETENSORS:
            raise StartupError(f"{INDEX_FILE} names {path}, which is not a {SAFETENSORS} file.")
    return list(map(str, paths))
