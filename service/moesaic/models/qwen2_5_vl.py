"""Qwen2.5-VL: Qwen2 with M-RoPE, and a tower that attends in windows."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from moesaic.core.schema import any_spelling
from moesaic.core.vision_config import Scaling, VisionConfig
from moesaic.models.family import family
from moesaic.models.keys import refusal
from moesaic.models.qwen2 import Qwen2Keys, qwen2_with
from moesaic.models.spec import ModelSpec, TowerNames
from moesaic.models.tower_keys import ImageKeys, ProcessorKeys, Tower, TowerKeys, plain_tower

_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_BICUBIC = 3
_MOST_TOKENS = 16384

NAMES = TowerNames(
    roots=("model.visual.",),
    patches="model.visual.patch_embed.proj",
    patches_have_frames=True,
    final_norm="model.visual.merger.ln_q",
    projector=("model.visual.merger.mlp.0", "model.visual.merger.mlp.2"),
    layers="model.visual.blocks",
    attention_norm="norm1",
    qkv=("attn.qkv",),
    attention_out="attn.proj",
    mlp_norm="norm2",
    mlp=("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
)


class _RopeKeys(BaseModel):
    rope_theta: PositiveFloat = 10_000


class QwenTowerKeys(TowerKeys):
    """What the towers of all Qwen's models share."""

    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    rope_parameters: _RopeKeys = _RopeKeys()

    def scaling(self, processor: ProcessorKeys, fewest_tokens: int) -> Scaling:
        area = (self.patch_size * self.spatial_merge_size) ** 2
        return Scaling(
            processor.min_pixels or processor.size.shortest_edge or fewest_tokens * area,
            processor.max_pixels or processor.size.longest_edge or _MOST_TOKENS * area,
        )


class QwenImageKeys(ImageKeys):
    vision_config: QwenTowerKeys


def qwen_tower(keys: QwenImageKeys, processor: ProcessorKeys, fewest_tokens: int) -> VisionConfig:
    tower = keys.vision_config
    if tower.hidden_size % (4 * tower.num_heads):  # a head has pairs for rows and for columns
        raise refusal("vision_config.num_heads does not fit its hidden_size")
    merge, sizing = tower.spatial_merge_size, tower.scaling(processor, fewest_tokens)
    return replace(
        plain_tower(keys, processor, merge=merge, sizing=sizing, resample=_BICUBIC),
        frames=tower.temporal_patch_size,
        rope_theta=tower.rope_parameters.rope_theta,
    )


class _TowerKeys(QwenTowerKeys):
    depth: PositiveInt = Field(default=32, validation_alias=any_spelling("depth"))
    hidden_size: PositiveInt = 3584
    intermediate_size: PositiveInt = 3420
    patch_size: PositiveInt = 14
    hidden_act: Literal["silu"] = "silu"
    window_size: PositiveInt = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    deepstack_visual_indexes: tuple[()] = ()


class _ImageKeys(QwenImageKeys):
    vision_config: _TowerKeys
    image_token_id: NonNegativeInt = 151655


def _tower(keys: _ImageKeys, processor: ProcessorKeys) -> VisionConfig:
    mean, std = processor.image_mean or _CLIP_MEAN, processor.image_std or _CLIP_STD
    processor = processor.model_copy(update={"image_mean": mean, "image_std": std})
    tower, config = keys.vision_config, qwen_tower(keys, processor, fewest_tokens=4)
    return replace(
        config,
        gated=True,
        window=max(tower.window_size // config.token_side, 1),
        windowed_layers=frozenset(range(tower.depth)) - set(tower.fullatt_block_indexes),
    )


class _Keys(Qwen2Keys):
    max_window_layers: int = 80


@family(
    "Qwen2_5_VLForConditionalGeneration",
    keys=_Keys,
    tower=Tower(keys=_ImageKeys, config=_tower, names=NAMES),
)
def qwen2_5_vl(keys: _Keys) -> ModelSpec:
    return qwen2_with(keys, keys.mrope((16, 24, 24), interleaved=False))
