"""/v1/embeddings, and vLLM's /classify, which takes the same inputs."""

from base64 import b64encode
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from moesaic.core.errors import InvalidRequestError
from moesaic.router.api.adapter import Json, count_messages
from moesaic.router.api.field_types import Integer, Items, texts_say
from moesaic.router.api.models import Lack
from moesaic.router.api.openai.chats import ChatPrompt
from moesaic.router.api.pooling import PoolingBody
from moesaic.router.api.unsupported import LACKING
from moesaic.router.metrics.record import RequestRecord
from moesaic.router.request.generation_request import Prompt
from moesaic.router.request.pooling_request import EmbeddingRequest, require_some
from moesaic.router.router import Router


class _Options(PoolingBody):
    lacking: ClassVar = {
        "input_type": Lack("use prompt_name"),
        "chat_template": LACKING["chat_template"],
    }

    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"
    dimensions: Integer | None = None
    add_special_tokens: bool = True

    def prompts(self) -> tuple[Prompt, ...]:
        raise NotImplementedError


class EmbedTextRequest(_Options):
    """The embeddings of texts, of token ids, or of a chat."""

    input: Annotated[
        Annotated[str | Items[int] | Items[str | Items[int]], Field(union_mode="left_to_right")],
        texts_say("must be a string, a list of token ids, or a list of either"),
    ]

    def prompts(self) -> tuple[Prompt, ...]:
        return tuple(each if isinstance(each, str) else tuple(each) for each in _batch(self.input))


class EmbedChatRequest(_Options, ChatPrompt):
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = False

    def prompts(self) -> tuple[Prompt, ...]:
        return (self.chat(),)


class ClassifyRequest(EmbedTextRequest):
    """Each label's score for texts, for token ids, or for a chat."""


async def embed(router: Router, body: Json, size: int, record: RequestRecord) -> Iterator[bytes]:
    fields, request = await router.read(size, partial(_read, body, router.context))
    pooled = await router.pooling.embed(request, record)
    rows: Any = pooled.values
    if fields.encoding_format == "base64":
        order: Any = ">" if fields.endianness == "big" else "<"
        dtype = np.dtype(fields.embed_dtype).newbyteorder(order)
        rows = (b64encode(row.astype(dtype, copy=False)).decode() for row in rows)
    data = ({"object": "embedding", "index": n, "embedding": row} for n, row in enumerate(rows))
    return fields.reply(pooled, "embd", router.name_of(fields.model), "data", data)


async def classify(router: Router, body: Json, size: int, record: RequestRecord) -> Iterator[bytes]:
    fields, request = await router.read(size, partial(_read, body, router.context))
    if request.dimensions is not None:
        raise InvalidRequestError("dimensions", "is only for embeddings")
    pooled = await router.pooling.classify(request, record)
    labels = router.pooling.labels
    data = (
        {"index": n, "label": labels.get(int(row.argmax())), "probs": row, "num_classes": len(row)}
        for n, row in enumerate(pooled.values)
    )
    return fields.reply(pooled, "classify", router.name_of(fields.model), "data", data)


def _read(body: Json, context: int) -> tuple[_Options, EmbeddingRequest]:
    fields: _Options
    if body.get("messages") is None:
        require_some("input", _batch(body.get("input")))  # before any entry is read
        fields = EmbedTextRequest.read(body)
    elif body.get("input") is not None:
        raise InvalidRequestError("messages", "cannot go with input")
    else:
        count_messages(body, "messages", context)
        fields = EmbedChatRequest.read(body)
    return fields, EmbeddingRequest(
        fields.prompts(),
        dimensions=fields.dimensions,
        normalize=fields.activates,
        add_special_tokens=fields.add_special_tokens,
        wraps_chats=fields.add_special_tokens,
        **fields.common(),
    )


def _batch(given: Any) -> list[Any]:
    is_batch = isinstance(given, list) and (not given or isinstance(given[0], str | list))
    return given if is_batch else [given]
