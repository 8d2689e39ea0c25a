"""EAGLE-3, DFlash and DSpark, from configs in the layouts of `speculators` and of SpecForge."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from moesaic.core.schema import architecture_of, validate
from moesaic.models.family import Family
from moesaic.models.keys import refusal, required
from moesaic.models.qwen2 import Qwen2Keys
from moesaic.models.spec import ModelSpec, QkNorm, pre_norm_layer
from moesaic.models.spec.drafter import BlockSpec, DrafterSpec, EagleSpec, MarkovSpec
from moesaic.models.unknown_keys import unknown_keys

Method = Literal["eagle3", "dflash", "dspark"]
_SECTIONS = ("transformer_layer_config", "eagle_config", "dflash_config", "dspark_config")
_EAGLE_TAPS = "eagle_aux_hidden_state_layer_ids"
_EAGLE_DRAFTS = 3


class _DrafterKeys(Qwen2Keys):
    ROTARY_SHARE = 1.0

    speculators_model_type: str | None = None
    speculators_config: dict[str, Any] = Field(default_factory=dict)
    model_type: str = "qwen3"
    mlp_bias: bool = False
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    num_target_layers: PositiveInt | None = None
    # The first counts a layer's input, and the second its output.
    aux_hidden_state_layer_ids: tuple[NonNegativeInt, ...] = Field(
        default=(), validation_alias=AliasChoices(_EAGLE_TAPS, "aux_hidden_state_layer_ids")
    )
    target_layer_ids: tuple[NonNegativeInt, ...] = ()
    use_aux_hidden_state: Literal[True] = True
    rope_is_neox_style: Literal[True] = True
    quantization_config: None = None
    has_no_defaults_at_init: bool = False  # `speculators` saves it, for transformers

    @property
    def window(self) -> int | None:
        in_use = self.use_sliding_window or "sliding_attention" in self.layer_types
        return (self.sliding_window or None) if in_use else None

    @property
    def taps(self) -> tuple[int, ...]:
        return self.aux_hidden_state_layer_ids or tuple(n + 1 for n in self.target_layer_ids)

    def layers_for(self, target: ModelSpec, qk_norm: QkNorm | None) -> ModelSpec:
        if other := set(self.layer_types) - {"full_attention", "sliding_attention"}:
            raise refusal(f"layer_types: a drafter has no {min(other)}")
        bias, rope, mrope = self.attention_bias, self.rope_keys, None
        if rope.mrope_section:
            mrope = self.mrope(rope.mrope_section, interleaved=bool(rope.mrope_interleaved))
        attention = self.attention(qkv_bias=bias, out_bias=bias, qk_norm=qk_norm, mrope=mrope)
        model = self.model(
            pre_norm_layer(n, replace(attention, window=window), self.mlp(bias=self.mlp_bias))
            for n, window in enumerate(self.later_windows())
        )
        return replace(
            model,
            vocab_size=self.draft_vocab_size or self.vocab_size,
            tied_embeddings=False,
            # `speculators` reads the target's table, and SpecForge calls its module.
            embedding_scale=1.0 if self.speculators_model_type else target.embedding_scale,
        )


class _EagleKeys(_DrafterKeys):
    num_hidden_layers: Literal[1]
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False
    embed_requires_grad: bool = False  # for training
    parallel_drafting: Literal[False] = False
    use_input_layernorm_in_first_layer: Literal[True] = True
    use_last_layernorm: Literal[True] = True
    use_mtp_layernorm: Literal[False] = False


class _BlockKeys(_DrafterKeys):
    block_size: int = Field(ge=2)
    mask_token_id: NonNegativeInt
    sample_from_anchor: bool | None = None
    sliding_window_non_causal: bool = False
    causal: bool | None = Field(default=None, validation_alias=AliasChoices("causal", "is_causal"))
    attention_mode: Literal["gqa", "mha"] = "gqa"
    projector_type: Literal["dspark"] | None = None
    pure_draft_prefix_len: Literal[0] = 0


class _SparkKeys(_BlockKeys):
    markov_rank: NonNegativeInt = 256
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    # The confidence head changes no draft, and is not run.
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True
    confidence_head_alpha: float = 1.0


_KEYS: dict[Method, type[_DrafterKeys]] = {
    "eagle3": _EagleKeys,
    "dspark": _SparkKeys,  # first, since one may have DFlash's architecture
    "dflash": _BlockKeys,
}


def drafter_spec(config: dict[str, Any], target: ModelSpec) -> DrafterSpec:
    """Return the drafter of a config.json, or raise if it is not implemented or does not fit."""
    values = _flattened(config)
    method = _method_of(values)
    schema = _KEYS[method]
    keys = validate(schema, values | {"architecture": architecture_of(config)}, "config.json")
    if isinstance(keys, _EagleKeys):
        spec = _eagle(keys, target)
    else:
        assert isinstance(keys, _BlockKeys)
        spec = _block(keys, target, method)
    _require_fit(keys, spec, target)
    family = Family(keys=schema, spec=lambda _: spec.model, tower=None, chat_template=None)
    return replace(spec, model=replace(spec.model, unknown_keys=unknown_keys(values, family)))


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    values = {key: value for key, value in config.items() if key not in _SECTIONS}
    for name in _SECTIONS:
        if not isinstance(section := config.get(name) or {}, dict):
            raise refusal(f"{name} must be an object")
        # Within `eagle_config` the same key counts the layers' outputs, as SGLang reads it.
        renamed = {_EAGLE_TAPS: "target_layer_ids"} if name == "eagle_config" else {}
        values |= {str(renamed.get(k, k)): v for k, v in section.items() if v is not None}
    return values | {"architectures": config.get("architectures")}


def _method_of(values: dict[str, Any]) -> Method:
    architecture, stated = architecture_of(values), values.get("speculators_model_type")
    for method in _KEYS:
        named = method in architecture.lower() and "dflash2" not in architecture.lower()
        if method == stated or (not stated and (named or method == values.get("projector_type"))):
            return method
    if not stated and architecture == "LlamaForCausalLM" and "draft_vocab_size" in values:
        return "eagle3"  # as its authors saved it
    raise refusal(f"{stated or architecture} is none of EAGLE-3, DFlash and DSpark.")


def _eagle(keys: _EagleKeys, target: ModelSpec) -> DrafterSpec:
    if keys.norm_before_fc and keys.fc_norm:
        raise refusal("norm_before_fc and fc_norm exclude each other")
    if keys.speculators_model_type and keys.model_type not in ("llama", "qwen3"):
        raise refusal(f"model_type is {keys.model_type!r}, but only llama and qwen3 are supported")
    normed = keys.speculators_model_type and keys.model_type == "qwen3"
    layers = target.num_layers
    return DrafterSpec(
        method="eagle3",
        model=keys.layers_for(target, QkNorm.EACH_HEAD if normed else None),
        design=EagleSpec(
            norms_all_taps=keys.norm_before_fc,
            norms_each_tap=keys.fc_norm,
            norm_before_residual=keys.norm_before_residual,
            norm_output=keys.norm_output,
        ),
        taps=keys.taps or (2, layers // 2, layers - 3),
        target_vocab_size=keys.vocab_size,
        drafts=_proposed(keys) or _EAGLE_DRAFTS,
    )


def _block(keys: _BlockKeys, target: ModelSpec, method: Method) -> DrafterSpec:
    if keys.mask_token_id >= keys.vocab_size:
        raise refusal(f"mask_token_id is {keys.mask_token_id}, which is past vocab_size")
    markov, from_anchor = None, keys.sample_from_anchor
    if isinstance(keys, _SparkKeys) and keys.markov_rank:
        markov = MarkovSpec(rank=keys.markov_rank, kind=keys.markov_head_type)
    causal_windows = not keys.sliding_window_non_causal if keys.causal is None else keys.causal
    block = BlockSpec(
        size=keys.block_size,
        mask_token=keys.mask_token_id,
        first_draft=0 if (method == "dspark" if from_anchor is None else from_anchor) else 1,
        causal_full=bool(keys.causal),
        causal_windows=causal_windows,
        anchored_windows=bool(keys.speculators_model_type),
        markov=markov,
    )
    model = keys.layers_for(target, QkNorm.EACH_HEAD)
    return DrafterSpec(
        method=method,
        model=replace(model, tied_embeddings=model.vocab_size == keys.vocab_size),
        design=block,
        taps=required(keys.taps or None, "target_layer_ids"),
        target_vocab_size=keys.vocab_size,
        drafts=_proposed(keys) or block.size - block.first_draft,
    )


def _proposed(keys: _DrafterKeys) -> int | None:
    """Return the number of drafts that `speculators` recommends."""
    match keys.speculators_config:
        case {"proposal_methods": [{"speculative_tokens": int(drafts)}, *_]} if drafts > 0:
            return drafts
    return None


def _require_fit(keys: _DrafterKeys, spec: DrafterSpec, target: ModelSpec) -> None:
    layers = target.num_layers
    if target.streams:
        raise refusal(f"it reads one residual stream, and {target.architecture} has several.")
    for key, stated, actual in (
        ("hidden_size", keys.hidden_size, target.hidden_size),
        ("target_hidden_size", keys.target_hidden_size, target.hidden_size),
        ("vocab_size", keys.vocab_size, target.vocab_size),
        ("num_target_layers", keys.num_target_layers, layers),
    ):
        if stated not in (None, actual):
            raise refusal(f"{key} is {stated}, but the model's is {actual}. It is for another.")
    if not all(0 <= tap <= layers for tap in spec.taps):
        raise refusal(
            f"it reads the states after {list(spec.taps)} layers, but the model has {layers}."
        )
    if spec.model.vocab_size > keys.vocab_size:
        raise refusal("draft_vocab_size is over vocab_size")
