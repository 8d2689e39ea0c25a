"""The keys of --pooler-config, under the names that vLLM has had for them."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt, field_validator

from moesaic.core.schema import validate


class PoolerConfig(BaseModel):
    """What is left out comes from the checkpoint."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    pooling_type: Literal["LAST", "MEAN", "CLS"] | None = Field(
        default=None, validation_alias=AliasChoices("pooling_type", "seq_pooling_type")
    )
    use_activation: bool | None = Field(
        default=None,
        validation_alias=AliasChoices("use_activation", "normalize", "activation", "softmax"),
    )
    dimensions: PositiveInt | None = None
    logit_mean: float = Field(default=0, validation_alias=AliasChoices("logit_mean", "logit_bias"))
    logit_sigma: float = Field(default=1, gt=0)
    enable_chunked_processing: Literal[False] = False

    @field_validator("pooling_type", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value

    @classmethod
    def read(cls, values: dict[str, Any]) -> Self:
        return validate(cls, values, "--pooler-config")
