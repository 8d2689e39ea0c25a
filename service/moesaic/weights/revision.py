"""Tells one revision of a model from another by content, as folders and nodes have no commit."""

from hashlib import blake2b
from pathlib import Path

from moesaic.core.model_config import ModelConfig
from moesaic.weights.tokenizer_files import tokenizer_file

# Hashing all the weights would take minutes. Training changes nearly every block.
_BLOCKS_A_FILE = 64
_BLOCK_BYTES = 4096


def fingerprint(config: ModelConfig, folder: Path, weight_files: list[Path]) -> str:
    """`config` is the model as published, after any overrides."""
    digest = blake2b(repr(config).encode(), digest_size=12)
    if tokenizer := tokenizer_file(folder):
        digest.update(tokenizer.read_bytes())
    for path in weight_files:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for block in range(_BLOCKS_A_FILE + 1):
                file.seek(max(size - _BLOCK_BYTES, 0) * block // _BLOCKS_A_FILE)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()
