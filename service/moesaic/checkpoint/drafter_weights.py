"""Declares a drafter's weights, and fills them from a checkpoint of either layout."""

from collections.abc import Collection
from dataclasses import replace

import torch

from moesaic.checkpoint.loader import Match, fill_weights, same_tables, some_of
from moesaic.checkpoint.names import stored_tensors
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.checkpoint.stored import Cut, Form, Submatrix, Target, rows, whole
from moesaic.core.errors import StartupError
from moesaic.layers.dflash import DFlash
from moesaic.layers.draft_model import DraftModel
from moesaic.layers.eagle import Eagle
from moesaic.models.spec import DrafterSpec, EagleSpec, ModelSpec, Part
from moesaic.quant.stored import open_stored

_EMBEDDING, _HEAD, _OFFSETS = "model.embed_tokens.weight", "lm_head.weight", "model.d2t"
_FIRST_LAYER, _ONLY_LAYER = "model.layers.0.", "model.midlayer."  # the second is SpecForge's
# Copies of the target's tensors, and what changes no draft.
_UNREAD = (
    *(_EMBEDDING, _HEAD, _OFFSETS, "model.t2d"),
    *("model.verifier_", "model.confidence_head.", "model.rotary_emb."),
)


def declare_drafter(spec: DrafterSpec, part: Part) -> DraftModel:
    """Return a rank's part of a drafter, not yet allocated. It is never quantised."""
    if isinstance(spec.design, EagleSpec):
        return Eagle(spec, spec.design, part)
    return DFlash(spec, spec.design, part)


def with_own_tables(target: ModelSpec, its: Checkpoint, checkpoint: Checkpoint) -> ModelSpec:
    """Give the drafter the embedding and the head that it stores, unless they are the target's."""
    assert target.drafter is not None
    drafter, shape = target.drafter, (target.vocab_size, target.hidden_size)
    embedding = f"model.{target.embedding_name}.weight"

    def differs(name: str, targets: str) -> bool:
        if name not in checkpoint.names or targets not in its.names:
            return name in checkpoint.names
        return not same_tables(
            open_stored(checkpoint, name, shape, drafter.model.quantization),
            open_stored(its, targets, shape, target.quantization),
        )

    head = embedding if target.tied_embeddings else _HEAD
    shares_head = drafter.model.vocab_size == target.vocab_size and not differs(_HEAD, head)
    model = replace(drafter.model, tied_embeddings=shares_head)
    drafter = replace(drafter, model=model, own_embedding=differs(_EMBEDDING, embedding))
    return replace(target, drafter=drafter)


def drafter_tensors(model: DraftModel, names: Collection[str] = ()) -> Form:
    """Return where its parameters stand in a checkpoint with these names."""
    tensors = stored_tensors(model)
    del tensors[_EMBEDDING]  # which has the target's vocabulary, and not the head's
    if model.drafter.own_embedding:
        size = model.drafter.target_vocab_size
        real = range(size)[model.embedded_ids.start : model.embedded_ids.stop]
        tensors[_EMBEDDING] = rows(model.embedding[: len(real)], Cut.of(size, real))
    own = {"fc.weight": Submatrix.of(model.fuse)} | _particular(model)
    tensors |= {f"model.{name}": whole(each) for name, each in own.items() if each is not None}
    if any(name.startswith(_ONLY_LAYER) for name in names):
        return {name.replace(_FIRST_LAYER, _ONLY_LAYER): each for name, each in tensors.items()}
    return tensors


def _particular(model: DraftModel) -> dict[str, Target | None]:
    if isinstance(model, Eagle):
        tap_norms = () if model.tap_norms is None else model.tap_norms.unbind()
        return {
            "layers.0.input_layernorm.weight": model.input_norms[0],
            "layers.0.hidden_norm.weight": model.input_norms[1],
            "input_norm.weight": model.joint_norm,
            **{f"fc_norm.{n}.weight": gain for n, gain in enumerate(tap_norms)},
        }
    assert isinstance(model, DFlash)
    own: dict[str, Target | None] = {"hidden_norm.weight": model.context_norm}
    if (markov := model.markov) is not None:
        own["markov_head.markov_w1.weight"] = markov.table
        own["markov_head.markov_w2.weight"] = Submatrix.of(markov.up)[: model.spec.vocab_size]
        for name, linear in (("gate_proj", markov.gate), ("joint_proj", markov.cell)):
            if linear is not None:
                own[f"markov_head.{name}.weight"] = Submatrix.of(linear)
                own[f"markov_head.{name}.bias"] = linear.bias
    return own


def match_drafter(model: DraftModel, checkpoint: Checkpoint) -> Match:
    """Raise unless the checkpoint has just the tensors that the drafter needs."""
    tensors, how = drafter_tensors(model, checkpoint.names), model.spec.quantization
    narrow = model.spec.vocab_size < model.drafter.target_vocab_size
    if missing := {*tensors, *[_OFFSETS] * narrow} - checkpoint.names:
        names = [name.removeprefix("model.") for name in missing]
        raise StartupError(f"its checkpoint lacks {some_of(names)}.")
    if foreign := [n for n in checkpoint.names - tensors.keys() if not n.startswith(_UNREAD)]:
        names = [checkpoint.stored_names[name] for name in foreign]
        raise StartupError(f"its checkpoint holds {some_of(names)}, which config.json leaves out.")
    sources = {n: open_stored(checkpoint, n, each.shape, how) for n, each in tensors.items()}
    for source in sources.values():
        source.check()
    _token_ids(model.drafter, checkpoint)
    return Match(tensors, sources, [])


def load_drafter(model: DraftModel, checkpoint: Checkpoint) -> None:
    fill_weights(match_drafter(model, checkpoint), checkpoint, model.embedding.device)
    model.token_ids.copy_(_token_ids(model.drafter, checkpoint))


def _token_ids(spec: DrafterSpec, checkpoint: Checkpoint) -> torch.Tensor:
    """Return the target's id for each row of the head. A checkpoint has their differences."""
    ids, size = torch.arange(spec.model.vocab_size, device="cpu"), spec.target_vocab_size
    if len(ids) < size:
        checkpoint.require(_OFFSETS, (len(ids),), ("I64", "I32"))
        ids += checkpoint.read(_OFFSETS, ())
    if ids.min() < 0 or ids.max() >= size:
        raise StartupError(f"d2t leads to token ids outside the vocabulary of {size}.")
    return ids
