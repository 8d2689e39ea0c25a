"""Runs one call of `embed`, `classify` or `score`, in requests of many inputs each."""

import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from moesaic.core.errors import InvalidRequestError
from moesaic.llm.inputs import InputError, blaming, prompt_bytes, read_prompt
from moesaic.llm.progress import Advance
from moesaic.llm.values import plain
from moesaic.offline.service import LocalService
from moesaic.offline.window import open_window
from moesaic.router.api.field_types import Integer
from moesaic.router.api.pooling import PoolingBody
from moesaic.router.metrics.record import RequestRecord
from moesaic.router.pooling import Pooled, Pooling
from moesaic.router.request.pooling_request import EmbeddingRequest, ScoringRequest
from moesaic.text.json_values import require_unicode

T = TypeVar("T")

_BATCH_INPUTS, _BATCH_BYTES = 128, 2**16
_LEAST_WEIGHT = 16  # of a batch of a few long inputs
_OF_AN_INPUT = re.compile(r"(input|queries|documents)\[(\d+)\]")


@dataclass(kw_only=True)
class PoolingParams:
    dimensions: int | None = None
    use_activation: bool | None = None  # normalises an embedding, or turns logits into scores
    normalize: bool | None = None  # its older name
    truncate_prompt_tokens: int | None = None  # -1 is the context
    prompt_name: str | None = None  # one of the checkpoint's prompts, such as "query"


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ClassificationOutput:
    probs: list[float]


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    finished: bool = True


class Options(PoolingBody):
    closed = True

    dimensions: Integer | None = None
    add_special_tokens: bool = True


class Item(NamedTuple):
    id: str
    given: Any  # a prompt, or a query and a document
    options: Options  # many share one


class Task(NamedTuple, Generic[T]):
    as_bytes: Callable[[Any], bytes]  # which also checks an input
    pool: Callable[[Pooling, Sequence[Any], Options], Awaitable[Pooled]]
    wrap: Callable[[Any], T]


def read_options(params: PoolingParams | None, tokenization: Mapping[str, Any]) -> Options:
    if not isinstance(params, PoolingParams | None):
        raise InputError("pooling_params: must be moesaic.PoolingParams")
    with blaming():
        given = plain("pooling_params", params or {})
        given |= {
            name: x
            for name, x in plain("tokenization_kwargs", tokenization).items()
            if x is not None
        }
        return Options.read(given)


def read_single(given: Any) -> str | tuple[int, ...]:
    prompt, _, fields, cache_salt = read_prompt(given)
    if fields or cache_salt or not isinstance(prompt, str | tuple):
        raise InvalidRequestError("prompt", "must be only a text or token ids")
    return prompt


def _single_bytes(given: Any) -> bytes:
    if isinstance(given, Mapping):
        read_single(given)  # so that a bad one is found before any has run
    return prompt_bytes(given)


def _pair_bytes(given: tuple[Any, Any]) -> bytes:
    for name, text in zip(("query", "document"), given, strict=True):
        if not isinstance(text, str):
            raise InvalidRequestError(name, "must be a string")
        require_unicode(name, text)
    return "".join(given).encode()


def _singles(prompts: Sequence[Any], options: Options) -> EmbeddingRequest:
    return EmbeddingRequest(
        tuple(map(read_single, prompts)),
        options.dimensions,
        options.activates,
        add_special_tokens=options.add_special_tokens,
        **options.common(),
    )


async def _embed(pooling: Pooling, prompts: Sequence[Any], options: Options) -> Pooled:
    return await pooling.embed(_singles(prompts, options), RequestRecord("python", None, 200))


async def _classify(pooling: Pooling, prompts: Sequence[Any], options: Options) -> Pooled:
    return await pooling.classify(_singles(prompts, options), RequestRecord("python", None, 200))


async def _score(pooling: Pooling, pairs: Sequence[Any], options: Options) -> Pooled:
    queries, documents = zip(*pairs, strict=True)
    queries = queries[:1] if len(set(queries)) == 1 else queries
    request = ScoringRequest(queries, documents, options.activates, **options.common())
    return await pooling.score(request, RequestRecord("python", None, 200))


EMBED = Task(_single_bytes, _embed, EmbeddingOutput)
CLASSIFY = Task(_single_bytes, _classify, ClassificationOutput)
SCORE = Task(_pair_bytes, _score, ScoringOutput)


class PoolingCall(Generic[T]):
    def __init__(self, service: LocalService, items: Sequence[Item], task: Task[T]) -> None:
        self._service, self._items = service, items
        self._as_bytes, self._pool, self._wrap = task
        self.outputs: dict[int, PoolingRequestOutput[T]] = {}

    async def run(self, order: Sequence[int], advance: Advance) -> None:
        # More than for generating, since an input leaves within a step.
        async with open_window(4 * self._service.room) as start:
            for batch in self._batches(order):
                await start(partial(self._answer, batch, advance), max(len(batch), _LEAST_WEIGHT))

    def _batches(self, order: Sequence[int]) -> Iterator[list[int]]:
        batch, size, items = list[int](), 0, self._items
        for index in order:
            is_full = len(batch) == _BATCH_INPUTS or size > _BATCH_BYTES
            if batch and (is_full or items[index].options is not items[batch[0]].options):
                yield batch
                batch, size = [], 0
            batch.append(index)
            size += len(self._as_bytes(items[index].given))
        if batch:
            yield batch

    async def _answer(self, batch: list[int], advance: Advance) -> None:
        service, items = self._service, [self._items[index] for index in batch]
        try:
            given = [item.given for item in items]
            pool = partial(self._pool, service.router.pooling, given, items[0].options)
            pooled = await service.run(pool)
        except InvalidRequestError as error:
            if found := _OF_AN_INPUT.match(error.field):
                raise InputError(f"{found[1]}: {error.problem}", batch[int(found[2])]) from None
            raise InputError(str(error)) from None
        documents = pooled.prompt_ids[-len(batch) :]  # an embedding model's queries come first
        for index, item, values, ids in zip(
            batch, items, pooled.values.tolist(), documents, strict=True
        ):
            self.outputs[index] = PoolingRequestOutput(item.id, self._wrap(values), list(ids))
        advance(len(batch), pooled.usage.prompt_tokens, 0)
