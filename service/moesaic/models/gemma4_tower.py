"""Gemma 4's vision tower, which scales every image to a budget of tokens."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from moesaic.core.schema import any_spelling
from moesaic.core.vision_config import Budget, Frame, Pooling, VisionConfig
from moesaic.models.keys import refusal
from moesaic.models.spec import TowerNames
from moesaic.models.tower_keys import ImageKeys, ProcessorKeys, Tower, TowerKeys, plain_tower

_BICUBIC = 3
_BUDGETS = (70, 140, 280, 560, 1120)
_NAMES = TowerNames(
    roots=("model.vision_tower.", "model.embed_vision."),
    patches="model.vision_tower.patch_embedder.input_proj",
    patches_have_frames=False,
    positions="model.vision_tower.patch_embedder.position_embedding_table",
    final_norm="model.embed_vision.embedding_pre_projection_norm",  # it has no gains
    pooler="model.vision_tower",
    projector=("model.embed_vision.embedding_projection",),
    layers="model.vision_tower.encoder.layers",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj.linear", "self_attn.k_proj.linear", "self_attn.v_proj.linear"),
    attention_out="self_attn.o_proj.linear",
    mlp_norm="pre_feedforward_layernorm",
    mlp=("mlp.gate_proj.linear", "mlp.up_proj.linear", "mlp.down_proj.linear"),
)


class _RopeKeys(BaseModel):
    rope_type: Literal["default", "axial"] = "axial"  # the same, in a tower
    rope_theta: PositiveFloat = 100


class _TowerKeys(TowerKeys):
    depth: PositiveInt = Field(default=16, validation_alias=any_spelling("depth"))
    num_heads: PositiveInt = Field(default=12, validation_alias=any_spelling("num_heads"))
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    patch_size: PositiveInt = 16
    layer_norm_eps: PositiveFloat = Field(
        default=1e-6, validation_alias=any_spelling("rms_norm_eps")
    )
    num_key_value_heads: PositiveInt = 12
    head_dim: PositiveInt = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rope_parameters: _RopeKeys = _RopeKeys()
    pooling_kernel_size: PositiveInt = 3
    position_embedding_size: PositiveInt = 10240
    standardize: bool = False
    use_clipped_linears: bool = False
    # transformers reads none of these. The processor has the budget.
    attention_bias: bool = False
    max_position_embeddings: int = 0
    global_head_dim: int = 0
    default_output_length: int = 0
    image_seq_length: int = 0
    video_seq_length: int = 0


class _TextKeys(BaseModel):
    use_bidirectional_attention: str | None = None


class _ImageKeys(ImageKeys):
    vision_config: _TowerKeys
    text_config: _TextKeys = _TextKeys()
    image_token_id: NonNegativeInt = 258880
    boi_token_id: NonNegativeInt = 255999
    eoi_token_id: NonNegativeInt = 258882
    # Nor these.
    eoa_token_index: int = 0
    vision_soft_tokens_per_image: int = 0


def _tower(keys: _ImageKeys, processor: ProcessorKeys) -> VisionConfig:
    tower, image_id = keys.vision_config, keys.image_token_id
    merge, heads, size = tower.pooling_kernel_size, tower.num_heads, tower.head_dim
    if (heads * size, heads, size % 4) != (tower.hidden_size, tower.num_key_value_heads, 0):
        raise refusal("vision_config.head_dim and num_key_value_heads do not fit its other sizes")
    most = tower.position_embedding_size // merge  # tokens in a row
    if processor.max_soft_tokens > most:
        raise refusal("vision_config.position_embedding_size is too small for max_soft_tokens")
    sizing = Budget(processor.max_soft_tokens, tuple(each for each in _BUDGETS if each <= most))
    # The model itself then takes each value from [0, 1] to [-1, 1].
    (red, green, blue), std = processor.mean_and_std(by_default=False)
    halves = std[0] / 2, std[1] / 2, std[2] / 2
    both = (red + halves[0], green + halves[1], blue + halves[2]), halves
    return replace(
        plain_tower(
            keys, processor, merge=merge, sizing=sizing, resample=_BICUBIC, mean_and_std=both
        ),
        gated=True,
        sandwich=True,
        clipped=tower.use_clipped_linears,
        channels_last=True,
        axis_positions=tower.position_embedding_size,
        rope_theta=tower.rope_parameters.rope_theta,
        projector_layers=1,
        pooling=Pooling(scale=tower.hidden_size**0.5, standardized=tower.standardize),
        frame=Frame(placeholder_id=image_id, begin_id=keys.boi_token_id, end_id=keys.eoi_token_id),
        seen_whole=keys.text_config.use_bidirectional_attention == "vision",
    )


TOWER = Tower(keys=_ImageKeys, config=_tower, names=_NAMES)
