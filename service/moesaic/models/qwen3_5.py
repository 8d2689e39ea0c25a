"""Qwen3.5, 3.6 and 3.8, dense or with experts: Qwen3-Next's layers, with a vision tower."""

from dataclasses import replace

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from moesaic.models import qwen3_vl
from moesaic.models.family import family
from moesaic.models.keys import MoeKeys
from moesaic.models.qwen3_next import HybridKeys, hybrid
from moesaic.models.spec import (
    ModelSpec,
    MoeSpec,
    Op,
)


class _Keys(HybridKeys):
    mlp_only_layers: tuple[()] = ()
    language_model_only: bool = False  # nothing reads it: the flag of that name decides


class _MoeKeys(_Keys, MoeKeys):
    intermediate_size: PositiveInt = Field(
        validation_alias=AliasChoices("shared_expert_intermediate_size", "intermediate_size")
    )
    moe_intermediate_size: PositiveInt


class _TowerKeys(qwen3_vl.Qwen3TowerKeys):
    deepstack_visual_indexes: tuple[()] = ()


class _ImageKeys(qwen3_vl.Qwen3ImageKeys):
    vision_config: _TowerKeys
    image_token_id: NonNegativeInt = 248056


_TOWER = replace(qwen3_vl.TOWER, keys=_ImageKeys)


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
