"""Finds the keys of a config.json that its family does not read, so that none is lost unseen."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import AliasChoices, BaseModel

from moesaic.models.family import Family
from moesaic.models.keys import refusal
from moesaic.models.rope_keys import RopeKeys

# These change no logit, or are read elsewhere.
_HARMLESS = re.compile(
    r"""
    _.* | architectures | auto_map | model_type | (torch_)?dtype | .*_version | .*_token_ids?
    | (text|vision|quantization|compression|transformers\.js)_config | quantization | expert_dtype
    | .*(dropout|_pdrop|loss_coef|loss_alpha|jitter_noise) | initializer_range | seq_aux
    | output_(attentions|hidden_states|router_logits) | use_cache | return_dict
    | pretraining_tp | ep_size | chunk_size_feed_forward | is_encoder_decoder
    | id2label | label2id | problem_type | mamba_ssm_dtype
    | num_labels | classifier_from_token | method | is_original_qwen3_reranker | is_matryoshka
    | matryoshka_dimensions | sentence_transformers | use_(sep|pad)_token
    | in_(chans|channels) | num_channels | out_hidden_size | spatial_patch_size | tokens_per_second
    # transformers 4 saved these with every nested config
    | add_cross_attention | is_decoder | tie_encoder_decoder | pruned_heads | torchscript
    | tf_legacy_loss | use_bfloat16 | (min|max)_length | do_sample | early_stopping | temperature
    | top_[kp] | typical_p | (diversity|length|repetition)_penalty | num_(beams|beam_groups)
    | num_return_sequences | (encoder_)?no_repeat_ngram_size | remove_invalid_values
    | output_scores | return_dict_in_generate
    """,
    re.VERBOSE,
)
# Keys that would change the logits of any model, and the values at which they do not.
_SWITCHED_OFF = {
    "use_sliding_window": False,
    "clip_qkv": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "use_bidirectional_attention": False,
}


def unknown_keys(values: Mapping[str, Any], family: Family) -> tuple[str, ...]:
    """Return the unread keys, or raise for one that is known to change the arithmetic."""
    unknown = set(_undeclared(values, family.keys))
    for key in unknown & _SWITCHED_OFF.keys():
        if values[key] != _SWITCHED_OFF[key]:
            raise refusal(f"{key} is {values[key]!r}, which this architecture does not implement")
    # No bias is the default. The loader refuses one that is stored and has no place.
    unknown -= {key for key in unknown & {"attention_bias", "mlp_bias"} if not values[key]}
    nested: dict[str, Any] = {"rope_scaling": RopeKeys}
    nested["rope_parameters"] = family.keys.model_fields["rope_parameters"].annotation
    if tower := family.tower:
        unknown &= set(_undeclared(values, tower.keys))
        nested["vision_config"] = tower.keys.model_fields["vision_config"].annotation
    for name, schema in nested.items():
        if isinstance(inner := values.get(name), dict):
            unknown |= {f"{name}.{key}" for key in _undeclared(inner, schema)}
    return tuple(sorted(unknown - _SWITCHED_OFF.keys()))


def _undeclared(values: Mapping[str, Any], schema: type[BaseModel]) -> Iterator[str]:
    declared = set(schema.model_fields)
    for field in schema.model_fields.values():
        if isinstance(field.validation_alias, AliasChoices):
            declared.update(map(str, field.validation_alias.choices))
    for key, value in values.items():
        if key not in declared and value is not None and not _HARMLESS.fullmatch(key):
            yield key
