"""How to sample, with vLLM's names and defaults. The HTTP API's own code checks them."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from moesaic.core.errors import InvalidRequestError
from moesaic.llm.inputs import blaming
from moesaic.llm.values import plain
from moesaic.router.api.field_types import Integer
from moesaic.router.api.models import Model
from moesaic.router.api.openai.requests import ChoicesRequest, TopLogprobs
from moesaic.router.api.unsupported import LACKING
from moesaic.router.request.generation_request import MAX_CHOICES, GenerationRequest


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """What the answer must match. Set one of the first five."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Collection[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_fallback: bool = False
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


GuidedDecodingParams = StructuredOutputsParams  # its older name


@dataclass
class SamplingParams:
    """Building one checks it. As in vLLM, the model's own defaults play no part in it."""

    n: int = 1
    best_of: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Collection[str] | None = None
    stop_token_ids: Collection[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # cut to fit the context, which None fills
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # changes nothing, as with vLLM's fast tokenizers
    logits_processors: Any = None
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Collection[int] | None = None
    bad_words: Collection[str] | None = None
    thinking_token_budget: int | None = None
    routed_experts_prompt_start: int = 0

    def __post_init__(self) -> None:
        with blaming():
            read_sampling(self)

    def clone(self) -> Self:
        return copy.deepcopy(self)


class _Fields(ChoicesRequest):
    lacking = LACKING

    logprobs: TopLogprobs = None


def read_sampling(params: SamplingParams) -> tuple[GenerationRequest, int]:
    """Return a request that lacks only its prompt, and `n`, which may take several of them."""
    if not isinstance(params, SamplingParams):
        raise InvalidRequestError("sampling_params", "must be moesaic.SamplingParams")
    given = {name: value for name, value in vars(params).items() if value is not None}
    for name in ("detokenize", "spaces_between_special_tokens"):
        given.pop(name, None)
    if older := given.pop("guided_decoding", None):
        given.setdefault("structured_outputs", older)
    if isinstance(biases := params.logit_bias, Mapping):
        given["logit_bias"] = {str(id_): bias for id_, bias in biases.items()}
    if params.logits_processors:
        raise InvalidRequestError("logits_processors", LACKING["logits_processors"].problem)
    fields = _Fields.read(plain("sampling_params", given))
    most = fields.max_tokens
    if most is not None and most < max(1, fields.min_tokens):
        raise InvalidRequestError("max_tokens", f"must be at least 1 and min_tokens, got {most}")
    limits = {"max_tokens": None, "default_max_tokens": most}
    request = fields.choices(("",), fields.logprobs, n=min(fields.n, MAX_CHOICES), **limits)
    return replace(request, text=replace(request.text, parses=False)), fields.n


class _Tokenization(Model):
    closed = True

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Integer | None = None


def read_tokenization(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the fields of a request that `tokenization_kwargs` set."""
    if not given:
        return {}
    return _Tokenization.read(plain("tokenization_kwargs", given)).model_dump(exclude_none=True)
