"""Fills a model's parameters, from a checkpoint or at random."""

import logging
import math
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.checkpoint.cache_scales import CACHE_SCALE
from moesaic.checkpoint.indices import StoredIndices
from moesaic.checkpoint.names import stored_tensors
from moesaic.checkpoint.other_formats import MERGE
from moesaic.checkpoint.pooling_weights import SCORE, SCORE_BIAS
from moesaic.checkpoint.rearranged import in_usual_order
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.checkpoint.stored import Form, Piece, Stored, Submatrix, region, spans
from moesaic.checkpoint.transfer import Job
from moesaic.core.errors import StartupError
from moesaic.layers.decoder import Decoder
from moesaic.models.family import tower_roots
from moesaic.models.spec import AttentionSpec, LatentSpec, ModelSpec
from moesaic.quant.config import QUANTISATIONS
from moesaic.quant.interface import Index, Shape, Source, StoredTensor
from moesaic.quant.plain import FLOAT_TYPES
from moesaic.quant.stored import open_stored

logger = logging.getLogger(__name__)

_HEAD = "lm_head.weight"
# What no forward pass reads. Any other tensor that we do not use might change the arithmetic.
_UNREAD = re.compile(
    r"""
    .*\.(rotary\w*|rope)\.\w*(freq|cos|sin)\w*  # the config implies these buffers
    | .*\.(freqs_cis|position_ids|causal_mask|masked_bias|_extra_state)
    | .*\.(self_attn|mixer)\.(.*\.)?(q|k|v|kv|prob)_(scale|zero_point)  # for a quantised cache
    | model\.(\w+_heads?|score|classifier|vision_model\.head)\..*  # heads for other tasks
    | model\.((vision|audio)_(tower|encoder)|(multi_modal|mm)_projector|embed_audio)\..*
    | mtp\..*
    """,
    re.VERBOSE,
)
_QUANTISED = re.compile(r"\.(qweight|scales|SCB|weight_(scale|packed)|weight\.absmax|trellis)$")
# The weights that are loaded at once, which bounds the scratch on the device. Four times as many
# if they stay quantised as they are stored.
_PART_WEIGHTS = 64 * 2**20
_PART_ROWS = 128  # no format shares anything across a multiple of this
_COMPARED_ROWS = 4096


def untie_if_stored_apart(spec: ModelSpec, checkpoint: Checkpoint) -> ModelSpec:
    """Untie the head if the stored one differs from the embedding, as transformers does."""
    if not is_stored_apart(spec, checkpoint):
        return spec
    logger.warning(
        "config.json sets tie_word_embeddings, but lm_head.weight differs from the "
        "embedding. Both are used as they are stored."
    )
    return replace(spec, tied_embeddings=False)


def is_stored_apart(spec: ModelSpec, checkpoint: Checkpoint) -> bool:
    """Whether the model ties its head to its embedding, and the checkpoint has two that differ."""
    names = f"model.{spec.embedding_name}.weight", _HEAD
    if spec.pooling and not spec.pooling.label_tokens:  # it reads no output projection
        return False
    if not spec.tied_embeddings or not set(names) <= checkpoint.names:
        return False
    shape, how = (spec.vocab_size, spec.hidden_size), spec.quantization
    return not same_tables(*(open_stored(checkpoint, name, shape, how) for name in names))


def same_tables(first: StoredTensor, second: StoredTensor) -> bool:
    first.check()
    second.check()
    size, cpu = first.shape[0], torch.device("cpu")
    parts = ((slice(n, min(n + _COMPARED_ROWS, size)),) for n in range(0, size, _COMPARED_ROWS))
    return all(
        torch.equal(first.read(rows, cpu).float(), second.read(rows, cpu).float()) for rows in parts
    )


class Match(NamedTuple):
    """A model's tensors, and where a checkpoint has them."""

    tensors: Mapping[str, Stored]
    sources: Mapping[str, Source]
    unread: list[str]  # the checkpoint's others


def match_weights(model: Decoder, checkpoint: Checkpoint, tensors: Form | None = None) -> Match:
    """Raise unless each of `tensors`, by default all, is there, and no other that counts."""
    tensors = stored_tensors(model, checkpoint.names) if tensors is None else tensors
    files = in_usual_order(checkpoint, tensors)
    how = model.spec.quantization
    sources: dict[str, StoredTensor] = {
        name: StoredIndices(checkpoint, name, each.shape, each.indices_below)
        if each.indices_below
        else open_stored(files[name], name, each.shape, how)
        for name, each in tensors.items()
    }
    used = {name for source in sources.values() for name in source.names}
    if model.spec.cache_scales:
        used.update(filter(CACHE_SCALE.fullmatch, checkpoint.names))
    unread = _require_match(model, checkpoint, tensors.keys(), used)
    for source in sources.values():
        source.check()
    return Match(tensors, sources, unread)


def load_weights(model: Decoder, checkpoint: Checkpoint) -> None:
    """Fill every parameter once, or raise before reading any."""
    fill_weights(match_weights(model, checkpoint), checkpoint, model.embedding.device)


def fill_weights(match: Match, checkpoint: Checkpoint, device: torch.device) -> None:
    tensors, sources, unread = match
    if unread:
        logger.info("Leaving out %s, which no forward pass reads.", some_of(unread))
    jobs = [
        (math.prod(piece[1].shape), partial(_fill, piece, sources[name], stored.offset))
        for name, stored in tensors.items()
        for piece in _in_parts(stored, packed=checkpoint.dtype(name) not in FLOAT_TYPES)
    ]
    checkpoint.run_on(device, _with_progress(jobs))


def _with_progress(jobs: Sequence[tuple[int, Job]]) -> Iterator[Job]:
    """Yield jobs, which come with their sizes, and log each quarter."""
    total, done = sum(size for size, _ in jobs), 0
    for size, job in jobs:
        yield job
        if (done + size) * 4 // total > done * 4 // total:
            logger.info("Loading weights: %d%%", (done + size) * 100 // total)
        done += size


def randomize_weights(model: Decoder, tensors: Form | None = None) -> None:
    """Draw weights that keep tokens distinct through all layers, so that routing spreads.

    They are the same model under every layout.
    """
    generator = torch.Generator(model.embedding.device)
    for name, stored in (tensors or stored_tensors(model)).items():
        if not stored.pieces:
            continue
        own = _plain_view(stored)
        like = model.embedding if own is None else own
        alone = like is own and len(stored.pieces) == 1
        in_place = alone and like.shape == stored.shape and like.is_contiguous()
        whole = like if in_place else like.new_empty(stored.shape)
        generator.manual_seed(zlib.crc32(name.encode()))
        if stored.indices_below:  # distinct in each row
            draws = torch.rand(
                len(whole), stored.indices_below, generator=generator, device=whole.device
            )
            whole.copy_(draws.topk(whole.shape[1]).indices)
        else:
            whole.normal_(*_mean_and_spread(name, stored.shape, model.spec), generator=generator)
        if not in_place:
            for piece in _in_parts(stored):
                _fill(piece, _Drawn(whole))


class _Drawn(NamedTuple):
    """Random weights, as a source to load."""

    values: Tensor

    @property
    def shape(self) -> Shape:
        return tuple(self.values.shape)

    def read(self, index: Index, device: torch.device) -> Tensor:
        return self.values[index]


def _plain_view(stored: Stored) -> Tensor | None:
    """Return the floats that a tensor's first piece fills, unless that is quantised."""
    if not isinstance(target := stored.pieces[0][1], Submatrix):
        return target
    return None if target.quantized else target.view(target.matrix.weight)


def _in_parts(stored: Stored, *, packed: bool = False) -> Iterator[Piece]:
    """Yield a tensor's pieces, with the large ones cut along their first dimension."""
    for index, target in stored.pieces:
        stays_packed = packed and isinstance(target, Submatrix) and target.quantized
        most = _PART_WEIGHTS * (4 if stays_packed else 1)
        count = max(most // max(math.prod(target.shape[1:]), 1), 1)
        if len(target.shape) == 2:
            count += -count % _PART_ROWS
        if len(target.shape) != len(stored.shape) or len(target) <= count:
            yield index, target
            continue
        outer = spans(index, stored.shape)[0]
        for first in range(0, len(target), count):
            part = slice(first, first + count)
            yield (slice(outer[part].start, outer[part].stop, outer.step), *index[1:]), target[part]


def _fill(piece: Piece, source: Source, offset: float = 0.0) -> None:
    index, target = piece
    if isinstance(target, Submatrix):
        into, part = region(target.spans), region(spans(index, source.shape))
        if into.stack and not part.stack:  # one expert of a stack
            into = into._replace(stack=(target.spans[0].start,))
        target.matrix.format.load(target.matrix.params, into, source, part)
    else:
        target.copy_(source.read(index, target.device))
        if offset:
            target.add_(offset)


def _mean_and_spread(name: str, shape: tuple[int, ...], spec: ModelSpec) -> tuple[float, float]:
    tower = spec.tower_names
    of_norm = "norm" in name or bool(tower and name.startswith(tower.final_norm))
    if name.endswith(("layer_scalar", "router.scale", "per_expert_scale", "std_scale")):
        return 1, 0.02
    if name.endswith(("put_min", "put_max")):  # the bounds of a clipped layer
        return 4 if name.endswith("max") else -4, 0.1
    if tower and name.startswith(tower.roots) and not of_norm:
        return 0, math.prod(shape[1:]) ** -0.5 if shape[1:] else 0.02
    if of_norm and name.endswith("weight"):
        gain = _usual_gain(name.rsplit(".", 2)[-2], spec)
        return gain, gain / 10
    if name.endswith(f".{spec.embedding_name}.weight"):
        return 0, 1 / spec.embedding_scale
    if name.endswith(
        ("forget_gate.A_log", "forget_gate.dt_bias")
    ):  # KDA's, to the same end as below
        return (0, 0.2) if name.endswith("A_log") else (-5, 2)
    if name.endswith(("A_log", "dt_bias")):  # memories of a few tokens to hundreds
        return -1.5, 1
    if name.endswith("correction_bias"):  # small beside the gaps between the best scores
        return 0, 0.01
    if any(part in name for part in ("o_proj", "o_b_proj", "out_proj", "down_proj")):
        # Or what attention averages over all tokens would drown each token's own signal.
        return 0, (2 * spec.num_layers * shape[-1]) ** -0.5
    return 0, shape[-1] ** -0.5


def _usual_gain(norm: str, spec: ModelSpec) -> float:
    """Return 1, unless the norm undoes the scale that its sublayer's matrices were drawn at."""
    for each in spec.sublayers[:3]:
        if each.pre_norm and norm in (each.post_norm, each.beside and each.beside.joint_norm):
            return float((2 * spec.num_layers) ** -0.5)
        if norm == "k_norm" and isinstance(each.op, AttentionSpec) and each.op.scale == 1:
            return float(each.op.head_dim**-0.5)
    return 1


def _require_match(
    model: Decoder, checkpoint: Checkpoint, needed: Set[str], used: Set[str]
) -> list[str]:
    """Return the names of the tensors that no forward pass reads."""
    absent = left_out(model)
    unused = {name for name in checkpoint.names - used if not name.startswith(absent)}
    unread = {name for name in unused if _UNREAD.fullmatch(name) or _idle_bias(checkpoint, name)}
    if SCORE in needed:
        unread.discard(SCORE_BIAS)
    foreign = [checkpoint.stored_names[name] for name in unused - unread]
    if lora := [name for name in foreign if ".lora_" in name]:
        raise StartupError(f"The checkpoint holds an adapter, in {some_of(lora)}. {MERGE}")
    if packed := list(filter(_QUANTISED.search, foreign)):
        raise StartupError(f"The checkpoint is quantised, with {some_of(packed)}. {QUANTISATIONS}")
    if missing := needed - checkpoint.names:
        raise StartupError(
            f"The checkpoint lacks {some_of(missing)}.{_remedies(missing, model.spec)}"
        )
    if foreign:
        raise StartupError(
            f"The checkpoint holds {some_of(foreign)}, which the model does not use. Its answers "
            "could differ from the trained model's. Check that config.json belongs to it."
        )
    return [checkpoint.stored_names[name] for name in unread]


def _idle_bias(checkpoint: Checkpoint, name: str) -> bool:
    """AutoGPTQ stores a bias of zeros for each layer that has none."""
    module, _, kind = name.rpartition(".")
    packed = f"{module}.qzeros" in checkpoint.names
    return kind == "bias" and packed and not checkpoint.read(name, ()).any()


def _remedies(missing: Set[str], spec: ModelSpec) -> str:
    """Return advice for missing tensors, if it would do without all of them."""
    cures: dict[str | tuple[str, ...], str] = {
        f"{spec.draft_root}.": " Without an MTP head, pass --speculative-method ngram.",
        tower_roots(): " Without a vision tower, pass --language-model-only.",
        SCORE: " To score by its next token, give classifier_from_token in --hf-overrides.",
        _HEAD: " If it is the embedding, set tie_word_embeddings in config.json.",
    }
    cured = {cure: {n for n in missing if n.startswith(part)} for part, cure in cures.items()}
    enough = sum(map(len, cured.values())) == len(missing)
    return "".join(cure for cure, names in cured.items() if names and enough)


def left_out(model: Decoder) -> tuple[str, ...]:
    """Return the prefixes of the tensors that a checkpoint may hold, and this model not run."""
    prefixes: tuple[str, ...] = () if model.vision else tower_roots()
    if model.own_head is None:  # unused, or by `untie_if_stored_apart` a copy
        prefixes = (*prefixes, _HEAD)
    for each in model.spec.sublayers:
        if isinstance(op := each.op, LatentSpec) and op.indexer and not op.own_indexer:
            prefixes = (*prefixes, f"model.layers.{each.layer}.{op.MODULE}.indexer.")
        if isinstance(each.op, AttentionSpec) and each.op.reads_layer is not None:
            prefixes += tuple(f"model.layers.{each.layer}.{each.op.MODULE}.{x}_" for x in "kv")
    root = model.spec.draft_root
    if model.draft_head is not None:
        return (*prefixes, *(f"{root}.{name}." for name in model.draft_head.spec.copies))
    return (*prefixes, f"{root}.") if root else prefixes


def some_of(names: Collection[str]) -> str:
    shown = sorted(names)[:5]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(shown)}{more}"
