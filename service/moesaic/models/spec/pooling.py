"""How a model that does not generate turns an input's hidden states into one vector."""

from dataclasses import dataclass
from typing import Literal

# sentence-transformers' names.
PoolingMode = Literal["lasttoken", "cls", "mean", "mean_sqrt_len_tokens", "weightedmean", "max"]
DenseActivation = Literal["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"]  # in torch.nn
ScoreActivation = Literal["Identity", "Sigmoid", "Softmax"]


@dataclass(frozen=True, slots=True, kw_only=True)
class DenseSpec:
    """A layer after the pooling, whose weights have a file of their own."""

    file: str  # from the model's folder on
    inputs: int
    outputs: int
    bias: bool
    activation: DenseActivation


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingSpec:
    """An embedding model's or a classifier's way from a text to its result."""

    # What a rank computes.
    mode: PoolingMode = "lasttoken"
    labels: int = 0  # the rows of a classifier's head
    label_tokens: tuple[int, ...] = ()  # if those are rows of the output projection
    contrasts: bool = False  # the one result is the second label's logit less the first's
    dense: tuple[DenseSpec, ...] = ()
    size: int  # of the result

    # What a router makes of that.
    classifies: bool = False
    activates: bool = True  # by default, an embedding is normalised and logits become scores
    activation: ScoreActivation = "Sigmoid"
    logit_mean: float = 0.0
    logit_sigma: float = 1.0
    dimensions: int | None = None  # by default
    allowed_dimensions: tuple[int, ...] = ()  # empty allows all

    # How a router encodes inputs.
    context: int | None = None  # by default
    prompts: tuple[tuple[str, str], ...] = ()  # by name
    default_prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False
    uses_template: bool = False  # texts go through the checkpoint's chat template
    opens_reply: bool = False  # that template's add_generation_prompt
    joins_pairs: bool = False  # into one text. Otherwise the tokenizer gets both.
    pad_token_id: int | None = None  # a classifier reads the last token that is not this

    @property
    def reads_one_token(self) -> bool:
        return self.mode in ("lasttoken", "cls")
