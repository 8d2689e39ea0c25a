"""Takes a request for embeddings or scores from any API to the shards."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesaic.checkpoint.config import config_for
from moesaic.checkpoint.pooling import label_names
from moesaic.core.errors import InvalidRequestError, UnavailableError
from moesaic.core.settings import Settings
from moesaic.router.control.adapters import ServedAdapters
from moesaic.router.control.plane import ControlPlane
from moesaic.router.dispatch.admission import Admission
from moesaic.router.dispatch.assignment import RetryPolicy
from moesaic.router.dispatch.shard_pool import ShardPool
from moesaic.router.errors import DeadlineError
from moesaic.router.metrics.counters import Metrics
from moesaic.router.metrics.record import RequestRecord, Usage
from moesaic.router.reply.vectors import Vectors
from moesaic.router.request.executors import Executors
from moesaic.router.request.generation_request import GenerationRequest, Prompt
from moesaic.router.request.intake import Intake
from moesaic.router.request.pooling_inputs import PoolingEncoder, PoolingInput
from moesaic.router.request.pooling_request import EmbeddingRequest, ScoringRequest
from moesaic.router.request.prompts import Encoded
from moesaic.text.chats import Chat
from moesaic.text.pooling_texts import no_room

Floats = NDArray[np.float32]

# For admission. An input leaves within a step, so a queue of them is far shorter than of chats.
INPUTS_A_SEQUENCE = 32
_MOST_RUNS = 3  # of a request. Vectors from before and after an update cannot be compared.


@dataclass(frozen=True, slots=True)
class Pooled:
    """A request's result."""

    id: str
    values: Floats  # a row for each input, or a score for each document
    prompt_ids: Sequence[Sequence[int]]  # of each input that ran
    usage: Usage
    weight_version: str | None  # if the server's can change


class RouterParts(NamedTuple):
    """What pooling shares with the rest of its router."""

    shards: ShardPool
    admission: Admission
    retries: RetryPolicy
    intake: Intake
    executors: Executors
    metrics: Metrics
    control: ControlPlane
    adapters: ServedAdapters
    adapter_for: Callable[[str], str]
    names_weights: bool


class Pooling:
    """A router's embeddings, classes and scores. Shards pool, and this finishes their vectors."""

    def __init__(self, settings: Settings, folder: Path, parts: RouterParts) -> None:
        spec = config_for(settings, folder).pooling
        assert spec is not None
        self.spec, self._parts = spec, parts
        self.labels = label_names(settings, folder)
        self._encoder = PoolingEncoder(spec, settings, folder)

    async def embed(self, request: EmbeddingRequest, record: RequestRecord) -> Pooled:
        if self.spec.classifies:
            raise InvalidRequestError(
                "model", "gives scores, not embeddings; use /v1/score, /v1/rerank or /classify"
            )
        size = self._dimensions(request.dimensions)
        normalizes = self.spec.activates if request.normalize is None else request.normalize

        def finish(values: Floats) -> Floats:
            kept = np.ascontiguousarray(values[:, :size])
            return _normalized(kept) if normalizes else kept

        encode = partial(self._singles, request)
        return await self._run(len(request.inputs), encode, finish, request, record)

    async def classify(self, request: EmbeddingRequest, record: RequestRecord) -> Pooled:
        if not self.spec.classifies:
            raise InvalidRequestError("model", "has no classifier's head; use /v1/embeddings")
        encode = partial(self._singles, request)
        finish = partial(self._scores, activates=request.normalize)
        return await self._run(len(request.inputs), encode, finish, request, record)

    async def score(self, request: ScoringRequest, record: RequestRecord) -> Pooled:
        """A classifier reads each pair together. Another model's score is a cosine."""
        spec, queries = self.spec, len(request.queries)
        if spec.classifies and spec.size > 1:
            raise InvalidRequestError(
                "model", f"has {spec.size} labels, and a score needs one; use /classify"
            )

        async def encode() -> list[PoolingInput]:
            work = self._encoder.pairs if spec.classifies else self._encoder.apart
            each_query = len(request.documents) // queries if spec.classifies else 1
            size = each_query * sum(map(len, request.queries)) + sum(map(len, request.documents))
            size += len(request.documents) * (32 + len(request.instruction or ""))
            return await self._parts.executors.tokenize(
                size, partial(work, request, self._parts.shards.info)
            )

        def finish(values: Floats) -> Floats:
            if spec.classifies:
                return self._scores(values, activates=request.use_activation)[:, 0]
            units = _normalized(values[:, : spec.dimensions])
            cosines: Floats = (units[:queries] * units[queries:]).sum(1)
            return cosines

        return await self._run(len(request.documents), encode, finish, request, record)

    async def _run(
        self,
        count: int,
        encode: Callable[[], Awaitable[list[PoolingInput]]],
        finish: Callable[[Floats], Floats],
        request: EmbeddingRequest | ScoringRequest,
        record: RequestRecord,
    ) -> Pooled:
        parts, vectors, handling = self._parts, None, request.handling
        adapter = parts.adapter_for(request.model)
        record.request_id = handling.request_id
        with parts.admission.admit(-(-count // INPUTS_A_SEQUENCE), urgent=handling.priority < 0):
            try:
                async with asyncio.timeout(handling.timeout):
                    inputs = await encode()
                    for _ in range(_MOST_RUNS):
                        weights, digest = parts.control.weights, parts.adapters.digest_of(adapter)
                        vectors = Vectors(inputs, self.spec.size, parts.metrics, adapter)
                        values = await vectors.compute(parts.shards, parts.retries, handling)
                        # A shard tells of a change before any result that it affects.
                        replaced = parts.adapters.digest_of(adapter) not in (digest, None)
                        if parts.control.weights == weights and not replaced:
                            break
                    else:
                        raise UnavailableError("The weights kept changing. Send fewer inputs.")
            except TimeoutError:
                raise DeadlineError(handling.timeout or 0) from None
            finally:
                if vectors is not None and (run := vectors.run):
                    record.run = run
                    parts.metrics.count_run(run, time.monotonic() - record.began)
            values = await parts.executors.read(values.size // 8, lambda: finish(_finite(values)))
        version = weights.version if parts.names_weights else None
        return Pooled(vectors.id, values, [each.ids for each in inputs], vectors.usage, version)

    async def _singles(self, request: EmbeddingRequest) -> list[PoolingInput]:
        inputs = [await self._with_ids(each, request) for each in request.inputs]
        size = sum(8 + len(each if isinstance(each, str) else each.ids) for each in inputs)
        work = partial(self._encoder.singles, request, inputs, self._parts.shards.info)
        return await self._parts.executors.tokenize(size, work)

    async def _with_ids(self, prompt: Prompt, request: EmbeddingRequest) -> str | Encoded:
        if not isinstance(prompt, Chat):
            return prompt if isinstance(prompt, str) else Encoded(prompt)
        context = self._parts.shards.info.max_model_len
        before, after = self._encoder.around_chats(request)
        keep, added = request.truncation.within(context), len(before) + len(after)
        if keep is not None and keep <= added:
            raise no_room(keep)
        as_prompt = GenerationRequest((prompt,), truncate_prompt_tokens=keep and keep - added)
        # It needs no room for output. The caller refuses one that is a little too long.
        [encoded] = await self._parts.intake.encode(as_prompt, 2 * context, None)
        if not added:
            return encoded
        images = tuple(each._replace(start=each.start + len(before)) for each in encoded.images)
        return Encoded([*before, *encoded.ids, *after], images)

    def _dimensions(self, asked: int | None) -> int:
        spec = self.spec
        if asked is None:
            return spec.dimensions or spec.size
        if spec.allowed_dimensions and asked not in spec.allowed_dimensions:
            allowed = ", ".join(map(str, spec.allowed_dimensions))
            raise InvalidRequestError("dimensions", f"must be one of {allowed}, got {asked}")
        if not 1 <= asked <= spec.size:
            raise InvalidRequestError("dimensions", f"must be from 1 to {spec.size}, got {asked}")
        return asked

    def _scores(self, logits: Floats, activates: bool | None) -> Floats:
        spec = self.spec if activates is None else replace(self.spec, activates=activates)
        scores: Floats = (logits - spec.logit_mean) / np.float32(spec.logit_sigma)
        if spec.activates and spec.activation == "Sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        elif spec.activates and spec.activation == "Softmax":
            scores = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        return scores


def _normalized(values: Floats) -> Floats:
    """In place, since a large request's rows take hundreds of megabytes."""
    lengths = np.sqrt(np.einsum("ij,ij->i", values, values))
    values /= np.maximum(lengths, 1e-12)[:, None]
    return values


def _finite(values: Floats) -> Floats:
    """A vector with a NaN would spoil a client's index unseen."""
    if not (finite := np.isfinite(values).all(1)).all():
        raise InvalidRequestError(
            "input",
            f"the model's result for number {finite.argmin()} is not finite. If it overflows "
            "in float16, the server needs --dtype bfloat16",
        )
    return values
