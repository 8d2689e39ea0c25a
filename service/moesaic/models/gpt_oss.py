"""gpt-oss: experts with biases and a clamped SwiGLU, and attention with sinks and short windows."""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from moesaic.models.family import family
from moesaic.models.keys import MoeKeys
from moesaic.models.rope_keys import RopeKeys
from moesaic.models.spec import SWIGLU, ModelSpec, MoeNames, MoeSpec, pre_norm_layer

_NAMES = MoeNames(
    routers=("router",),
    stacked=(*MoeNames().stacked, ("experts.gate_up_proj_blocks", "experts.down_proj_blocks")),
    interleaved=True,
    transposed=True,
)
_YARN = RopeKeys(rope_type="yarn", factor=32, original_max_position_embeddings=4096, truncate=False)


class GptOssKeys(MoeKeys):
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 150_000
    rope_parameters: RopeKeys = _YARN
    sliding_window: PositiveInt | None = 128
    attention_bias: bool = True
    num_experts_per_tok: PositiveInt | None = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0
    # OpenAI's own names for num_experts_per_tok and YaRN's original length. Nothing reads them.
    experts_per_token: int | None = None
    initial_context_length: int | None = None


@family("GptOssForCausalLM", keys=GptOssKeys, chat_template="harmony.jinja")
def gpt_oss(keys: GptOssKeys) -> ModelSpec:
    moe = MoeSpec(
        routing=replace(keys.routing(renormalize=True), logit_bias=True),
        width=keys.intermediate_size,
        activation=SWIGLU._replace(slope=keys.swiglu_alpha, limit=keys.swiglu_limit, up_shift=1.0),
        gate_up_bias=True,
        down_bias=True,
        names=_NAMES,
    )
    attention = keys.attention(qkv_bias=keys.attention_bias, out_bias=keys.attention_bias)
    model = keys.model(
        pre_norm_layer(n, replace(attention, window=window, sinks=True), moe)
        for n, window in enumerate(keys.windows(keys.sliding_window, keys.layers[::2]))
    )
    return replace(model, fits_float16=False)  # its last layers' states pass 65,504
