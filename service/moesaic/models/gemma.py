"""What Gemma 3 and 4 share: norms around every sublayer, GeGLU, and windows in most layers."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from moesaic.models.keys import Keys
from moesaic.models.rope_keys import RopeKeys
from moesaic.models.spec import GEGLU, AttentionSpec, MlpSpec, ModelSpec, QkNorm, Sublayer


class RopesByLayer(BaseModel):
    model_config = ConfigDict(extra="forbid")

    full_attention: RopeKeys = RopeKeys()
    sliding_attention: RopeKeys = RopeKeys()


class GemmaKeys(Keys):
    """A nested config is saved without the values that equal these."""

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    # transformers reads only the other name, but some checkpoints have both.
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"  # type: ignore[assignment]
    rope_parameters: RopesByLayer = RopesByLayer()  # type: ignore[assignment]
    attention_bias: bool = False
    final_logit_softcapping: PositiveFloat | None = None
    cache_implementation: str | None = None  # of transformers' own cache

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings

    def layer_windows(self, size: int | None, period: int) -> list[int | None]:
        return self.windows(size, (n for n in self.layers if (n + 1) % period))

    def attention_with(self, window: int | None, **own: object) -> AttentionSpec:
        """Return a layer's attention. `own` has the keys that differ by layer."""
        bias, keys = self.attention_bias, self.model_copy(update=own)
        return keys.attention(qkv_bias=bias, out_bias=bias, qk_norm=QkNorm.EACH_HEAD, window=window)

    def layer(self, number: int, attention: AttentionSpec, width: int = 0) -> list[Sublayer]:
        return [
            Sublayer(
                layer=number,
                op=attention,
                pre_norm="input_layernorm",
                post_norm="post_attention_layernorm",
            ),
            Sublayer(
                layer=number,
                op=MlpSpec(width=width or self.intermediate_size, activation=GEGLU),
                pre_norm="pre_feedforward_layernorm",
                post_norm="post_feedforward_layernorm",
            ),
        ]

    def model(self, layers: Iterable[Iterable[Sublayer]]) -> ModelSpec:
        return replace(
            super().model(layers),
            embedding_scale=self.hidden_size**0.5,
            rounds_embedding_scale=True,
            logit_cap=self.final_logit_softcapping,
        )
