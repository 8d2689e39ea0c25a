"""The one reader of config.json. It hands the file's values to the model's family."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from moesaic.checkpoint.drafter import with_drafter
from moesaic.checkpoint.overrides import overridden
from moesaic.checkpoint.pooling import read_pooling
from moesaic.core.errors import StartupError
from moesaic.core.json_files import read_json, read_optional_json
from moesaic.core.schema import architecture_of, validate
from moesaic.core.settings import Settings
from moesaic.core.vision_config import VisionConfig
from moesaic.models.family import POOLING_ENDINGS, Family, families, family_of
from moesaic.models.keys import Keys, refusal
from moesaic.models.spec import (
    AttentionSpec,
    CompressedSpec,
    DeltaNetSpec,
    KdaSpec,
    LatentSpec,
    ModelSpec,
)
from moesaic.models.tower_keys import ProcessorKeys
from moesaic.models.unknown_keys import unknown_keys
from moesaic.quant.config import read_quantization


class _EosKeys(BaseModel):
    eos_token_id: int | list[int] = []


def config_for(settings: Settings, folder: Path) -> ModelSpec:
    """Return the model as these settings run it."""
    only_text, overrides = settings.language_model_only, settings.hf_overrides
    spec = read_config(folder, overrides, language_model_only=only_text)
    if pooling := read_pooling(settings, folder, spec):
        trained = None if settings.max_model_len else pooling.context
        limit = min(trained or spec.max_positions, spec.max_positions)
        spec = replace(spec, pooling=pooling, max_positions=limit)
    return model_to_run(spec, settings)


def model_to_run(spec: ModelSpec, settings: Settings) -> ModelSpec:
    """Apply the precisions and limits, and add the drafter that was asked for, or raise."""
    drafts = settings.asked_drafter == "mtp"
    if drafts and spec.draft is None:
        flag = "--speculative-tokens" if settings.speculative_tokens else "--speculative-method mtp"
        raise StartupError(
            f"{flag} needs an MTP head, and this {spec.architecture} has none. "
            "Pass --speculative-method ngram."
        )
    spec = spec.within(settings.max_model_len or spec.max_positions)
    vision = settings.vision_to_run(spec.vision)
    spec = replace(with_precisions(spec, settings), vision=vision, runs_draft=drafts)
    return with_drafter(spec, settings)


def with_precisions(spec: ModelSpec, settings: Settings) -> ModelSpec:
    quantization = spec.quantization.as_asked(settings.quantization)
    return replace(spec, quantization=quantization, fp8_cache=settings.kv_cache_dtype == "fp8")


def read_config(
    folder: Path, overrides: Mapping[str, Any] | None = None, *, language_model_only: bool = False
) -> ModelSpec:
    """Return the model as it is published, or raise if any of it is not implemented."""
    overrides = overrides or {}
    values = overridden(read_json(folder / "config.json"), overrides)
    if (family := family_of(architecture := architecture_of(values))) is None:
        raise StartupError(
            f"The architecture {architecture} in config.json is not supported. "
            + "Pooling needs a causal decoder, not an encoder or bidirectional attention. "
            * architecture.endswith((*POOLING_ENDINGS, "ForMaskedLM"))
            + f"Supported: {', '.join(families())}."
        )
    eos_ids = _eos_ids(values, "config.json")  # Gemma's text_config lacks the one that ends a turn
    if isinstance(values.get("text_config"), dict):
        # Overrides apply again, or a nested value would silently win.
        values = overridden(_flattened(values, family), overrides)
    quantization = read_quantization(values, folder)
    keys = validate(family.keys, values | {"architecture": architecture}, "config.json")
    spec = family.spec(keys)
    if missing := set(keys.layer_types) - set(_layer_types(spec)):
        raise refusal(f"layer_types: {architecture} has no {min(missing)}")
    eos_ids |= _eos_ids(values, "config.json")
    eos_ids |= _eos_ids(read_optional_json(path := folder / "generation_config.json"), path.name)
    return replace(
        spec,
        eos_token_ids=tuple(sorted(id_ for id_ in eos_ids if 0 <= id_ < spec.vocab_size)),
        vision=None if language_model_only else read_vision(folder, overrides),
        tower_names=family.tower.names if family.tower else None,
        quantization=quantization,
        unknown_keys=unknown_keys(values, family),
    )


def read_vision(folder: Path, overrides: Mapping[str, Any] | None = None) -> VisionConfig | None:
    values = overridden(read_optional_json(folder / "config.json"), overrides or {})
    family = family_of(architecture_of(values))
    if not family or not family.tower or not isinstance(values.get("vision_config"), dict):
        return None
    name = "processor_config.json"  # transformers 5 saves it in there, and looks there first
    if not isinstance(processor := read_optional_json(folder / name).get("image_processor"), dict):
        processor = read_optional_json(folder / (name := "preprocessor_config.json"))
    keys = validate(family.tower.keys, values, "config.json")
    return family.tower.config(keys, validate(ProcessorKeys, processor, name))


def _flattened(values: dict[str, Any], family: Family) -> dict[str, Any]:
    """Merge `text_config` into the outer values.

    A size that the text model leaves out has the family's default, and not the outer value.
    """
    defaulted = {name for name, key in family.keys.model_fields.items() if not key.is_required()}
    sizes = defaulted & {name for name, key in Keys.model_fields.items() if key.is_required()}
    outer = {key: value for key, value in values.items() if key not in sizes}
    nested = {k: v for k, v in values["text_config"].items() if v is not None or k not in outer}
    # The head belongs to the outer model, and so does the choice to tie it.
    return outer | nested | {key: outer[key] for key in ("tie_word_embeddings",) if key in outer}


def _layer_types(spec: ModelSpec) -> Iterator[str]:
    """Yield transformers' names for the kinds of layer that the model has."""
    yield "full_attention"
    for op in (each.op for each in spec.sublayers):
        if isinstance(op, AttentionSpec) and op.window:
            yield "sliding_attention"
        elif isinstance(op, CompressedSpec):  # whose family has read them all
            yield from (
                "sliding_attention",
                "compressed_sparse_attention",
                "heavily_compressed_attention",
            )
        elif isinstance(op, DeltaNetSpec | KdaSpec):
            yield "linear_attention"
        elif isinstance(op, LatentSpec) and op.indexer:
            yield from ("indexed_attention", "deepseek_sparse_attention")


def _eos_ids(values: dict[str, Any], file: str) -> set[int]:
    ids = validate(_EosKeys, values, file).eos_token_id
    return {ids} if isinstance(ids, int) else set(ids)
