"""What the routes of a pooling model share: their common fields, and the form of their replies."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field

from moesaic.router.api.adapter import Json
from moesaic.router.api.field_types import Integer, Number, within
from moesaic.router.api.options import MAX_ID_CHARS, Body
from moesaic.router.pooling import Pooled
from moesaic.router.request.generation_request import MAX_TIMEOUT_S, Handling
from moesaic.router.request.pooling_request import Truncation
from moesaic.text.json_values import to_json

# Small enough to hold the event loop only briefly, and for the allocator to reuse their memory.
_ENTRIES_AT_ONCE, _PIECE_BYTES = 8, 2**17


class PoolingBody(Body):
    """The fields of every request to a pooling model, as vLLM spells them."""

    prompt_name: str | None = None
    use_activation: bool | None = None
    # Its older names.
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    truncate_prompt_tokens: Integer | None = None
    truncation_side: Literal["right", "left"] = "right"

    priority: Annotated[Integer, within(-(2**31), 2**31 - 1)] = 0
    timeout: Annotated[Number | None, within(0.001, MAX_TIMEOUT_S)] = None
    cache_salt: str = ""
    request_id: str = Field("", max_length=MAX_ID_CHARS)

    @property
    def activates(self) -> bool | None:
        given = self.use_activation, self.normalize, self.activation, self.softmax
        return next((each for each in given if each is not None), None)

    def common(self) -> dict[str, Any]:
        """The arguments that both kinds of the router's request take."""
        return {
            "prompt_name": self.prompt_name,
            "truncation": Truncation(self.truncate_prompt_tokens, self.truncation_side),
            "handling": Handling(self.priority, self.timeout, self.cache_salt, self.request_id),
            "model": self.model or "",
        }

    def reply(
        self, pooled: Pooled, prefix: str, model: str, name: str, entries: Iterable[Json]
    ) -> Iterator[bytes]:
        """Yield a reply's JSON in pieces. Its list `name` has the entries, which may hold arrays.

        orjson writes a float32 array many times quicker than `json` would, and in half the digits.
        """
        tokens = pooled.usage.prompt_tokens
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
        head = {
            "id": f"{prefix}-{self.request_id or pooled.id}",
            "object": "list",
            "created": int(time.time()),
            "model": model,
            "usage": usage
            | {"prompt_tokens_details": {"cached_tokens": pooled.usage.cached_tokens}},
        }
        if pooled.weight_version is not None:
            head["weight_version"] = pooled.weight_version
        piece, comma, rest = f'{to_json(head)[:-1]},"{name}":['.encode(), b"", iter(entries)
        while some := list(islice(rest, _ENTRIES_AT_ONCE)):
            if len(piece) >= _PIECE_BYTES:
                yield piece
                piece = b""
            written = memoryview(orjson.dumps(some, option=orjson.OPT_SERIALIZE_NUMPY))
            piece, comma = b"".join((piece, comma, written[1:-1])), b","
        yield piece + b"]}"
