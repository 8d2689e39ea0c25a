"""Takes a request from any API to a shard."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from moesaic.core.errors import InvalidRequestError, StartupError
from moesaic.core.sequence import SequenceRequest
from moesaic.core.settings import Settings
from moesaic.core.shard import ShardInfo, ShardKey
from moesaic.router.connection import ShardConnection
from moesaic.router.errors import RequestTooLargeError, UnknownModelError
from moesaic.router.exposition import render
from moesaic.router.generation import Generation
from moesaic.router.images.patching import Picture
from moesaic.router.images.reader import ImageReader
from moesaic.router.keys import ApiKeys
from moesaic.router.lanes import Lanes
from moesaic.router.metrics import Metrics, Record
from moesaic.router.output import ChoiceOutput
from moesaic.router.prefixes import routing_ids
from moesaic.router.prompts import Encoded, PromptEncoder, message_ends
from moesaic.router.request import (
    MAX_REQUEST_BYTES,
    MAX_REQUEST_BYTES_WITH_IMAGES,
    Chat,
    GenerationRequest,
    Prompt,
)
from moesaic.router.sampling import read_sampling_defaults
from moesaic.router.shard_pool import ShardPool
from moesaic.weights.vision_config import read_vision


class Router:
    """May be built on any thread. After that, use it on one event loop."""

    def __init__(self, settings: Settings, model_folder: Path, record: Record) -> None:
        self.model_name = settings.model_name
        self.metrics = Metrics(record, log_requests=settings.log_requests)
        self._gateway_model = self.model_name if settings.gateway_metrics else None
        self.keys = ApiKeys()
        self.lanes = Lanes()
        tower = None  # even one that is left out decides how chats are rendered
        with suppress(StartupError) if settings.language_model_only else nullcontext():
            tower = read_vision(model_folder)
        self._encoder = PromptEncoder.load(model_folder, tower)
        vision = settings.vision_to_run(tower)
        usual = MAX_REQUEST_BYTES_WITH_IMAGES if vision else MAX_REQUEST_BYTES
        self.max_request_bytes = (settings.max_request_mib or 0) * 2**20 or usual
        self._images = ImageReader(vision, settings, self.max_request_bytes) if vision else None
        self._no_images = "this model takes no images"
        if settings.language_model_only:
            self._no_images = "the server takes no images, since it has --language-model-only"
        self.vocabulary = self._encoder.vocabulary
        self._sampling_defaults = read_sampling_defaults(model_folder)
        self._shards = ShardPool(prefix_caching=settings.enable_prefix_caching)

    def add_shard(self, key: ShardKey, connection: ShardConnection) -> None:
        """The router now owns the connection. It drains any earlier one with this key."""
        self._shards.add(key, connection)

    def remove_shard(self, key: ShardKey) -> None:
        """Send it nothing new. Its open streams may finish. An unknown key is ignored."""
        self._shards.remove(key)

    async def close(self) -> None:
        """Close every connection. Open requests get an error."""
        await self._shards.close()
        self.lanes.close()
        if self._images is not None:
            self._images.close()

    @property
    def shard_keys(self) -> frozenset[ShardKey]:
        """The shards that take requests. One whose connection broke is no longer among them."""
        return frozenset(self._shards.accepting())

    @property
    def ready(self) -> bool:
        return bool(self._shards.accepting())

    @property
    def info(self) -> ShardInfo:
        """A shard's, with all the end-of-sequence ids. Raises UnavailableError without one."""
        info = self._shards.info
        return replace(info, eos_token_ids=tuple(sorted(self._eos_token_ids(info))))

    @property
    def context(self) -> int:
        """The most tokens in a sequence. Raises UnavailableError without a shard."""
        return self._shards.info.max_model_len

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise UnknownModelError(name, self.model_name)

    def check_size(self, request_bytes: int) -> None:
        if request_bytes > self.max_request_bytes:
            raise RequestTooLargeError(self.max_request_bytes)

    async def report_metrics(self) -> None:
        await self.metrics.report(key.group for key in self.shard_keys)

    async def render_metrics(self) -> bytes:
        """Cover the whole service. Raises UnavailableError if the ledger does not answer."""
        shards = await self._shards.fetch_stats()
        totals = await self.metrics.report(key.group for key in shards)
        traffic = list(self.metrics.of_all_routers(totals))
        # Expert load can be hundreds of series a shard, and streams must not wait for them.
        return await asyncio.to_thread(render, traffic, totals, shards, self._gateway_model)

    async def tokenize(
        self, prompts: Sequence[Prompt], context: int | None = None
    ) -> list[Encoded]:
        """Given a context, refuse the first prompt that does not fit it."""
        pairs = [(prompt, await self._read_images(prompt)) for prompt in prompts]
        return await self.lanes.tokenize(
            sum(map(_count_characters, prompts)),
            lambda: [self._encoder.encode(prompt, context, pictures) for prompt, pictures in pairs],
        )

    @asynccontextmanager
    async def generate(
        self, request: GenerationRequest, log: dict[str, Any]
    ) -> AsyncIterator[Generation]:
        """Start the request. Leaving the block, in any way, aborts what has not finished.

        `log` gets the fields for the request's line in the log.
        """
        arrived_at = time.monotonic()
        if request.stop and not self._encoder.has_tokenizer:
            raise InvalidRequestError("stop", "the model has no tokenizer; use stop_token_ids")
        prompts = await self.tokenize(request.prompts, self.context)
        # Nothing waits from here to the submit, so the shard cannot begin to drain in between.
        route = self._shards.pick([routing_ids(*prompt) for prompt in prompts], request.n)
        connection = route.connection
        id_ = secrets.token_hex(8)
        sequences = self._make_sequences(id_, request, prompts, connection.info)
        choices = [
            ChoiceOutput(index, sequence, request.stop, self.vocabulary)
            for index, sequence in enumerate(sequences)
        ]
        generation = Generation(id_, choices, connection, self.metrics, arrived_at)
        connection.submit(sequences, generation)
        try:
            route.mark_sent()
            self.metrics.prompt_tokens.inc(sum(len(prompt.ids) for prompt in prompts))
            yield generation
        finally:
            generation.abort()
            log.update(reply_id=id_, **asdict(generation.usage))

    async def _read_images(self, prompt: Prompt) -> list[Picture]:
        if not isinstance(prompt, Chat) or not (parts := prompt.images):
            return []
        if self._images is None:
            raise InvalidRequestError(parts[0].field, self._no_images)
        return await self._images.read(parts, self._shards.info)

    def _eos_token_ids(self, info: ShardInfo) -> frozenset[int]:
        return self._encoder.eos_token_ids.union(info.eos_token_ids)

    def _make_sequences(
        self,
        id_: str,
        request: GenerationRequest,
        prompts: Sequence[Encoded],
        info: ShardInfo,
    ) -> list[SequenceRequest]:
        stop_token_ids = request.stop_token_ids
        if not all(0 <= token_id < info.vocab_size for token_id in stop_token_ids):
            raise InvalidRequestError("stop_token_ids", f"must be from 0 to {info.vocab_size - 1}")
        if not request.ignore_eos:
            stop_token_ids |= self._eos_token_ids(info)
        sequences: list[SequenceRequest] = []
        for prompt, (prompt_ids, images) in zip(request.prompts, prompts, strict=True):
            chat = isinstance(prompt, Chat)
            boundaries = message_ends(prompt_ids, self._eos_token_ids(info)) if chat else ()
            max_tokens = request.max_tokens
            if max_tokens is None:
                room = info.max_model_len - len(prompt_ids)
                max_tokens = min(room, request.default_max_tokens or room)
            sampling = request.sampling.complete(self._sampling_defaults)
            for choice in range(request.n):
                sequence_id = f"{id_}-{len(sequences)}"
                sequences.append(
                    SequenceRequest(
                        sequence_id,
                        prompt_ids,
                        max_tokens,
                        sampling,
                        choice,
                        stop_token_ids,
                        boundaries,
                        images,
                    )
                )
            sequences[-1].check(info.vocab_size, info.max_model_len)
        return sequences


def _count_characters(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        values = sum(len(name) + len(str(value)) for name, value in prompt.template_values.items())
        return values + sum(
            len(text)
            for message in prompt.messages
            for text in (message.role, message.name, *message.parts)
            if isinstance(text, str)
        )
    return len(prompt) if isinstance(prompt, str) else 0
