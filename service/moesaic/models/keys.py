"""The keys of config.json that all families share, and the specs that follow from them.

A family's subclass adds its own keys, and the defaults in which transformers differs for it.
A `Literal` type refuses the values that are not implemented. A null means None where the type
allows that, and otherwise the default.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from moesaic.core.errors import StartupError
from moesaic.core.schema import any_spelling
from moesaic.models.rope_keys import RopeKeys
from moesaic.models.spec import (
    AttentionSpec,
    MlpSpec,
    ModelSpec,
    MropeSections,
    NormSpec,
    QkNorm,
    RopeSpec,
    RoutingSpec,
    Sublayer,
)
from moesaic.models.spec.rope import YarnScaling

T = TypeVar("T")


class Keys(BaseModel):
    """The keys of config.json that every family reads."""

    ROTARY_SHARE: ClassVar[float | None] = None  # the default, if part of a head may rotate
    PROPORTIONAL_ROPE: ClassVar[bool] = False  # whether it takes that rope_type

    architecture: str  # the first of `architectures`
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = Field(
        validation_alias=any_spelling("max_position_embeddings")
    )
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    dtype: str = Field(default="float32", validation_alias=any_spelling("dtype"))
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu", "swish"] = "silu"
    rope_theta: PositiveFloat = 10_000
    rope_parameters: RopeKeys = RopeKeys()
    rope_scaling: RopeKeys | None = None  # the older name, which model cards tell users to add
    partial_rotary_factor: float | None = Field(default=None, gt=0, le=1)
    layer_types: tuple[str, ...] = ()

    @property
    def layers(self) -> range:
        return range(self.num_hidden_layers)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope_keys(self) -> RopeKeys:
        return self.rope_scaling or self.rope_parameters

    @property
    def max_positions(self) -> int:
        """The context limit. Qwen's way to add YaRN leaves max_position_embeddings as it was."""
        most = self.max_position_embeddings
        if isinstance(scaling := self.rope_keys.scaling(most), YarnScaling):
            return max(most, int(scaling.original_positions * scaling.factor))
        return most

    def rope(self, columns: int, mrope: MropeSections | None = None) -> RopeSpec:
        given = self._rope_value("partial_rotary_factor")
        scaling = self.rope_keys.scaling(self.max_position_embeddings)
        theta = self._rope_value("rope_theta")
        if self.rope_keys.rope_type == "proportional":
            if not self.PROPORTIONAL_ROPE:
                raise refusal("rope_type is 'proportional', which is not supported.")
            dim = 2 * int(columns * (given or 1) // 2)
            return RopeSpec(dim=dim, theta=theta, scaling=scaling, whole_dim=columns)
        dim = int(columns * (given or self.ROTARY_SHARE or 1))
        if dim % 2 or (dim != columns and self.ROTARY_SHARE is None):
            raise refusal(f"partial_rotary_factor is {given}, which is not supported.")
        return RopeSpec(dim=dim, theta=theta, scaling=scaling, mrope=mrope)

    def mrope(self, default: tuple[int, int, int], *, interleaved: bool) -> MropeSections:
        if self._rope_value("mrope_interleaved") not in (None, interleaved):
            raise refusal(f"mrope_interleaved must be {interleaved} for {self.architecture}")
        time, height, width = self._rope_value("mrope_section") or default
        if not interleaved and 2 * (time + height + width) != self.head_size:
            raise refusal("mrope_section must sum to half of a head's size")
        return MropeSections(height=height, width=width, interleaved=interleaved)

    def attention(
        self,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: QkNorm | None = None,
        window: int | None = None,
        mrope: MropeSections | None = None,
    ) -> AttentionSpec:
        """Return the usual attention. Change its other fields with `dataclasses.replace`."""
        heads, head_dim = self.num_attention_heads, self.head_size
        kv_heads = self.num_key_value_heads or heads
        if heads % kv_heads:
            raise refusal("num_key_value_heads must divide num_attention_heads")
        if head_dim % 2 or not head_dim:
            raise refusal(f"head_dim must be even and above 0, got {head_dim}")
        return AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rope=self.rope(head_dim, mrope),
            window=window,
            qk_norm=qk_norm,
            qkv_bias=qkv_bias,
            out_bias=out_bias,
        )

    def windows(self, size: int | None, sliding: Iterable[int]) -> list[int | None]:
        """Return each layer's window. The `sliding` layers have one, unless layer_types says."""
        chosen = set() if self.layer_types else set(sliding)
        if "sliding_attention" in self.layer_types:
            kinds = self.each_layer("layer_types", self.layer_types)
            chosen = {n for n in self.layers if kinds[n] == "sliding_attention"}
            if size is None:
                raise refusal("layer_types has sliding_attention, but no sliding_window is in use")
        return [size if n in chosen else None for n in self.layers]

    def each_layer(self, key: str, values: Sequence[T]) -> Sequence[T]:
        if len(values) != self.num_hidden_layers:
            raise refusal(f"{key} must have num_hidden_layers entries")
        return values

    def mlp(self, *, bias: bool = False) -> MlpSpec:
        return MlpSpec(width=self.intermediate_size, gate_up_bias=bias, down_bias=bias)

    def model(self, layers: Iterable[Iterable[Sublayer]]) -> ModelSpec:
        """Return a model of these layers. Change its other fields with `dataclasses.replace`."""
        return ModelSpec(
            architecture=self.architecture,
            dtype=self.dtype,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            max_positions=self.max_positions,
            sublayers=tuple(chain.from_iterable(layers)),
            norm=NormSpec(eps=self.rms_norm_eps),
            tied_embeddings=self.tie_word_embeddings,
        )

    def _rope_value(self, key: str) -> Any:
        places = (
            getattr(place, key, None) for place in (self.rope_keys, self.rope_parameters, self)
        )
        return next((value for value in places if value is not None), None)


class MoeKeys(Keys):
    """The keys of a family with experts."""

    num_experts: PositiveInt | None = Field(
        default=None, validation_alias=any_spelling("num_experts")
    )
    num_experts_per_tok: PositiveInt | None = None

    def routing(self, *, renormalize: bool) -> RoutingSpec:
        """Return top-k softmax routing. Change its other fields with `dataclasses.replace`."""
        experts = required(self.num_experts, "num_experts")
        top_k = required(self.num_experts_per_tok, "num_experts_per_tok")
        if top_k > experts:
            raise refusal(f"num_experts_per_tok is {top_k}, of {experts} experts")
        return RoutingSpec(experts=experts, top_k=top_k, renormalize=renormalize)


def refusal(reason: str) -> StartupError:
    return StartupError(f"config.json: {reason}")


def required(value: T | None, key: str) -> T:
    if value is None:
        raise refusal(f"{key} is missing")
    return value
