"""What each HTTP API provides: a request read from its body, and a writer of its reply."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moesaic.core.errors import InvalidRequestError
from moesaic.router.api.errors import Failure
from moesaic.router.reply.generation import Generation
from moesaic.router.reply.output import Delta
from moesaic.router.request.generation_request import GenerationRequest
from moesaic.router.request.lengths import require_few_messages
from moesaic.router.request.truncation import most_messages
from moesaic.text.json_values import parse_json, to_json
from moesaic.text.vocabulary import Vocabulary

Json = dict[str, Any]


class Reply(ABC):
    """Writes a generation's output in one API's format, whole or as server-sent events."""

    keep_alive = b": keep-alive\n\n"
    encode: Callable[[Json], str] = staticmethod(to_json)  # of a whole reply

    def __init__(self, generation: Generation, model_name: str, vocabulary: Vocabulary) -> None:
        self._generation, self._model_name, self._vocabulary = generation, model_name, vocabulary

    @abstractmethod
    def whole(self, choices: Sequence[Delta]) -> Json: ...

    @abstractmethod
    def events(self, deltas: Sequence[Delta]) -> str:
        """One write's server-sent events. After the last delta come those that end the stream."""

    @abstractmethod
    def failure(self, failure: Failure) -> str:
        """The end of a stream that has failed. No client may take it for complete."""

    def pieces(self, text: str) -> list[bytes]:
        """Encode its JSON or events as the byte strings to send. Repeats may be one object."""
        return [text.encode()]

    def _version(self) -> Json:
        generation = self._generation
        return {"weight_version": generation.weight_version} if generation.names_weights else {}


@dataclass(frozen=True, slots=True)
class ApiRequest:
    """A request, and how its client wants the reply."""

    request: GenerationRequest
    stream: bool
    reply: Callable[[Generation, str, Vocabulary], Reply]
    # What the client called the fields that the router knows by other names.
    field_names: Mapping[str, str] = field(default_factory=dict)


def parse_body(data: bytes) -> Json:
    """Parse a JSON body. Only `model` is checked, which decides whether the rest is read."""
    if not isinstance(body := parse_json("request", data), dict):
        raise InvalidRequestError("request", "must be a JSON object")
    if not isinstance(body.get("model"), str | None):
        raise InvalidRequestError("model", "must be a string")
    return body


def count_messages(body: Json, name: str, context: int) -> None:
    """Refuse a body with too many messages, before a pydantic model is built for each."""
    if isinstance(messages := body.get(name), list):
        require_few_messages(messages, most_messages(context, body.get("truncate_prompt_tokens")))


def named_event(data: Json) -> str:
    return f"event: {data['type']}\ndata: {to_json(data)}\n\n"
