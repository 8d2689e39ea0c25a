"""DeepSeek-V2, V3 and V3.2, and Kimi-K2: latent attention, and experts chosen by groups."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from moesaic.core.schema import any_spelling
from moesaic.models.family import family
from moesaic.models.keys import Keys, MoeKeys, refusal
from moesaic.models.spec import (
    DraftSpec,
    IndexerSpec,
    LatentSpec,
    MlpSpec,
    ModelSpec,
    MoeNames,
    MoeSpec,
    Op,
    RoutingSpec,
    pre_norm_layer,
)


class ExpertKeys(MoeKeys):
    """The keys of DeepSeek's feed-forward layers, with V2's defaults."""

    mlp_bias: Literal[False] = False
    first_k_dense_replace: NonNegativeInt = 0
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: PositiveInt
    n_shared_experts: NonNegativeInt | None = 2
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1
    norm_topk_prob: bool = False
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"


class V3ExpertKeys(ExpertKeys):
    first_k_dense_replace: NonNegativeInt = 3
    n_shared_experts: NonNegativeInt | None = 1
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    routed_scaling_factor: PositiveFloat = 2.5
    norm_topk_prob: bool = True
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    mtp_num_hidden_layers: int = Field(default=0, validation_alias=any_spelling("num_mtp_layers"))


class LatentKeys(Keys):
    q_lora_rank: NonNegativeInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    qk_head_dim: PositiveInt | None = None  # transformers saves the sum of those two
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True
    attention_bias: Literal[False] = False

    def latent(self, indexer: IndexerSpec | None = None) -> LatentSpec:
        if self.qk_rope_head_dim % 2:
            raise refusal("qk_rope_head_dim must be even")
        rope, yarn = self.rope(self.qk_rope_head_dim), self.rope_keys
        sharpening = yarn.yarn_gain(yarn.mscale_all_dim) ** 2 if rope.scaling else 1
        return LatentSpec(
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank or 0,
            rank=self.kv_lora_rank,
            nope_dim=self.qk_nope_head_dim,
            value_dim=self.v_head_dim,
            scale=(self.qk_nope_head_dim + rope.dim) ** -0.5 * sharpening,
            rope=rope,
            interleaved=self.rope_interleave,
            indexer=indexer,
        )


class IndexerKeys(LatentKeys):
    rope_interleave: Literal[True] = True
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 2048

    def indexer(self) -> IndexerSpec:
        if not self.q_lora_rank:
            raise refusal("q_lora_rank is missing, and the indexer needs it")
        if (head_dim := self.index_head_dim) < self.qk_rope_head_dim or head_dim % 2:
            raise refusal("index_head_dim must be even, and hold qk_rope_head_dim")
        return IndexerSpec(heads=self.index_n_heads, head_dim=head_dim, top_k=self.index_topk)


class _V2Keys(ExpertKeys, LatentKeys):
    rope_interleave: Literal[True] = True
    norm_topk_prob: Literal[False] = False
    scoring_func: Literal["softmax"] = "softmax"


class V3Keys(V3ExpertKeys, LatentKeys):
    pass


class _V32Keys(V3ExpertKeys, IndexerKeys):
    pass


@family("DeepseekV2ForCausalLM", keys=_V2Keys)
def deepseek_v2(keys: _V2Keys) -> ModelSpec:
    return _model(keys, [keys.latent()] * keys.num_hidden_layers)


@family("DeepseekV3ForCausalLM", keys=V3Keys)
def deepseek_v3(keys: V3Keys) -> ModelSpec:
    return model_with_draft(keys, keys.latent())


@family("DeepseekV32ForCausalLM", keys=_V32Keys, chat_template="deepseek_v32.jinja")
def deepseek_v32(keys: _V32Keys) -> ModelSpec:
    return model_with_draft(keys, keys.latent(keys.indexer()))


def model_with_draft(keys: V3ExpertKeys, attention: Op, by_layer: Sequence[Op] = ()) -> ModelSpec:
    """Return V3 with this attention in its MTP head, and in each layer unless `by_layer` says."""
    count = keys.num_hidden_layers
    model, root = _model(keys, by_layer or [attention] * count), f"model.layers.{count}"
    draft = DraftSpec(
        sublayers=pre_norm_layer(count, attention, _moe(keys)),
        root=root,
        layer_root=root,
        embedding_norm="enorm",
        hidden_norm="hnorm",
        join="eh_proj",
        final_norm="shared_head.norm",
        copies=("embed_tokens", "shared_head.head"),
    )
    return replace(model, draft=draft if keys.mtp_num_hidden_layers == 1 else None)


def _model(keys: ExpertKeys, attention: Sequence[Op]) -> ModelSpec:
    sparse = [n >= keys.first_k_dense_replace for n in keys.layers]
    if keys.mlp_layer_types:
        kinds = keys.each_layer("mlp_layer_types", keys.mlp_layer_types)
        sparse = [kind == "sparse" for kind in kinds]
    moe, mlp = _moe(keys), keys.mlp()
    layers = (pre_norm_layer(n, attention[n], moe if sparse[n] else mlp) for n in keys.layers)
    return replace(keys.model(layers), draft_root=f"model.layers.{keys.num_hidden_layers}")


def _moe(keys: ExpertKeys) -> MoeSpec:
    width, shared = keys.moe_intermediate_size, keys.n_shared_experts
    return MoeSpec(
        routing=routing(keys),
        width=width,
        shared=MlpSpec(width=shared * width) if shared else None,
        names=MoeNames(shared="shared_experts"),
    )


def routing(keys: ExpertKeys) -> RoutingSpec:
    plain = keys.routing(renormalize=keys.norm_topk_prob)
    corrected = keys.scoring_func == "sigmoid"
    if (keys.topk_method == "noaux_tc") != corrected:
        raise refusal("topk_method noaux_tc needs scoring_func sigmoid")
    groups, top_groups = (1, 1) if keys.topk_method == "greedy" else (keys.n_group, keys.topk_group)
    members, fewest = plain.experts // groups, 2 if corrected else 1
    whole = plain.experts % groups == 0 and members >= fewest
    if not whole or top_groups > groups or top_groups * members < plain.top_k:
        raise refusal(
            f"n_group is {groups} and topk_group is {top_groups}, which cannot "
            f"choose {plain.top_k} of {plain.experts} experts"
        )
    return replace(
        plain,
        corrected=corrected,
        groups=groups,
        top_groups=top_groups,
        scale=keys.routed_scaling_factor,
        float32_logits=True,
    )
