"""Takes a request from any API to a shard."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import starmap
from pathlib import Path
from typing import NamedTuple, TypeVar

from moesaic.checkpoint.files import read_text_files
from moesaic.checkpoint.pooling import pools
from moesaic.core.adapters import salted
from moesaic.core.errors import InvalidRequestError, UnavailableError
from moesaic.core.sequence import SequenceRequest, TokenRules, require_token_ids
from moesaic.core.settings import Settings
from moesaic.core.shard import ShardInfo, ShardKey, ShardStats
from moesaic.router.api.keys import ApiKeys
from moesaic.router.api.uploads import Uploads
from moesaic.router.control.adapters import ServedAdapters
from moesaic.router.control.plane import ControlPlane
from moesaic.router.dispatch.admission import Admission, Ticket
from moesaic.router.dispatch.assignment import Assignment, RetryPolicy
from moesaic.router.dispatch.connection import ShardConnection
from moesaic.router.dispatch.shard_pool import ShardPool
from moesaic.router.errors import DeadlineError, RequestTooLargeError, UnknownModelError
from moesaic.router.metrics.counters import Metrics, Record
from moesaic.router.metrics.exposition import render
from moesaic.router.metrics.record import RequestRecord
from moesaic.router.metrics.request_log import RequestLog
from moesaic.router.pooling import Pooling, RouterParts
from moesaic.router.reply.generation import Generation
from moesaic.router.reply.output import ChoiceOutput, Delta
from moesaic.router.request.executors import Executors
from moesaic.router.request.generation_config import GenerationConfig
from moesaic.router.request.generation_request import (
    Constraint,
    GenerationRequest,
    Handling,
    Prompt,
)
from moesaic.router.request.grammars import Grammars
from moesaic.router.request.intake import Intake
from moesaic.router.request.prompts import Encoded
from moesaic.router.request.sequences import make_sequences
from moesaic.text.chats import Chat
from moesaic.text.grammar.trial import GrammarTrials

T = TypeVar("T")

MAX_TOKENIZED = 2**20  # or the context, if that is longer


class Prepared(NamedTuple):
    """A request with all the work done that needs no shard."""

    request: GenerationRequest
    prompts: list[Encoded]
    grammar: str
    rules: TokenRules | None


class Router:
    """What every API calls to admit a request, encode it and run it on a shard.

    It may be built on any thread. After that, use it on one event loop.
    """

    def __init__(
        self,
        settings: Settings,
        model_folder: Path,
        record: Record,
        *,
        local: bool = False,
        private: bool = False,
    ) -> None:
        self.settings = settings
        self.model_files = read_text_files(model_folder)  # since the folder may change later
        self.model_name = settings.model_name
        self.metrics = Metrics(record, like_vllm=settings.gateway_metrics)
        self.request_log = RequestLog(settings, self.metrics)
        self._gateway_model = self.model_name if settings.gateway_metrics else None
        self.keys = ApiKeys(private=private)
        self.executors = Executors()
        self._shards = ShardPool(
            prefix_caching=settings.enable_prefix_caching,
            prefill_threshold=settings.prefill_threshold,
        )
        self.control = ControlPlane(self._shards)
        self.adapters = ServedAdapters(settings, self.control)
        self._intake = Intake(settings, model_folder, self.executors, self._shards)
        self._encoder, self.max_request_bytes = self._intake.encoder, self._intake.max_request_bytes
        self.uploads = Uploads(self.max_request_bytes)
        self.vocabulary = self._encoder.vocabulary
        self._trials = GrammarTrials(model_folder)
        self._grammars = Grammars(
            self._encoder.layout, self._encoder.tag_ids, self._trials.problem_with
        )
        self.generation_config = GenerationConfig.read(settings, model_folder)
        self.sampling_defaults = self.generation_config.sampling
        self.admission = Admission(self._shards, settings.max_queued_seqs, settings.routers)
        self._retries = RetryPolicy(settings.max_retries, settings.recovery_timeout, not local)
        parts = RouterParts(
            self._shards,
            self.admission,
            self._retries,
            self._intake,
            self.executors,
            self.metrics,
            self.control,
            self.adapters,
            self.adapter_for,
            self.keys.has_admin,
        )
        self.pools = pools(settings, model_folder)
        self._pooling = Pooling(settings, model_folder, parts) if self.pools else None

    def add_shard(self, key: ShardKey, connection: ShardConnection) -> None:
        """Take over a connection to a shard, and drain any earlier one with this key."""
        self._shards.add(key, connection)
        self.control.follow(connection)

    def remove_shard(self, key: ShardKey) -> None:
        """Send a shard nothing new. Its open streams may finish. An unknown key is ignored."""
        self._shards.remove(key)

    async def close(self) -> None:
        """Close every connection. Open requests get an error."""
        await self._shards.close()
        await self.control.close()
        self.executors.close()
        self._trials.close()
        self._intake.close()

    @property
    def shard_keys(self) -> frozenset[ShardKey]:
        """The shards that take requests. One whose connection broke is no longer among them."""
        return frozenset(self._shards.accepting())

    @property
    def connected_shards(self) -> frozenset[ShardKey]:
        """Those, and the shards that have yet to reach the server's state."""
        return frozenset(self._shards.connected())

    @property
    def shard_infos(self) -> dict[ShardKey, ShardInfo]:
        return {key: shard.info for key, shard in self._shards.accepting().items()}

    @property
    def ready(self) -> bool:
        return bool(self._shards.accepting())

    @property
    def info(self) -> ShardInfo:
        """A shard's info, with all end-of-sequence ids. Raises UnavailableError without one."""
        return _with_ends(self._shards.info, self._encoder.eos_token_ids)

    @property
    def context(self) -> int:
        """The most tokens in a sequence. Raises UnavailableError without a shard."""
        return self._shards.info.max_model_len

    @property
    def pooling(self) -> Pooling:
        """What gives embeddings and scores. Raises InvalidRequestError if the model generates."""
        if self._pooling is None:
            raise InvalidRequestError(
                "model", "generates text; embeddings and scores need a server with --runner pooling"
            )
        return self._pooling

    def check_model(self, name: str | None) -> None:
        self.adapter_for(name)

    def adapter_for(self, name: str | None) -> str:
        """Return a request's `model` if it is an adapter, or nothing if it is the model itself."""
        if not name or name in self.settings.model_names:
            return ""
        if name not in self.adapters:
            raise UnknownModelError(name, [*self.settings.model_names, *self.adapters.all()][:20])
        return name

    def name_of(self, model: str | None) -> str:
        """Return what a reply calls the `model` of a request that has run."""
        return model if model and model not in self.settings.model_names else self.model_name

    def check_size(self, request_bytes: int) -> None:
        if request_bytes > self.max_request_bytes:
            raise RequestTooLargeError(self.max_request_bytes)

    async def report_metrics(self) -> None:
        await self.metrics.report(key.group for key in self.shard_keys)

    async def flush(self) -> None:
        """Send the last counts and traces, before the process ends."""
        with suppress(UnavailableError):
            await self.report_metrics()
        await asyncio.to_thread(self.request_log.flush)

    async def render_metrics(self) -> bytes:
        """Render the whole service's metrics. Raises UnavailableError without the ledger."""
        shards = await self._shards.fetch_stats()
        totals = await self.metrics.report(key.group for key in shards)
        traffic = list(self.metrics.of_all_routers(totals))
        # Expert load can be hundreds of series a shard, and streams must not wait for them.
        roles = {key: info.role for key, info in self.shard_infos.items() if info.role}
        return await asyncio.to_thread(render, traffic, totals, shards, self._gateway_model, roles)

    async def fetch_stats(self) -> dict[ShardKey, ShardStats]:
        return await self._shards.fetch_stats()

    async def read(self, size: int, work: Callable[[], T]) -> T:
        """Parse a request of this many bytes, unless there is no room even for an urgent one."""
        self.check_size(size)
        with self.admission.admit(1, urgent=True):
            return await self.executors.read(size, work)

    async def write(
        self, generation: Generation, deltas: Sequence[Delta], work: Callable[[], T]
    ) -> T:
        """Encode a reply. Logprobs, echoed prompts and routed experts can make it big."""
        size = 32 * sum(len(token.top) for delta in deltas for token in delta.scored_tokens)
        ended = (generation.choices[each.choice_index] for each in deltas if each.finish_reason)
        size += sum(len(choice.routed_records) for choice in ended)
        for delta in deltas if generation.returns_prompt else ():
            choice = generation.choices[delta.choice_index]
            if len(delta.token_ids) == len(choice.token_ids):  # its first
                scorer = generation.choices[choice.index - choice.request.choice].request
                size += 32 * len(scorer.prompt_ids) * (1 + (scorer.prompt_logprobs or 0))
        return await self.executors.read(size, work)

    async def tokenize(
        self,
        prompt: Prompt,
        *,
        add_special_tokens: bool = True,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        constraint: Constraint | None = None,
        cache_salt: str | None = None,
    ) -> Encoded:
        """Encode a prompt for a client that counts tokens, so it may exceed the context.

        The text is remembered only for a route that takes a `cache_salt`.
        """
        salt = None if cache_salt is None else Handling(cache_salt=cache_salt).salt
        request = GenerationRequest(
            (prompt,),
            add_special_tokens=add_special_tokens,
            min_pixels=min_pixels,
            max_pixels=max_pixels,
            constraint=constraint,
        )
        with self.admission.admit(1, urgent=False):
            most = max(MAX_TOKENIZED, self.context if self.ready else 0)
            [encoded] = await self._intake.encode(request, most, salt)
            return encoded

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        if not self._encoder.has_tokenizer:
            raise InvalidRequestError("tokens", "the model has no tokenizer")
        if len(token_ids) > (most := max(MAX_TOKENIZED, self.context)):
            raise InvalidRequestError("tokens", f"may be at most {most}")
        require_token_ids("tokens", token_ids, self.info.vocab_size)
        with self.admission.admit(1, urgent=False):
            decode = partial(self.vocabulary.decode, token_ids)
            return await self.executors.tokenize(len(token_ids), decode)

    async def check(self, request: GenerationRequest) -> Prepared:
        """Raise what `generate` would for a bad request, long before its turn."""
        prepared = await self._prepare(request)
        make_sequences("", *prepared, self.info, self.sampling_defaults)
        return prepared

    @asynccontextmanager
    async def generate(
        self, request: GenerationRequest, record: RequestRecord, prepared: Prepared | None = None
    ) -> AsyncIterator[Generation]:
        """Start the request. Leaving the block, in any way, aborts what has not finished."""
        if self.pools:
            raise InvalidRequestError(
                "model", "gives embeddings or scores, and no text; use /v1/embeddings or /v1/rerank"
            )
        handling, loop = request.handling, asyncio.get_running_loop()
        record.request_id = handling.request_id
        deadline = handling.timeout and loop.time() + handling.timeout
        with self.admission.admit(request.sequences, urgent=handling.priority < 0) as ticket:
            try:
                async with asyncio.timeout_at(deadline) if deadline else nullcontext():
                    generation = await self._start(request, ticket, prepared)
            except TimeoutError:
                raise DeadlineError(handling.timeout or 0) from None
            timer = None
            if deadline and handling.timeout:
                timer = loop.call_at(deadline, generation.on_error, DeadlineError(handling.timeout))
            try:
                yield generation
            finally:
                if timer is not None:
                    timer.cancel()
                generation.abort()
                record.run = generation.run
                self.metrics.count_run(record.run, time.monotonic() - record.began)

    async def _prepare(self, request: GenerationRequest) -> Prepared:
        request = self.generation_config.limit(request)
        if not self._encoder.has_tokenizer and (request.text.stop or request.constraint):
            field = request.constraint.field if request.constraint else "stop"
            raise InvalidRequestError(field, "cannot work, as the model has no tokenizer")
        prompts = await self._intake.encode(request, self.context, request.handling.salt)
        chat = request.prompts[0] if isinstance(request.prompts[0], Chat) else None
        thinking, grammar = prompts[0].thinking, ""
        if self._grammars.is_needed(request.constraint, chat):
            build = partial(self._grammars.build, request.constraint, chat, thinking)
            grammar = await self.executors.compile(build)
        rules = await self._intake.token_rules(request, thinking)
        return Prepared(request, prompts, grammar, rules)

    async def _start(
        self, request: GenerationRequest, ticket: Ticket, prepared: Prepared | None
    ) -> Generation:
        arrived_at, salt = time.monotonic(), request.handling.salt
        request, prompts, grammar, rules = prepared or await self._prepare(request)
        adapter = self.adapter_for(request.model)
        first, thinking, layout = request.prompts[0], prompts[0].thinking, self._encoder.layout
        chat = first if isinstance(first, Chat) and request.text.parses else None
        # Nothing waits from here to the submit, so the shard cannot begin to drain in between.
        contents = [(prompt.ids, prompt.images) for prompt in prompts]
        route = self._shards.pick(contents, request.n, salted(salt, adapter))
        id_ = secrets.token_hex(8)
        info = _with_ends(route.connection.info, self._encoder.eos_token_ids)
        sequences = make_sequences(
            id_, request, prompts, grammar, rules, info, self.sampling_defaults, adapter
        )

        def output(index: int, sequence: SequenceRequest) -> ChoiceOutput:
            parser = layout.parser(chat, thinking, self._encoder.tag_ids) if chat else None
            only_prompt = request.wants_only_prompt
            return ChoiceOutput(
                index,
                sequence,
                request.text,
                self.vocabulary,
                parser,
                only_prompt=only_prompt,
                routed=info.routed,
            )

        choices = list(starmap(output, enumerate(sequences)))
        assign = partial(Assignment, self._shards, self._retries, route)
        generation = Generation(
            id_,
            choices,
            assign,
            ticket,
            self.metrics,
            arrived_at,
            request,
            names_weights=self.keys.has_admin,
        )
        generation.start()
        self.metrics.prompt_tokens.inc(sum(len(prompt.ids) for prompt in prompts))
        return generation


@lru_cache(maxsize=16)
def _with_ends(info: ShardInfo, tokenizers: frozenset[int]) -> ShardInfo:
    return replace(info, eos_token_ids=tuple(sorted(tokenizers.union(info.eos_token_ids))))
