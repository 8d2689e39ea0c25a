"""The keys of config.json that describe the rotary embedding."""

import math
from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from moesaic.core.errors import StartupError
from moesaic.core.schema import any_spelling
from moesaic.models.spec.rope import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling


class RopeKeys(BaseModel):
    rope_type: Literal["default", "mrope", "linear", "llama3", "yarn", "proportional"] = Field(
        default="default", validation_alias=any_spelling("rope_type")
    )
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: float | None = Field(default=None, gt=0, le=1)
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None
    mrope_interleaved: bool | None = None
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    attention_factor: PositiveFloat | None = None
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True

    def scaling(self, max_positions: int) -> RopeScaling | None:
        if self.rope_type in ("default", "mrope"):
            return None
        if self.rope_type == "proportional":
            return LinearScaling(factor=self.factor) if self.factor else None
        factor = self._needed("factor")
        original = self.original_max_position_embeddings or max_positions
        if self.rope_type == "linear":
            return LinearScaling(factor=factor)
        if self.rope_type == "llama3":
            return Llama3Scaling(
                factor=factor,
                low_freq_factor=self._needed("low_freq_factor"),
                high_freq_factor=self._needed("high_freq_factor"),
                original_positions=original,
            )
        gain, weighted = self.yarn_gain, self.mscale and self.mscale_all_dim
        default = gain(self.mscale) / gain(self.mscale_all_dim) if weighted else gain(1)
        return YarnScaling(
            factor=factor,
            original_positions=original,
            beta_fast=self.beta_fast,
            beta_slow=self.beta_slow,
            amplitude=self.attention_factor or default,
            truncate=self.truncate,
        )

    def yarn_gain(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor or 1, 1))

    def _needed(self, key: str) -> float:
        value: float | None = getattr(self, key)
        if value is None:
            raise StartupError(f"config.json: the rotary scaling's {key} is missing")
        return value
