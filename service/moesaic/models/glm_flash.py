"""GLM-5.3-Flash: KDA and sparse latent attention over pooled keys, on four residual streams.

Its vision tower is left out.
"""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from moesaic.core.step import PAGE_SIZE
from moesaic.models import deepseek
from moesaic.models.family import family
from moesaic.models.glm import SparseKeys, shared_layers
from moesaic.models.keys import refusal
from moesaic.models.spec import (
    Activation,
    KdaSpec,
    LatentSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    RopeSpec,
    StreamsSpec,
    Sublayer,
    with_mixers,
)
from moesaic.models.spec.latent import Selection

_HeadDim = Literal[16, 32, 64, 128]
_ConvWidth = Annotated[int, Field(ge=2, le=16)]
_Floor = Annotated[float, Field(ge=-KdaSpec.STEEPEST, lt=0)]


class _KdaKeys(BaseModel):
    """The published form of the keys that begin with `linear_`. It wins over them."""

    model_config = ConfigDict(extra="forbid")

    head_dim: _HeadDim | None = None
    num_heads: PositiveInt | None = None
    short_conv_kernel_size: _ConvWidth | None = None
    gate_lower_bound: _Floor | None = None
    safe_gate: Literal[True] = True
    # These repeat `layer_types`.
    kda_layers: tuple[int, ...] = ()
    full_attn_layers: tuple[int, ...] = ()


class _Keys(SparseKeys):
    head_dim: Literal[0] = 0
    q_lora_rank: PositiveInt = 1536
    qk_nope_head_dim: PositiveInt = 256
    qk_rope_head_dim: Literal[0] = 0
    mla_use_nope: Literal[True] = True
    index_kpool: PositiveInt = 16
    index_kpool_compress: Literal[True] = True
    index_kpool_always_select_tail: Literal[True] = True
    linear_attn_config: _KdaKeys | None = None
    linear_head_dim: _HeadDim = 128
    linear_num_heads: PositiveInt = 64
    linear_conv_kernel_dim: _ConvWidth = 4
    linear_lower_bound: _Floor | None = -5
    swiglu_limit: PositiveFloat = 10
    mhc: Literal[True] = True
    hc_mult: Literal[4] = 4
    hc_eps: PositiveFloat = 1e-6
    hc_sinkhorn_iters: PositiveInt = 20

    def kda(self) -> KdaSpec:
        given = self.linear_attn_config or _KdaKeys()
        if self.linear_lower_bound is None and self.linear_attn_config is None:
            raise refusal("linear_lower_bound is null, and unbounded decays are not implemented")
        heads, size = given.num_heads or self.linear_num_heads, given.head_dim
        return KdaSpec(
            key_heads=heads,
            value_heads=heads,
            key_dim=size or self.linear_head_dim,
            value_dim=size or self.linear_head_dim,
            conv_width=given.short_conv_kernel_size or self.linear_conv_kernel_dim,
            floor=given.gate_lower_bound or self.linear_lower_bound or -5,
        )

    def sparse(self, selection: Selection, *, in_head: bool = False) -> LatentSpec:
        if PAGE_SIZE % self.index_kpool or self.index_topk % self.index_kpool:
            raise refusal(f"index_kpool must divide both {PAGE_SIZE} and index_topk")
        pooled = replace(self.indexer(), pool=self.index_kpool, selection=selection)
        latent = self.latent(replace(pooled, shifted=in_head))
        no_pairs, scale = RopeSpec(dim=0, theta=1), self.qk_nope_head_dim**-0.5
        return replace(latent, rope=no_pairs, scale=scale, norm_eps=self.rms_norm_eps)


@family("Glm5NextForConditionalGeneration", keys=_Keys)
def glm5_next(keys: _Keys) -> ModelSpec:
    linear = [n % 4 != 3 for n in keys.layers]
    if kinds := keys.layer_types:
        linear = [kind == "linear_attention" for kind in keys.each_layer("layer_types", kinds)]
    if all(linear):
        raise refusal("layer_types has no layer of sparse attention")
    attention: list[KdaSpec | LatentSpec] = []
    for n, reuses in enumerate(shared_layers(keys)):
        if reuses and not linear[n] and linear[n - 1]:
            raise refusal(f"by indexer_types, layer {n} would reuse the choice of a linear layer")
        selection = Selection.LAST_LAYER if reuses else Selection.OWN
        attention.append(keys.kda() if linear[n] else keys.sparse(selection))
    drafts = Selection.FIRST_DRAFT if keys.index_share_for_mtp_iteration else Selection.OWN
    model = deepseek.model_with_draft(keys, keys.sparse(drafts, in_head=True), attention)

    def clamped(layer: tuple[Sublayer, ...]) -> tuple[Sublayer, Sublayer]:
        (first, second), activation = layer, Activation("silu", limit=keys.swiglu_limit)
        op = second.op
        assert isinstance(op, MlpSpec | MoeSpec)
        if isinstance(op, MoeSpec) and op.shared:
            op = replace(op, shared=replace(op.shared, activation=activation))
        return first, replace(second, op=replace(op, activation=activation))

    layers = (with_mixers(clamped(model.sublayers[2 * n : 2 * n + 2])) for n in keys.layers)
    head = model.draft  # which has one plain stream
    return replace(
        model,
        sublayers=tuple(each for layer in layers for each in layer),
        streams=StreamsSpec(eps=keys.hc_eps, sinkhorn_iterations=keys.hc_sinkhorn_iters),
        draft=head and replace(head, sublayers=clamped(head.sublayers)),
    )
