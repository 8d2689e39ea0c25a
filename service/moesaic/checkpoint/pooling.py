"""Decides whether a model pools, and how: from its config, its other files and the settings."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast, get_args

from pydantic import BaseModel, Field, PositiveInt
from tokenizers import Tokenizer

from moesaic.checkpoint.overrides import overridden
from moesaic.checkpoint.sentence_files import (
    module_kinds,
    score_activation,
    scoring_by,
    with_sentence_files,
)
from moesaic.core.errors import StartupError
from moesaic.core.json_files import read_json, read_optional_json
from moesaic.core.pooler_config import PoolerConfig
from moesaic.core.schema import architecture_of, validate
from moesaic.core.settings import Settings
from moesaic.models.family import CLASSIFIER, POOLING_ENDINGS
from moesaic.models.spec import ModelSpec
from moesaic.models.spec.pooling import PoolingMode, PoolingSpec, ScoreActivation

_MODES: dict[str, PoolingMode] = {"LAST": "lasttoken", "MEAN": "mean", "CLS": "cls"}
_BY_PROBLEM: dict[str | None, ScoreActivation] = {
    "regression": "Identity",
    "multi_label_classification": "Sigmoid",
}


class _SentenceKeys(BaseModel):
    activation_fn: str | None = None


class _Keys(BaseModel):
    """The keys of config.json that only pooling reads. vLLM's come by --hf-overrides."""

    id2label: dict[int, str] = {}
    num_labels: PositiveInt | None = None
    problem_type: str | None = None
    pad_token_id: int | None = None
    sentence_transformers: _SentenceKeys = _SentenceKeys()
    classifier_from_token: list[str] | None = Field(default=None, min_length=1)
    method: Literal["from_2_way_softmax", "no_post_processing"] = "from_2_way_softmax"
    use_sep_token: bool = True
    use_pad_token: bool = True  # its older name
    matryoshka_dimensions: tuple[PositiveInt, ...] = ()


def pools(settings: Settings, folder: Path) -> bool:
    """Whether the model gives embeddings or scores in place of tokens. auto decides as in vLLM."""
    architecture = architecture_of(_config(settings, folder))
    has_no_head = architecture.endswith(POOLING_ENDINGS)
    if settings.runner == "generate" and has_no_head:
        raise StartupError(f"{architecture} cannot generate. Pass --runner pooling.")
    if settings.runner != "auto":
        return settings.runner == "pooling"
    asked = settings.convert in ("embed", "classify")
    return asked or has_no_head or "Pooling" in module_kinds(folder)


def read_pooling(settings: Settings, folder: Path, model: ModelSpec) -> PoolingSpec | None:
    """Return None for a model that generates."""
    if not pools(settings, folder):
        if settings.pooler_config:
            raise StartupError("--pooler-config needs --runner pooling.")
        return None
    if settings.asked_drafter:
        raise StartupError("A pooling model drafts nothing. Leave out the --speculative flags.")
    if settings.prefill_groups:
        raise StartupError("A pooling model decodes nothing. Leave out --prefill-groups.")
    keys = validate(_Keys, values := _config(settings, folder), "config.json")
    spec, wants_embeddings = PoolingSpec(size=model.hidden_size), settings.convert == "embed"
    if keys.classifier_from_token and not wants_embeddings:
        # As vLLM's users expect it, who may put the template around their texts themselves.
        spec = _with_activation(_from_tokens(spec, keys, folder), keys, None)
    elif not (wants_embeddings and "LogitScore" in module_kinds(folder)):
        spec = with_sentence_files(spec, folder)
        has_head = architecture_of(values).endswith(CLASSIFIER) or settings.convert == "classify"
        if has_head and not (wants_embeddings or spec.classifies):
            spec = _with_head(spec, keys)
        if spec.classifies:
            spec = _with_activation(spec, keys, score_activation(folder))
    if max(spec.label_tokens, default=0) >= model.vocab_size:
        raise StartupError(f"The label token {max(spec.label_tokens)} is outside the vocabulary.")
    spec = replace(spec, allowed_dimensions=keys.matryoshka_dimensions)
    return _as_asked(spec, PoolerConfig.read(settings.pooler_config))


def label_names(settings: Settings, folder: Path) -> dict[int, str]:
    keys = validate(_Keys, _config(settings, folder), "config.json")
    tokens = keys.classifier_from_token if keys.method == "no_post_processing" else None
    return dict(enumerate(tokens)) if tokens else keys.id2label


def _config(settings: Settings, folder: Path) -> dict[str, Any]:
    return overridden(read_optional_json(folder / "config.json"), settings.hf_overrides)


def _from_tokens(spec: PoolingSpec, keys: _Keys, folder: Path) -> PoolingSpec:
    tokens, contrasts = keys.classifier_from_token or [], keys.method == "from_2_way_softmax"
    if contrasts and len(tokens) != 2:
        raise StartupError('classifier_from_token needs two tokens, such as ["no", "yes"].')
    tokenizer = Tokenizer.from_str(json.dumps(read_json(folder / "tokenizer.json")))
    ids = []
    for token in tokens:
        if (id_ := tokenizer.token_to_id(token)) is None:
            raise StartupError(f"classifier_from_token: {token!r} is no token.")
        ids.append(id_)
    return replace(scoring_by(spec, ids, contrasts=contrasts), joins_pairs=True)


def _with_head(spec: PoolingSpec, keys: _Keys) -> PoolingSpec:
    if spec.dense:
        raise StartupError("modules.json has Dense layers, so this is no classifier.")
    labels = keys.num_labels or len(keys.id2label) or 2  # which transformers does not save
    return replace(
        spec,
        labels=labels,
        size=labels,
        classifies=True,
        activates=True,
        joins_pairs=not (keys.use_sep_token and keys.use_pad_token),
        pad_token_id=keys.pad_token_id,
    )


def _with_activation(spec: PoolingSpec, keys: _Keys, named: str | None) -> PoolingSpec:
    if not (named := named or keys.sentence_transformers.activation_fn):
        usual: ScoreActivation = "Sigmoid" if spec.size == 1 else "Softmax"
        # transformers' trainer calls any head of one label a regression.
        problem = keys.problem_type if spec.size > 1 else None
        return replace(spec, activation=_BY_PROBLEM.get(problem, usual))
    if (activation := named.rpartition(".")[2]) not in get_args(ScoreActivation):
        raise StartupError(
            f"activation_fn is {named}, which is not supported. "
            f"Supported: {', '.join(get_args(ScoreActivation))}."
        )
    return replace(spec, activation=cast(ScoreActivation, activation))


def _as_asked(spec: PoolingSpec, asked: PoolerConfig) -> PoolingSpec:
    spec = replace(
        spec,
        mode=_MODES[asked.pooling_type] if asked.pooling_type else spec.mode,
        activates=spec.activates if asked.use_activation is None else asked.use_activation,
        dimensions=asked.dimensions or spec.dimensions,
        logit_mean=asked.logit_mean,
        logit_sigma=asked.logit_sigma,
    )
    if (spec.dimensions or 0) > spec.size:
        raise StartupError(f"dimensions is {spec.dimensions}, but the model has {spec.size}.")
    return spec
