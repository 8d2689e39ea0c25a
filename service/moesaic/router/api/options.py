"""The fields that all the APIs spell alike, most of them as vLLM does."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator, WithJsonSchema

from moesaic.core.errors import InvalidRequestError
from moesaic.router.api.field_types import (
    ByKind,
    Integer,
    Number,
    Object,
    Strings,
    TokenIds,
    as_tuple,
    within,
)
from moesaic.router.api.models import Lack, Model
from moesaic.router.api.unsupported import HINTS, LACKING, LEAVE_OUT
from moesaic.router.request.generation_request import (
    MAX_TIMEOUT_S,
    Constraint,
    GenerationRequest,
    Handling,
    Prompt,
    TextOptions,
)
from moesaic.router.request.sampling import SamplingOptions
from moesaic.text.chats import thinking_values
from moesaic.text.json_values import parse_object

_TOKEN_ID = re.compile(r"-?[0-9]{1,18}")
MAX_ID_CHARS = 256  # every chunk of a stream repeats it


def _biases(value: Any) -> dict[int, float]:
    if not isinstance(value, dict):
        raise ValueError("must be an object")
    if not all(map(_TOKEN_ID.fullmatch, value)):
        raise ValueError("its keys must be token ids")
    if not set(map(type, value.values())) <= {int, float}:
        raise ValueError("its values must be numbers")
    return {int(key): bias for key, bias in value.items()}


_BIASES = {
    "type": "object",
    "propertyNames": {"pattern": "^[0-9]{1,9}$"},
    "additionalProperties": {"type": "number", "minimum": -100, "maximum": 100},
}
LogitBias = Annotated[dict[int, float], PlainValidator(_biases), WithJsonSchema(_BIASES)]
JsonOrText = Annotated[Object | str, ByKind("must be an object, or a string that holds one")]


class StructuredOutputs(Model):
    closed = True
    hints = frozenset({"disable_fallback"})
    lacking: ClassVar = {
        "structural_tag": LACKING["structural_tag"],
        "whitespace_pattern": Lack(LEAVE_OUT),
        "disable_any_whitespace": Lack(LEAVE_OUT, False),
        "disable_additional_properties": Lack("set additionalProperties in the schema", False),
    }

    json_: JsonOrText | None = Field(None, alias="json")
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = None
    json_object: bool = False

    def constraints(self) -> list[Constraint]:
        prefix = "structured_outputs."
        found = _constraints(prefix, self.json_, self.regex, self.choice, self.grammar)
        return (
            [*found, Constraint.any_object(prefix + "json_object")] if self.json_object else found
        )


def _constraints(
    prefix: str,
    schema: JsonOrText | None,
    regex: str | None,
    choice: Strings | None,
    grammar: str | None,
) -> list[Constraint]:
    found = []
    if schema is not None:
        name = prefix + "json"
        schema = parse_object(name, schema) if isinstance(schema, str) else schema
        found.append(Constraint(name, schema))
    if regex is not None:
        found.append(Constraint(prefix + "regex", regex=regex))
    if choice is not None:
        found.append(Constraint(prefix + "choice", choices=as_tuple(choice)))
    if grammar is not None:
        found.append(Constraint(prefix + "grammar", grammar=grammar))
    return found


class Body(Model):
    """The base of every request's body."""

    hints = HINTS

    model: str | None = None


class Generating(Body):
    """The fields of every request that generates: sampling, stopping and constraints."""

    stream: bool = False
    temperature: Annotated[Number | None, within(0, 100)] = None
    top_k: Annotated[Integer | None, within(-1, 2**31 - 1)] = None
    top_p: Annotated[Number | None, within(0, 1)] = None
    min_p: Annotated[Number | None, within(0, 1)] = None
    presence_penalty: Annotated[Number | None, within(-2, 2)] = None
    frequency_penalty: Annotated[Number | None, within(-2, 2)] = None
    repetition_penalty: Annotated[Number | None, within(0.01, 100)] = None
    logit_bias: LogitBias | None = None
    seed: Annotated[Integer | None, within(-(2**63), 2**64 - 1)] = None
    bad_words: Strings = ()
    allowed_token_ids: TokenIds | None = None
    thinking_token_budget: Annotated[Integer | None, within(-1)] = None
    truncate_prompt_tokens: Integer | None = None

    min_tokens: Annotated[Integer, within(0)] = 0
    stop_token_ids: TokenIds = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    structured_outputs: StructuredOutputs | None = None
    # The older names of its fields.
    guided_json: JsonOrText | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None

    priority: Annotated[Integer, within(-(2**31), 2**31 - 1)] = 0
    timeout: Annotated[Number | None, within(0.001, MAX_TIMEOUT_S)] = None
    cache_salt: str = ""
    request_id: str = Field("", max_length=MAX_ID_CHARS)

    def request(
        self,
        prompts: tuple[Prompt, ...],
        stop: Strings,
        wanted: Constraint | None,
        logprobs: int | None = None,
        **fields: Any,
    ) -> GenerationRequest:
        """Build the router's request. The arguments are what each API spells its own way."""
        if self.thinking_token_budget is not None:
            fields["thinking_token_budget"] = self.thinking_token_budget
        allowed = self.allowed_token_ids
        return GenerationRequest(
            prompts=prompts,
            sampling=SamplingOptions(
                temperature=self.temperature,
                top_k=self.top_k,
                top_p=self.top_p,
                min_p=self.min_p,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                repetition_penalty=self.repetition_penalty,
                logit_bias=self.logit_bias or {},
                seed=self.seed,
                logprobs=logprobs,
            ),
            min_tokens=self.min_tokens,
            text=TextOptions(
                tuple(filter(None, as_tuple(stop))),
                self.include_stop_str_in_output,
                self.skip_special_tokens,
            ),
            stop_token_ids=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            constraint=self._constraint(wanted),
            handling=Handling(self.priority, self.timeout, self.cache_salt, self.request_id),
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            bad_words=as_tuple(self.bad_words),
            allowed_token_ids=None if allowed is None else tuple(allowed),
            **fields,
        )

    def _constraint(self, wanted: Constraint | None) -> Constraint | None:
        found = [wanted] if wanted else []
        found += self.structured_outputs.constraints() if self.structured_outputs else ()
        guided = self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar
        found += _constraints("guided_", *guided)
        if len(found) > 1:
            raise InvalidRequestError(found[1].field, f"cannot go with {found[0].field}")
        return found[0] if found else None


class Thinking(Model):
    """Anthropic's switch, which DeepSeek's and other chat APIs have too."""

    hints = frozenset({"display", "block_binding"})

    type: Literal["disabled", "enabled", "adaptive", "between_tools"] = "disabled"
    budget_tokens: Annotated[Integer | None, within(0)] = None


class Reasoning(Model):
    """Reasoning options: the Responses API's, and those that OpenRouter adds in chats."""

    hints = frozenset({"summary", "generate_summary", "context", "mode", "experimental"})
    lacking: ClassVar = {"exclude": Lack("use include_reasoning", False)}

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Annotated[Integer | None, within(0)] = None


class ImageSize(Model):
    """Qwen3-VL's names for the least and the most pixels."""

    closed = True

    shortest_edge: Integer | None = None
    longest_edge: Integer | None = None


class ProcessorOptions(Model):
    closed = True
    hints = frozenset({"fps", "do_sample_frames", "num_frames", "videos_kwargs"})  # for videos

    min_pixels: Integer | None = None
    max_pixels: Integer | None = None
    size: ImageSize | None = None

    def limits(self) -> dict[str, int]:
        given = [("min_pixels", self.min_pixels), ("max_pixels", self.max_pixels)]
        if size := self.size:
            given[:0] = ("min_pixels", size.shortest_edge), ("max_pixels", size.longest_edge)
        return {name: pixels for name, pixels in given if pixels is not None}


class Templated(Body):
    """What the APIs that take a chat tell its template and its image processor."""

    chat_template_kwargs: Object | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    thinking: Thinking | None = None
    mm_processor_kwargs: ProcessorOptions | None = None
    min_pixels: Integer | None = None
    max_pixels: Integer | None = None

    def template_values(self) -> dict[str, Any]:
        """The chat template's variables. The most direct way to ask for thinking wins."""
        effort = self.reasoning.effort if self.reasoning else None
        values = thinking_values(effort or self.reasoning_effort)
        if self.reasoning and self.reasoning.enabled is not None:
            values["enable_thinking"] = self.reasoning.enabled
        if self.thinking:
            values["enable_thinking"] = self.thinking.type != "disabled"
        if self.enable_thinking is not None:
            values["enable_thinking"] = self.enable_thinking
        kwargs = self.chat_template_kwargs or {}
        given = {name: value for name, value in kwargs.items() if value is not None}
        if (values | given).get("enable_thinking") is False:  # some templates have only this switch
            values["reasoning_effort"] = "none"
        return values | given

    def pixels(self) -> dict[str, Any]:
        limits = {"min_pixels": self.min_pixels, "max_pixels": self.max_pixels}
        return limits | self.mm_processor_kwargs.limits() if self.mm_processor_kwargs else limits

    def chat_limits(self) -> dict[str, Any]:
        """Return the fields of a GenerationRequest that only a chat has."""
        limits = self.pixels()
        if self.reasoning:
            limits["thinking_token_budget"] = self.reasoning.max_tokens
        if self.thinking and self.thinking.budget_tokens is not None:
            limits["thinking_token_budget"] = self.thinking.budget_tokens
        return limits
