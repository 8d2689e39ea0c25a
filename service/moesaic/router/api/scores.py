"""/v1/score and /v1/rerank, as vLLM has them. The latter also suits Jina's and Cohere's clients."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np

from moesaic.core.errors import InvalidRequestError
from moesaic.router.api.adapter import Json
from moesaic.router.api.field_types import ByKind, Integer, Items, Object, Strings, as_tuple, within
from moesaic.router.api.models import Lack, Model
from moesaic.router.api.pooling import PoolingBody
from moesaic.router.api.unsupported import LACKING
from moesaic.router.metrics.record import RequestRecord
from moesaic.router.pooling import Pooled
from moesaic.router.request.pooling_request import ScoringRequest
from moesaic.router.router import Router
from moesaic.text.json_values import as_text


class _Scoring(PoolingBody):
    lacking: ClassVar = {
        "chat_template": LACKING["chat_template"],
        "rank_fields": Lack("send each document as one text", ["text"]),
        "max_chunks_per_doc": Lack("use max_tokens_per_doc", 1),
    }

    instruction: str | None = None
    chat_template_kwargs: Object | None = None
    max_tokens_per_query: Annotated[Integer, within(0)] = 0
    max_tokens_per_doc: Annotated[Integer, within(0)] = 0

    def sides(self) -> list[tuple[str, tuple[str, ...]]]:
        """The queries and the documents, each with the name that the client used."""
        raise NotImplementedError


class ScoreRequest(_Scoring):
    """The score of each document, against one query or against its own."""

    queries: Strings | None = None
    documents: Strings | None = None
    # Their other names.
    text_1: Strings | None = None
    text_2: Strings | None = None
    data_1: Strings | None = None
    data_2: Strings | None = None
    items: Strings | None = None

    def sides(self) -> list[tuple[str, tuple[str, ...]]]:
        return [
            self._one_of("queries", "text_1", "data_1"),
            self._one_of("documents", "text_2", "data_2", "items"),
        ]

    def _one_of(self, *names: str) -> tuple[str, tuple[str, ...]]:
        if not (given := [name for name in names if getattr(self, name) is not None]):
            raise InvalidRequestError(names[0], f"is required, or else {names[1]}")
        if len(given) > 1:
            raise InvalidRequestError(given[1], f"cannot go with {given[0]}")
        return given[0], as_tuple(getattr(self, given[0]))


class Document(Model):
    closed = True

    text: str


class RerankRequest(_Scoring):
    """The documents, best first, by how well they answer the query."""

    query: str
    documents: Annotated[
        str | Items[Annotated[str | Document, ByKind("must be a string, or an object with text")]],
        ByKind("must be a list"),
    ]
    top_n: Annotated[Integer, within(0)] = 0
    return_documents: bool = True

    def sides(self) -> list[tuple[str, tuple[str, ...]]]:
        if self.top_n < 0:
            raise InvalidRequestError("top_n", "must not be negative")
        given = [self.documents] if isinstance(self.documents, str) else self.documents
        texts = tuple(each if isinstance(each, str) else each.text for each in given)
        return [("query", (self.query,)), ("documents", texts)]


Fields = TypeVar("Fields", bound=_Scoring)


async def score(router: Router, body: Json, size: int, record: RequestRecord) -> Iterator[bytes]:
    fields, _, pooled = await _scored(ScoreRequest, router, body, size, record)
    data = ({"object": "score", "index": n, "score": each} for n, each in enumerate(pooled.values))
    return fields.reply(pooled, "score", router.name_of(fields.model), "data", data)


async def rerank(router: Router, body: Json, size: int, record: RequestRecord) -> Iterator[bytes]:
    fields, request, pooled = await _scored(RerankRequest, router, body, size, record)

    def result(index: int) -> Json:
        text = {"document": {"text": request.documents[index]}} if fields.return_documents else {}
        return {"index": index, "relevance_score": pooled.values[index], **text}

    results = map(result, best_first(pooled, fields.top_n))
    return fields.reply(pooled, "rerank", router.name_of(fields.model), "results", results)


def best_first(pooled: Pooled, top_n: int) -> list[int]:
    """Return the best documents' indices, or with 0 all. Equals keep their order."""
    order: list[int] = np.argsort(-pooled.values, kind="stable").tolist()
    return order[: top_n or None]


async def _scored(
    kind: type[Fields], router: Router, body: Mapping[str, Any], size: int, record: RequestRecord
) -> tuple[Fields, ScoringRequest, Pooled]:
    fields = await router.read(size, partial(kind.read, body))
    (first, queries), (second, documents) = fields.sides()
    as_text("chat_template_kwargs", fields.chat_template_kwargs)
    try:
        request = ScoringRequest(
            queries,
            documents,
            use_activation=fields.activates,
            instruction=fields.instruction,
            template_values=fields.chat_template_kwargs or {},
            max_tokens_per_query=fields.max_tokens_per_query,
            max_tokens_per_doc=fields.max_tokens_per_doc,
            **fields.common(),
        )
        return fields, request, await router.pooling.score(request, record)
    except InvalidRequestError as error:
        error.field = error.field.replace("queries", first).replace("documents", second)
        raise
