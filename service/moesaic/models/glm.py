"""GLM-4.5 to 4.7, 4.7-Flash and GLM-5: DeepSeek-V3's experts and MTP head, with other attention."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from moesaic.core.schema import any_spelling
from moesaic.models import deepseek
from moesaic.models.family import family
from moesaic.models.keys import refusal
from moesaic.models.spec import ModelSpec, QkNorm
from moesaic.models.spec.latent import Selection

_IndexerTypes = tuple[Literal["full", "shared"], ...]


def _spelt_out(pattern: object) -> object:
    if not isinstance(pattern, str):
        return pattern
    return [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]


class _Keys(deepseek.V3ExpertKeys):
    rms_norm_eps: PositiveFloat = 1e-5
    first_k_dense_replace: NonNegativeInt = 1
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    moe_router_dtype: Literal["float32"] = "float32"


class _GroupedKeys(_Keys):
    ROTARY_SHARE = 0.5

    attention_bias: bool = False
    use_qk_norm: bool = False
    routed_scaling_factor: PositiveFloat = 1
    mtp_num_hidden_layers: int = Field(default=1, validation_alias=any_spelling("num_mtp_layers"))


class _LiteKeys(_Keys, deepseek.LatentKeys):
    q_lora_rank: NonNegativeInt | None = 768
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    routed_scaling_factor: PositiveFloat = 1.8


class SparseKeys(_Keys, deepseek.IndexerKeys):
    q_lora_rank: NonNegativeInt | None = 2048
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    first_k_dense_replace: NonNegativeInt = 3
    index_n_heads: PositiveInt = 32
    indexer_rope_interleave: bool = True
    index_share_for_mtp_iteration: bool = False
    # Which layers choose their own keys. The first of these three that is given decides.
    indexer_types: _IndexerTypes = ()
    index_topk_pattern: Annotated[_IndexerTypes, BeforeValidator(_spelt_out)] = ()
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2


@family("Glm4MoeForCausalLM", keys=_GroupedKeys)
def glm4_moe(keys: _GroupedKeys) -> ModelSpec:
    qk_norm = QkNorm.EACH_HEAD if keys.use_qk_norm else None
    attention = keys.attention(qkv_bias=keys.attention_bias, qk_norm=qk_norm)
    return deepseek.model_with_draft(keys, attention)


@family("Glm4MoeLiteForCausalLM", keys=_LiteKeys)
def glm4_moe_lite(keys: _LiteKeys) -> ModelSpec:
    return deepseek.model_with_draft(keys, keys.latent())


@family("GlmMoeDsaForCausalLM", keys=SparseKeys)
def glm_moe_dsa(keys: SparseKeys) -> ModelSpec:
    indexer = replace(keys.indexer(), interleaved=keys.indexer_rope_interleave)
    by_selection = {each: keys.latent(replace(indexer, selection=each)) for each in Selection}
    own = [Selection.LAST_LAYER if shared else Selection.OWN for shared in shared_layers(keys)]
    drafts = Selection.FIRST_DRAFT if keys.index_share_for_mtp_iteration else Selection.OWN
    return deepseek.model_with_draft(keys, by_selection[drafts], [by_selection[n] for n in own])


def shared_layers(keys: SparseKeys) -> list[bool]:
    if kinds := keys.indexer_types or keys.index_topk_pattern:
        key = "indexer_types" if keys.indexer_types else "index_topk_pattern"
        shared = [kind == "shared" for kind in keys.each_layer(key, kinds)]
    else:
        key, period = "index_skip_topk_offset", max(keys.index_topk_freq, 1)
        shared = [max(n + 1 - keys.index_skip_topk_offset, 0) % period > 0 for n in keys.layers]
    if shared[0]:
        raise refusal(f"by {key}, the first layer would reuse the keys that an earlier one chose")
    return shared
