"""DeepSeek-V4: compressed attention, four residual streams, and routing by token id."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from moesaic.core.schema import any_spelling
from moesaic.core.step import PAGE_SIZE
from moesaic.models.deepseek_v4_names import published_name
from moesaic.models.family import family
from moesaic.models.keys import MoeKeys, refusal
from moesaic.models.rope_keys import RopeKeys
from moesaic.models.spec import (
    Activation,
    CompressedSpec,
    DraftSpec,
    IndexerSpec,
    MlpSpec,
    ModelSpec,
    MoeNames,
    MoeSpec,
    RopeSpec,
    StreamsSpec,
    pre_norm_layer,
    with_mixers,
)
from moesaic.models.spec.rope import YarnScaling

_Kind = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_KINDS: dict[int, _Kind] = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}
_HEAD_SIZES = Literal[16, 32, 64, 128, 256, 512]


class _Rates(BaseModel):
    compressed_sparse_attention: Literal[2, 4, 8] = 4
    heavily_compressed_attention: Literal[32, 64, 128] = 128


class _Ropes(RopeKeys):
    """transformers saves one for the layers without entries, and one for the others."""

    main: RopeKeys | None = None
    compress: RopeKeys | None = None


class _Keys(MoeKeys):
    intermediate_size: PositiveInt = 1  # nothing reads it: every layer has experts
    num_key_value_heads: Literal[1] = 1
    head_dim: _HEAD_SIZES = 512
    qk_rope_head_dim: PositiveInt | None = None
    q_lora_rank: PositiveInt = 1024
    o_groups: PositiveInt = 8
    o_lora_rank: PositiveInt = 1024
    sliding_window: PositiveInt = 128
    attention_bias: Literal[False] = False
    rope_parameters: _Ropes = _Ropes()
    compress_rope_theta: PositiveFloat = 160_000
    layer_types: tuple[_Kind, ...] = ()
    compress_ratios: tuple[Literal[0, 4, 128], ...] = ()  # as published. The MTP head's is last.
    compress_rates: _Rates = _Rates()
    index_n_heads: PositiveInt = 64
    index_head_dim: _HEAD_SIZES = 128
    index_topk: PositiveInt = 512
    hc_mult: Literal[4] = 4
    hc_sinkhorn_iters: PositiveInt = 20
    hc_eps: PositiveFloat = 1e-6
    moe_intermediate_size: PositiveInt
    n_shared_experts: Literal[1] = 1
    mlp_bias: Literal[False] = False
    swiglu_limit: PositiveFloat = 10
    scoring_func: Literal["sqrtsoftplus", "sigmoid"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: PositiveFloat = 1.5
    num_hash_layers: NonNegativeInt = 3
    mlp_layer_types: tuple[Literal["hash_moe", "moe"], ...] = ()
    mtp_num_hidden_layers: int = Field(default=1, validation_alias=any_spelling("num_mtp_layers"))
    # Some releases store a DSpark drafter in the MTP head's place. Only the first key is read.
    dspark_block_size: int = 0
    dspark_markov_rank: int = 0
    dspark_target_layer_ids: tuple[int, ...] = ()

    @property
    def kinds(self) -> Sequence[_Kind]:
        count = self.num_hidden_layers
        if self.layer_types:
            return self.each_layer("layer_types", self.layer_types[:count])
        ratios = self.compress_ratios or [4 if n > 2 and n % 2 else 128 for n in self.layers]
        return self.each_layer("compress_ratios", [_KINDS[ratio] for ratio in ratios[:count]])

    def compressed(self, kind: _Kind) -> CompressedSpec:
        if self.num_attention_heads % self.o_groups:
            raise refusal("o_groups must divide num_attention_heads")
        ratio, indexer = getattr(self.compress_rates, kind, 0), None
        if kind == "compressed_sparse_attention":
            heads, size = self.index_n_heads, self.index_head_dim
            indexer = IndexerSpec(heads=heads, head_dim=size, top_k=self.index_topk)
        return CompressedSpec(
            heads=self.num_attention_heads,
            head_dim=self.head_dim,
            query_rank=self.q_lora_rank,
            groups=self.o_groups,
            group_rank=self.o_lora_rank,
            window=self.sliding_window,
            rope=self._rope(compresses=bool(ratio)),
            ratio=ratio,
            indexer=indexer,
        )

    def moe(self, *, by_token: bool) -> MoeSpec:
        activation, width = Activation("silu", limit=self.swiglu_limit), self.moe_intermediate_size
        routing = replace(
            self.routing(renormalize=True),
            corrected=True,
            root_softplus=self.scoring_func == "sqrtsoftplus",
            scale=self.routed_scaling_factor,
            float32_logits=True,
        )
        return MoeSpec(
            routing=routing,
            by_token=by_token,
            width=width,
            activation=activation,
            shared=MlpSpec(width=width, activation=activation),
            names=MoeNames(shared="shared_experts"),
        )

    def _rope(self, *, compresses: bool) -> RopeSpec:
        """Only layers with entries are scaled, and YaRN then leaves the amplitude as it is."""
        saved = self.rope_parameters.compress if compresses else self.rope_parameters.main
        keys = saved or (self.rope_keys if compresses else RopeKeys())
        if not saved:
            keys = keys.model_copy(update={"attention_factor": keys.attention_factor or 1})
        if keys.rope_type not in ("default", "yarn"):
            raise refusal(f"rope_type is {keys.rope_type!r}, which is not supported.")
        share = (saved and saved.partial_rotary_factor) or self.partial_rotary_factor
        dim = int(share * self.head_dim) if share else self.qk_rope_head_dim or self.head_dim // 8
        if dim % 2 or not 0 < dim <= min(self.head_dim, self.index_head_dim):
            raise refusal("qk_rope_head_dim must be even, and fit head_dim and index_head_dim")
        theta = self.compress_rope_theta if compresses else self.rope_theta
        scaling = keys.scaling(self.max_position_embeddings)
        if isinstance(scaling, YarnScaling) and scaling.amplitude != 1:
            raise refusal("attention_factor must be 1")
        return RopeSpec(dim=dim, theta=(saved and saved.rope_theta) or theta, scaling=scaling)


@family("DeepseekV4ForCausalLM", keys=_Keys, chat_template="deepseek_v4.jinja")
def deepseek_v4(keys: _Keys) -> ModelSpec:
    count = keys.num_hidden_layers
    by_token = [n < keys.num_hash_layers for n in keys.layers]
    if keys.mlp_layer_types:
        kinds = keys.each_layer("mlp_layer_types", keys.mlp_layer_types[:count])
        by_token = [kind == "hash_moe" for kind in kinds]
    layers, turns = [], cycle(range(keys.compress_rates.heavily_compressed_attention // PAGE_SIZE))
    for n, kind in enumerate(keys.kinds):
        attention = keys.compressed(kind)
        if kind == "heavily_compressed_attention":
            attention = replace(attention, turn=next(turns))
        layers.append(with_mixers(pre_norm_layer(n, attention, keys.moe(by_token=by_token[n]))))
    window = keys.compressed("sliding_attention")
    draft = DraftSpec(
        sublayers=with_mixers(pre_norm_layer(count, window, keys.moe(by_token=False))),
        root="mtp.0",
        layer_root="mtp.0",
        embedding_norm="enorm",
        hidden_norm="hnorm",
        join="e_proj",
        streams_join="h_proj",
        final_norm="norm",
    )
    is_mtp = not keys.dspark_block_size and not any(keys.compress_ratios[count:])
    return replace(
        keys.model(layers),
        streams=StreamsSpec(
            eps=keys.hc_eps, sinkhorn_iterations=keys.hc_sinkhorn_iters, head="hc_head"
        ),
        draft=draft if is_mtp and keys.mtp_num_hidden_layers == 1 else None,
        draft_root="mtp",
        published_name=published_name,
    )
