"""Qwen3.5, 3.6 and 3.8, dense or with experts: Qwen3-Next's layers, with a vision tower."""

import math
from dataclasses import replace
from typing import Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from moesaic.core.schema import any_spelling
from moesaic.core.vision_config import VisionConfig
from moesaic.models import qwen2_5_vl
from moesaic.models.family import family
from moesaic.models.keys import MoeKeys
from moesaic.models.qwen3_next import HybridKeys, hybrid
from moesaic.models.spec import (
    ModelSpec,
    MoeSpec,
    Op,
)
from moesaic.models.tower_keys import ProcessorKeys, Tower


class _Keys(HybridKeys):
    mlp_only_layers: tuple[()] = ()


class _MoeKeys(_Keys, MoeKeys):
    intermediate_size: PositiveInt = Field(
        validation_alias=AliasChoices("shared_expert_intermediate_size", "intermediate_size")
    )
    moe_intermediate_size: PositiveInt


class _TowerKeys(qwen2_5_vl.QwenTowerKeys):
    depth: PositiveInt = Field(default=27, validation_alias=any_spelling("depth"))
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    patch_size: PositiveInt = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    num_position_embeddings: PositiveInt = 2304


class _ImageKeys(qwen2_5_vl.QwenImageKeys):
    vision_config: _TowerKeys
    image_token_id: NonNegativeInt = 248056


def _tower(keys: _ImageKeys, processor: ProcessorKeys) -> VisionConfig:
    side = math.isqrt(keys.vision_config.num_position_embeddings)
    return replace(qwen2_5_vl.qwen_tower(keys, processor, fewest_tokens=64), position_side=side)


_TOWER = Tower(
    keys=_ImageKeys,
    config=_tower,
    names=replace(
        qwen2_5_vl.NAMES,
        positions="model.visual.pos_embed",
        final_norm="model.visual.merger.norm",
        projector=("model.visual.merger.linear_fc1", "model.visual.merger.linear_fc2"),
        mlp=("mlp.linear_fc1", "mlp.linear_fc2"),
    ),
)


@family("Qwen3_5ForCausalLM", keys=_Keys)
@family("Qwen3_5ForConditionalGeneration", keys=_Keys, tower=_TOWER)
def qwen3_5(keys: _Keys) -> ModelSpec:
    return _hybrid(keys, keys.mlp())


@family("Qwen3_5MoeForCausalLM", keys=_MoeKeys)
@family("Qwen3_5MoeForConditionalGeneration", keys=_MoeKeys, tower=_TOWER)
def qwen3_5_moe(keys: _MoeKeys) -> ModelSpec:
    routing, width = keys.routing(renormalize=True), keys.moe_intermediate_size
    return _hybrid(keys, MoeSpec(routing=routing, width=width, shared=keys.mlp(), shared_gate=True))


def _hybrid(keys: _Keys, feed_forward: Op) -> ModelSpec:
    mrope = keys.mrope((11, 11, 10), interleaved=True)
    return hybrid(keys, keys.delta_net(), [feed_forward] * (keys.num_hidden_layers + 1), mrope)
