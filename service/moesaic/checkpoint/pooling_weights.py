"""Where the weights of a `PoolingHead` are stored."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from moesaic.checkpoint.stored import Form, Stored, whole
from moesaic.core.errors import StartupError
from moesaic.layers.pooling_head import PoolingHead
from moesaic.models.spec import ModelSpec

SCORE, SCORE_BIAS = "model.score.weight", "model.score.bias"


def with_pooling_head(embedding: Form, head: PoolingHead, model: ModelSpec) -> Form:
    """Add the head to the embedding's form. Of an output projection, it reads its labels' rows."""
    if head.score is None:
        return embedding
    if not (tokens := head.spec.label_tokens):
        return embedding | {SCORE: whole(head.score)}
    rows = [((slice(id_, id_ + 1),), head.score[n : n + 1]) for n, id_ in enumerate(tokens)]
    [(name, table)] = embedding.items()
    if model.tied_embeddings:
        return {name: table._replace(pieces=[*table.pieces, *rows])}
    return embedding | {"lm_head.weight": Stored(table.shape, rows)}


def load_dense(head: PoolingHead, folder: Path, device: torch.device) -> None:
    for layer in head.spec.dense:
        try:
            tensors = load_file(folder / layer.file)
        except (OSError, SafetensorError) as error:
            raise StartupError(f"Cannot read {folder / layer.file}: {error}") from None
        wanted: dict[str, tuple[int, ...]] = {"linear.weight": (layer.outputs, layer.inputs)}
        wanted |= {"linear.bias": (layer.outputs,)} if layer.bias else {}
        if (found := {name: tuple(each.shape) for name, each in tensors.items()}) != wanted:
            raise StartupError(f"{layer.file} holds {found}, but its config implies {wanted}.")
        # A copy, since the file is mapped and may change later.
        own = {name: each.to(device, torch.float32, copy=True) for name, each in tensors.items()}
        head.dense.append((own["linear.weight"], own.get("linear.bias")))
