"""Fills a model's parameters, from a checkpoint or at random."""

import logging
import math
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import torch

from moesaic.core.errors import StartupError
from moesaic.models.decoder import Decoder
from moesaic.weights.checkpoint import Checkpoint
from moesaic.weights.names import parameter_forms
from moesaic.weights.stored import Form, Stored
from moesaic.weights.vision_names import VISION_ROOTS

logger = logging.getLogger(__name__)

_IGNORED_SUFFIXES = (".rotary_emb.inv_freq",)  # older checkpoints store it; the config implies it
_TEXT_ROOTS = ("model.language_model", "model.text_model")  # beside a vision tower
_READERS = 8


def load_weights(model: Decoder, checkpoint: Checkpoint) -> None:
    """Fill every parameter once and use every tensor, or raise before reading any."""
    targets: Form = {}
    root = next(
        (each for each in _TEXT_ROOTS if f"{each}.norm.weight" in checkpoint.names), "model"
    )
    for forms in parameter_forms(model, root):
        targets |= max(forms, key=lambda form: sum(name in checkpoint.names for name in form))
    if missing := [name for name in targets if name not in checkpoint.names]:
        headless = all(name.startswith("mtp.") for name in missing)
        remedy = ". Without an MTP head, pass --speculative-method ngram." * headless
        blind = all(name.startswith(VISION_ROOTS) for name in missing)
        remedy += ". Without a vision tower, pass --language-model-only." * blind
        raise StartupError(f"The checkpoint lacks {_some_of(missing)}{remedy}")
    unused = {name for name in checkpoint.names - targets if not name.endswith(_IGNORED_SUFFIXES)}
    left_out: tuple[str, ...] = () if model.vision else VISION_ROOTS
    if model.config.delta_net and not model.draft_head:
        left_out = (*left_out, "mtp.")
    unused = {name for name in unused if not name.startswith(left_out)}
    if "lm_head.weight" in unused:
        embedding = f"{root}.embed_tokens.weight"
        _require_tied_copy(checkpoint, embedding, targets[embedding])
        unused.remove("lm_head.weight")
    if unused:
        raise StartupError(f"The checkpoint holds {_some_of(unused)}, which the model does not use")
    for name, stored in targets.items():
        checkpoint.require(name, stored.shape)

    def read(name: str) -> int:
        _, pieces, offset = targets[name]
        for index, target in pieces:
            target.copy_(checkpoint.read(name, index))
            if offset:
                target.add_(offset)
        return sum(target.nbytes for _, target in pieces)

    total, done = sum(weight.nbytes for weight in _filled(targets)), 0
    with ThreadPoolExecutor(_READERS) as readers:
        for size in readers.map(read, targets):
            if (done + size) * 4 // total > done * 4 // total:
                logger.info("Loading weights: %d%%", (done + size) * 100 // total)
            done += size


def randomize_weights(model: Decoder) -> None:
    """Draw weights that keep tokens distinct through all layers, so that routing spreads.

    They are the same model under every layout.
    """
    generator = torch.Generator(model.embedding.device)
    for forms in parameter_forms(model):
        for name, (shape, pieces, _) in forms[0].items():
            mean, std = 0.0, shape[-1] ** -0.5
            if name.startswith(VISION_ROOTS) and "norm" not in name and "ln_q.w" not in name:
                std = math.prod(shape[1:]) ** -0.5 if shape[1:] else 0.02
            elif ("norm" in name or "ln_q" in name) and name.endswith("weight"):
                mean, std = 1.0, 0.1
            elif "embed_tokens" in name:
                std = 1 / model.config.embedding_scale
            elif name.endswith(("A_log", "dt_bias")):  # memories of a few tokens to hundreds
                mean, std = -1.5, 1.0
            elif any(part in name for part in ("o_proj", "out_proj", "down_proj")):
                # Or what attention averages over all tokens would drown each token's own signal.
                std /= (2 * model.config.num_layers) ** 0.5
            like = pieces[0][1] if pieces else model.embedding
            in_place = len(pieces) == 1 and pieces[0][1].shape == shape
            in_place = in_place and pieces[0][1].is_contiguous()
            whole = pieces[0][1] if in_place else like.new_empty(shape)
            whole.normal_(mean, std, generator=generator.manual_seed(zlib.crc32(name.encode())))
            for index, target in () if in_place else pieces:
                target.copy_(whole[index])


def _filled(form: Form) -> list[torch.Tensor]:
    return [target for stored in form.values() for _, target in stored.pieces]


def _require_tied_copy(checkpoint: Checkpoint, embedding_name: str, stored: Stored) -> None:
    names = "lm_head.weight", embedding_name
    for name in names:
        checkpoint.require(name, stored.shape)
    for index, _ in stored.pieces:
        head, embedding = (checkpoint.read(name, index) for name in names)
        if not torch.equal(head.to(embedding.dtype), embedding):
            raise StartupError(
                "config.json sets tie_word_embeddings, but lm_head.weight differs from the "
                "embedding. Set it to false to use the stored head."
            )


def _some_of(names: Collection[str]) -> str:
    shown = sorted(names)[:5]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(shown)}{more}"
