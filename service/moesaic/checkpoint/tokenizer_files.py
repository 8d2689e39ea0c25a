"""Finds a tokenizer's files. It imports no tokenizer library, as every launch imports it."""

from pathlib import Path
from typing import Any

from moesaic.core.json_files import read_optional_json

CONFIG_FILE = "tokenizer_config.json"
RANKS_FILE = "tiktoken.model"


def tokenizer_file(folder: Path) -> Path | None:
    """Return the file with the vocabulary, if there is one that we can read."""
    if (path := folder / "tokenizer.json").exists():
        return path
    path = folder / RANKS_FILE
    return path if path.exists() and has_kimis_tokenizer(folder) else None


def config_beside(path: Path) -> dict[str, Any]:
    return read_optional_json(path.with_name(CONFIG_FILE))


def has_kimis_tokenizer(folder: Path) -> bool:
    """Whether its class is Kimi's. Other models with a tiktoken file split words in other ways."""
    classes = read_optional_json(folder / CONFIG_FILE).get("auto_map")
    return "tokenization_kimi.TikTokenTokenizer" in str(classes)
