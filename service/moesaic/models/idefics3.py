"""Idefics3 and SmolVLM: Llama, and a tower that sees an image as squares."""

from dataclasses import replace
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from moesaic.core.schema import any_spelling
from moesaic.core.vision_config import Tiling, VisionConfig
from moesaic.models.family import family
from moesaic.models.keys import refusal
from moesaic.models.llama import LlamaKeys, llama
from moesaic.models.spec import ModelSpec
from moesaic.models.tower_keys import (
    ImageKeys,
    ProcessorKeys,
    Tower,
    TowerKeys,
    plain_tower,
    siglip_names,
)

_LANCZOS = 1
_NAMES = replace(
    siglip_names("model.vision_model"),
    roots=("model.vision_model.", "model.connector."),
    projector=("model.connector.modality_projection.proj",),
)


class _Keys(LlamaKeys):
    """The text model's keys. A nested config is saved without the values that equal these."""

    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    max_position_embeddings: PositiveInt = 2048


class _TowerKeys(TowerKeys):
    depth: PositiveInt = Field(default=12, validation_alias=any_spelling("depth"))
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    patch_size: PositiveInt = 32
    image_size: PositiveInt = 224
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class _ImageKeys(ImageKeys):
    vision_config: _TowerKeys
    image_token_id: NonNegativeInt = 128257
    scale_factor: PositiveInt = 2


def _tower(keys: _ImageKeys, processor: ProcessorKeys) -> VisionConfig:
    side, merge = keys.vision_config.image_size, keys.scale_factor
    patches = side // keys.vision_config.patch_size
    if (processor.max_image_size.longest_edge or side) != side or patches % merge:
        raise refusal(
            "vision_config.image_size must be the processor's max_image_size, "
            "and scale_factor must divide its patches"
        )
    sizing = Tiling(processor.size.longest_edge or 4 * side, side, processor.do_image_splitting)
    config = plain_tower(keys, processor, merge=merge, sizing=sizing, resample=_LANCZOS)
    return replace(config, position_side=patches, projector_layers=1)


@family(
    "Idefics3ForConditionalGeneration",
    keys=_Keys,
    tower=Tower(keys=_ImageKeys, config=_tower, names=_NAMES),
)
def idefics3(keys: _Keys) -> ModelSpec:
    return llama(keys)
