"""Gemma 3, alone or with a SigLIP tower that sees every image as one square."""

from dataclasses import replace
from math import isqrt
from typing import Any, Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt

from moesaic.core.schema import any_spelling
from moesaic.core.vision_config import Frame, Pooling, Square, VisionConfig
from moesaic.models.family import family
from moesaic.models.gemma import GemmaKeys
from moesaic.models.keys import refusal
from moesaic.models.spec import AttentionSpec, ModelSpec, NormSpec
from moesaic.models.tower_keys import (
    ImageKeys,
    ProcessorKeys,
    Tower,
    TowerKeys,
    plain_tower,
    siglip_names,
)

_BILINEAR = 2
_NAMES = replace(
    siglip_names("model.vision_tower"),
    roots=("model.vision_tower.", "model.multi_modal_projector."),
    pooler="model.multi_modal_projector.mm_soft_emb_norm",
    projector=("model.multi_modal_projector.mm_input_projection_weight",),
    projector_is_transposed=True,
)


class Gemma3Keys(GemmaKeys):
    vocab_size: PositiveInt = 262208
    num_hidden_layers: PositiveInt = 26
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt = 6
    rope_theta: PositiveFloat = 1e6  # of the full layers, as is rope_scaling
    rope_local_base_freq: PositiveFloat = 1e4
    use_bidirectional_attention: Literal[False] = False

    def layer_attention(self, window: int | None, whole_images: bool) -> AttentionSpec:
        ropes = self.rope_parameters
        own: dict[str, object] = {"rope_parameters": ropes.full_attention}
        if window:
            own = {"rope_parameters": ropes.sliding_attention, "rope_scaling": None}
            own["rope_theta"] = self.rope_local_base_freq
        attention = self.attention_with(window, **own)
        return replace(attention, scale=self.query_pre_attn_scalar**-0.5, whole_images=whole_images)


@family("Gemma3ForCausalLM", keys=Gemma3Keys)
def gemma3(keys: Gemma3Keys) -> ModelSpec:
    return _model(keys, whole_images=False)


def _model(keys: Gemma3Keys, *, whole_images: bool) -> ModelSpec:
    windows = keys.layer_windows(keys.sliding_window, keys.sliding_window_pattern)
    attentions = (keys.layer_attention(window, whole_images) for window in windows)
    model = keys.model(map(keys.layer, keys.layers, attentions))
    return replace(model, norm=NormSpec(eps=keys.rms_norm_eps, offset=1), fits_float16=False)


class _TowerKeys(TowerKeys):
    depth: PositiveInt = Field(default=12, validation_alias=any_spelling("depth"))
    num_heads: PositiveInt = Field(default=12, validation_alias=any_spelling("num_heads"))
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    patch_size: PositiveInt = 16
    image_size: PositiveInt = 224
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    vision_use_head: bool = True  # the projector does not read that head


def _token(name: str, default: int) -> Any:
    spellings = AliasChoices(f"{name}_token_index", f"{name}_token_id")
    return Field(default=default, validation_alias=spellings)


class _ImageKeys(ImageKeys):
    vision_config: _TowerKeys
    image_token_id: NonNegativeInt = _token("image", 262144)
    boi_token_id: NonNegativeInt = _token("boi", 255999)
    eoi_token_id: NonNegativeInt = _token("eoi", 256000)
    mm_tokens_per_image: PositiveInt = 256


def _tower(keys: _ImageKeys, processor: ProcessorKeys) -> VisionConfig:
    side, across = keys.vision_config.image_size, isqrt(keys.mm_tokens_per_image)
    merge, rest = divmod(side, keys.vision_config.patch_size * across)
    if rest or across**2 != keys.mm_tokens_per_image:
        raise refusal("mm_tokens_per_image must be a square whose side divides an image's patches")
    if {processor.size.height, processor.size.width} - {side, None}:
        raise refusal("vision_config.image_size must be the processor's size")
    begin = keys.boi_token_id
    return replace(
        plain_tower(keys, processor, merge=merge, sizing=Square(side), resample=_BILINEAR),
        position_side=merge * across,
        projector_layers=1,
        pooling=Pooling(gains=True),
        frame=Frame(placeholder_id=begin, begin_id=begin, end_id=keys.eoi_token_id, gap="\n\n"),
        seen_whole=True,
    )


class _KeysBesideTower(Gemma3Keys):
    final_logit_softcapping: None = None  # transformers would not apply it here


@family(
    "Gemma3ForConditionalGeneration",
    keys=_KeysBesideTower,
    tower=Tower(keys=_ImageKeys, config=_tower, names=_NAMES),
)
def gemma3_with_tower(keys: _KeysBesideTower) -> ModelSpec:
    return _model(keys, whole_images=True)
