"""Qwen3-VL, dense or with experts: Qwen3 with M-RoPE, and a tower that feeds its first layers."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from moesaic.core.schema import any_spelling
from moesaic.core.vision_config import VisionConfig
from moesaic.models import qwen2_5_vl
from moesaic.models.family import family
from moesaic.models.keys import Keys, refusal
from moesaic.models.qwen2_moe import QwenExpertKeys
from moesaic.models.spec import ModelSpec, MoeNames, MoeSpec, Op, QkNorm, pre_norm_layer
from moesaic.models.tower_keys import ProcessorKeys, Tower


class Qwen3TowerKeys(qwen2_5_vl.QwenTowerKeys):
    """What the towers of Qwen3-VL and Qwen3.5 share."""

    depth: PositiveInt = Field(default=27, validation_alias=any_spelling("depth"))
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    patch_size: PositiveInt = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: tuple[NonNegativeInt, ...] = (8, 16, 24)


class Qwen3ImageKeys(qwen2_5_vl.QwenImageKeys):
    vision_config: Qwen3TowerKeys
    image_token_id: NonNegativeInt = 151655


def _tower(keys: Qwen3ImageKeys, processor: ProcessorKeys) -> VisionConfig:
    tower = keys.vision_config
    taps = tower.deepstack_visual_indexes
    if list(taps) != [n for n in range(tower.depth) if n in taps]:
        raise refusal("vision_config.deepstack_visual_indexes must rise, and stay below its depth")
    return replace(
        qwen2_5_vl.qwen_tower(keys, processor, fewest_tokens=64),
        position_side=math.isqrt(tower.num_position_embeddings),
        tapped_layers=taps,
    )


TOWER = Tower(
    keys=Qwen3ImageKeys,
    config=_tower,
    names=replace(
        qwen2_5_vl.NAMES,
        positions="model.visual.pos_embed",
        final_norm="model.visual.merger.norm",
        projector=("model.visual.merger.linear_fc1", "model.visual.merger.linear_fc2"),
        taps="model.visual.deepstack_merger_list",
        mlp=("mlp.linear_fc1", "mlp.linear_fc2"),
    ),
)


class _Keys(Keys):
    rope_theta: PositiveFloat = 500_000
    attention_bias: bool = False


class _DenseKeys(_Keys):
    num_key_value_heads: PositiveInt | None = 32
    head_dim: PositiveInt = 128


class _MoeKeys(_Keys, QwenExpertKeys):
    num_key_value_heads: PositiveInt | None = 16
    norm_topk_prob: Literal[True] = True


@family("Qwen3VLForConditionalGeneration", keys=_DenseKeys, tower=TOWER)
def qwen3_vl(keys: _DenseKeys) -> ModelSpec:
    return _model(keys, (keys.mlp() for _ in keys.layers))


@family("Qwen3VLMoeForConditionalGeneration", keys=_MoeKeys, tower=TOWER)
def qwen3_vl_moe(keys: _MoeKeys) -> ModelSpec:
    routing, names = keys.routing(renormalize=True), MoeNames(transposed=True)
    moe = MoeSpec(routing=routing, width=keys.moe_intermediate_size, names=names)
    return _model(keys, (moe if keys.has_experts(n) else keys.mlp() for n in keys.layers))


def _model(keys: _Keys, feed_forwards: Iterable[Op]) -> ModelSpec:
    bias, mrope = keys.attention_bias, keys.mrope((24, 20, 20), interleaved=True)
    attention = keys.attention(qkv_bias=bias, out_bias=bias, qk_norm=QkNorm.EACH_HEAD, mrope=mrope)
    return keys.model(pre_norm_layer(n, attention, each) for n, each in enumerate(feed_forwards))
