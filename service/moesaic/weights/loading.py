"""Fills a model's parameters, from a checkpoint or at random."""

import logging
import math
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from moesaic.core.errors import StartupError
from moesaic.core.model_config import ModelConfig
from moesaic.kernels.inputs import FP8
from moesaic.models.decoder import Decoder
from moesaic.weights.checkpoint import SCALES, Checkpoint
from moesaic.weights.fp8 import Filler, Source
from moesaic.weights.names import draft_root, stored_tensors, text_root
from moesaic.weights.stored import Form, Stored
from moesaic.weights.vision_names import VISION_ROOTS

logger = logging.getLogger(__name__)

_IGNORED_SUFFIXES = (".rotary_emb.inv_freq",)  # older checkpoints store it; the config implies it
_READERS = 8


def load_weights(model: Decoder, checkpoint: Checkpoint) -> None:
    """Fill every parameter once and use every tensor, or raise before reading any."""
    targets, filler = stored_tensors(model, checkpoint.names), Filler(model)
    head = f"{draft_root(model.config)}."
    if missing := [name for name in targets if name not in checkpoint.names]:
        headless = all(name.startswith(head) for name in missing)
        remedy = ". Without an MTP head, pass --speculative-method ngram." * headless
        blind = all(name.startswith(VISION_ROOTS) for name in missing)
        remedy += ". Without a vision tower, pass --language-model-only." * blind
        raise StartupError(f"The checkpoint lacks {_some_of(missing)}{remedy}")
    fp8 = {name for name in targets if checkpoint.is_fp8(name)}
    unused = checkpoint.names - targets - {name + SCALES for name in fp8}
    left_out = _left_out(model, head)
    unused = {
        name
        for name in unused
        if not name.startswith(left_out) and not name.endswith(_IGNORED_SUFFIXES)
    }
    if "lm_head.weight" in unused:
        embedding = f"{text_root(checkpoint.names)}.embed_tokens.weight"
        _require_tied_copy(checkpoint, embedding, targets[embedding])
        unused.remove("lm_head.weight")
    if unused:
        raise StartupError(f"The checkpoint holds {_some_of(unused)}, which the model does not use")
    for name, stored in targets.items():
        checkpoint.require(name, stored.shape)

    def read(name: str) -> int:
        shape, pieces, offset = targets[name]
        scales = partial(checkpoint.read_scales, name) if name in fp8 else None
        for index, target in pieces:
            filler.fill(target, Source(shape, partial(checkpoint.read, name), scales), index)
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
    generator, filler = torch.Generator(model.embedding.device), Filler(model)
    for name, (shape, pieces, _) in stored_tensors(model).items():
        first = pieces[0][1] if pieces else model.embedding
        like = model.embedding if first.dtype == FP8 else first
        in_place = (
            len(pieces) == 1 and like is first and first.shape == shape and first.is_contiguous()
        )
        whole = first if in_place else like.new_empty(shape)
        generator.manual_seed(zlib.crc32(name.encode()))
        whole.normal_(*_mean_and_spread(name, shape, model.config), generator=generator)
        for index, target in () if in_place else pieces:
            filler.fill(target, Source(shape, whole.__getitem__), index)


def _mean_and_spread(name: str, shape: tuple[int, ...], config: ModelConfig) -> tuple[float, float]:
    if name.startswith(VISION_ROOTS) and "norm" not in name and "ln_q.w" not in name:
        return 0, math.prod(shape[1:]) ** -0.5 if shape[1:] else 0.02
    if ("norm" in name or "ln_q" in name) and name.endswith("weight"):
        return 1, 0.1
    if "embed_tokens" in name:
        return 0, 1 / config.embedding_scale
    if name.endswith(("A_log", "dt_bias")):  # memories of a few tokens to hundreds
        return -1.5, 1
    if name.endswith("correction_bias"):  # small beside the gaps between the best scores
        return 0, 0.01
    if any(part in name for part in ("o_proj", "out_proj", "down_proj")):
        # Or what attention averages over all tokens would drown each token's own signal.
        return 0, (2 * config.num_layers * shape[-1]) ** -0.5
    return 0, shape[-1] ** -0.5


def _left_out(model: Decoder, head: str) -> tuple[str, ...]:
    """Return the prefixes of the tensors that a checkpoint may hold, and this model not run."""
    prefixes = () if model.vision else VISION_ROOTS
    if model.draft_head:  # DeepSeek's has copies of the model's embedding and head
        return (*prefixes, f"{head}embed_tokens.", f"{head}shared_head.head.")
    return (*prefixes, head) if model.config.delta_net or model.config.latent else prefixes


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
