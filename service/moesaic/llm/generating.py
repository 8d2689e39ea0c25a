"""Runs one call of `generate` or `chat`."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from moesaic.llm.inputs import Input, blaming
from moesaic.llm.outputs import CompletionOutput, OutputWriter, RequestOutput
from moesaic.llm.progress import Advance
from moesaic.offline.service import LocalService
from moesaic.offline.window import open_window, weight_of
from moesaic.router.metrics.record import RequestRecord
from moesaic.router.request.generation_request import MAX_CHOICES, GenerationRequest, Handling
from moesaic.router.router import Prepared
from moesaic.text.chats import Chat

_CHECKERS = 4  # long prompts are tokenised on threads
_TURN_S = 0.002  # for which they may hold the event loop


class Asked(NamedTuple):
    """One prompt of a call, not yet read."""

    id: str
    given: Any
    request: GenerationRequest  # but for its prompt. Many share one.
    n: int
    detokenize: bool
    seed: int | None
    priority: int
    model: str = ""  # or an adapter's name


class _Checked(NamedTuple):
    position: int
    text: str | None
    prepared: Prepared | None  # images are read again in their turn, since all might not fit


class GenerateCall:
    """Checks all prompts at full speed while the first ones run, so a bad one wastes little."""

    def __init__(
        self, service: LocalService, asked: Sequence[Asked], read: Callable[[Any], Input]
    ) -> None:
        self._service, self._asked, self._read = service, asked, read
        self._checked: asyncio.Queue[_Checked] = asyncio.Queue()
        self.outputs: dict[int, RequestOutput] = {}

    async def run(self, order: Sequence[int], advance: Advance) -> None:
        router, unchecked = self._service.router, iter(order)
        await self._service.until_ready()
        self._writer = OutputWriter(router.vocabulary, router.info.eos_token_ids)
        async with open_window(self._service.room) as start:
            for _ in range(_CHECKERS):
                await start(partial(self._check, unchecked), 0)
            for _ in order:
                checked = await self._checked.get()
                n = self._asked[checked.position].n
                for first in range(0, n, MAX_CHOICES):
                    weight = weight_of(
                        min(n - first, MAX_CHOICES), 0 if checked.prepared else 2**18
                    )
                    await start(partial(self._answer, checked, first, advance), weight)

    async def _check(self, unchecked: Iterator[int]) -> None:
        service, turn_ends = self._service, 0.0
        for index in unchecked:
            with blaming(index):
                request, text = self._request(index)
                prepared = await service.run(partial(service.router.check, request))
            has_images = bool(prepared.prompts[0].images)
            self._checked.put_nowait(_Checked(index, text, None if has_images else prepared))
            if time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + _TURN_S

    def _request(self, index: int) -> tuple[GenerationRequest, str | None]:
        asked = self._asked[index]
        prompt, text, fields, cache_salt = self._read(asked.given)
        if asked.seed is not None:
            fields["sampling"] = replace(asked.request.sampling, seed=asked.seed)
        if asked.priority or cache_salt:
            fields["handling"] = Handling(asked.priority, cache_salt=cache_salt)
        return replace(asked.request, prompts=(prompt,), model=asked.model, **fields), text

    async def _answer(self, checked: _Checked, first: int, advance: Advance) -> None:
        """Run the prompt's choices from `first` on, as many as a request may have."""
        with blaming(checked.position):
            output, choices = await self._service.run(partial(self._generate, checked, first))
        output = self.outputs.setdefault(checked.position, output)
        output.outputs = sorted(output.outputs + choices, key=lambda choice: choice.index)
        output.finished = len(output.outputs) == self._asked[checked.position].n
        read = 0 if first else len(output.prompt_token_ids)
        advance(len(choices), read, sum(len(choice.token_ids) for choice in choices))

    async def _generate(
        self, checked: _Checked, first: int
    ) -> tuple[RequestOutput, list[CompletionOutput]]:
        router, asked = self._service.router, self._asked[checked.position]
        prepared = checked.prepared or await router.check(self._request(checked.position)[0])
        if first:
            prepared = prepared._replace(request=_later_choices(prepared.request, first, asked.n))
        request, record = prepared.request, RequestRecord("python", None, 200)
        async with router.generate(request, record, prepared) as generation:
            deltas = await generation.whole()
        writer, detokenize = self._writer, asked.detokenize
        is_chat = isinstance(request.prompts[0], Chat)
        return (
            writer.request(
                asked.id, checked.text, generation, is_chat=is_chat, detokenize=detokenize
            ),
            [writer.choice(first, generation, delta, detokenize=detokenize) for delta in deltas],
        )


def _later_choices(request: GenerationRequest, first: int, n: int) -> GenerationRequest:
    sampling = request.sampling
    if sampling.seed is not None:  # or they would repeat the first choices
        sampling = replace(sampling, seed=random.Random(f"{sampling.seed} {first}").getrandbits(63))
    return replace(request, n=min(n - first, MAX_CHOICES), sampling=sampling)
