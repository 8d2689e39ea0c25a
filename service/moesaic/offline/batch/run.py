"""Runs a batch from its input to its output."""

import logging
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, closing
from functools import partial
from typing import NamedTuple, Protocol

from tqdm import tqdm

from moesaic.core.errors import MoesaicError
from moesaic.offline.batch.files import Output, open_input
from moesaic.offline.batch.identity import Identity
from moesaic.offline.batch.index import Index
from moesaic.offline.batch.lines import (
    Answer,
    Request,
    read_requests,
    refusal_line,
    result_line,
)
from moesaic.offline.batch.results import Earlier, Results
from moesaic.offline.window import open_window, weight_of

logger = logging.getLogger(__name__)

_LOGGED_ERRORS = 5
_LOG_PERIOD_S = 10  # of the progress, where there is no terminal
_LOGGED_BAR = "{n_fmt} of {total_fmt} lines, {rate_fmt}, {remaining} left{postfix}"


class Connection(NamedTuple):
    send: Callable[[str, bytes], Awaitable[Answer]]  # takes a route and a body
    room: int  # sequences to keep in flight


class Target(Protocol):
    """What answers the requests."""

    async def identity(self) -> Identity:
        """Return what tells its answers from another model's. This is called first."""

    def connect(self) -> AbstractAsyncContextManager[Connection]: ...


class Summary(NamedTuple):
    lines: int
    resumed: int
    failed: int


async def run_batch(source: str, output: Output, target: Target, earlier: Earlier) -> Summary:
    """Write one result for each line. No model is loaded until the files are known to be right."""
    with output, ExitStack() as files:
        bodies = files.enter_context(tempfile.TemporaryFile(dir=output.scratch))
        with open_input(source, output.scratch) as file:
            index = files.enter_context(closing(Index(read_requests(file), bodies)))
        if not index.lines:  # as after a failed export, which must not empty an output
            raise MoesaicError("The input is empty.")
        if not index.count_unanswered(sound=True):
            first = next(index.unanswered(sound=False))
            raise MoesaicError(
                "No line of the input is a request in OpenAI's batch format, which has one whole "
                f"JSON object on each line. In line {first.number}, {first.problem}."
            )
        model = await target.identity()
        results = Results(output, index, model, earlier)
        results.resume(files)
        left = index.count_unanswered(sound=True)
        resumed = index.lines - left - index.count_unanswered(sound=False)
        if resumed:
            logger.info("%d of %d lines have results from an earlier run.", resumed, index.lines)
        run = _Run(results, model)
        for request in index.unanswered(sound=False):
            run.note_failure(request, str(request.problem))
            results.add(request.number, refusal_line(request, model.tag(request.model)))
        if left:
            async with target.connect() as (send, room):
                with _progress(index.lines, index.lines - left) as bar:
                    async with open_window(room) as start:
                        for each in index.unanswered(sound=True):
                            weight = weight_of(each.sequences, len(each.body))
                            await start(partial(run.answer, each, send, bar), weight)
        results.finish()
        return Summary(index.lines, resumed, run.failed)


class _Run:
    def __init__(self, results: Results, model: Identity) -> None:
        self.failed = 0
        self._results, self._model = results, model

    async def answer(
        self, request: Request, send: Callable[[str, bytes], Awaitable[Answer]], bar: tqdm
    ) -> None:
        answer = await send(request.url, request.body)
        line = result_line(request, self._model.tag(request.model), answer)
        self._results.add(request.number, line)
        if answer.status != 200:
            self.note_failure(request, answer.body[:300].decode(errors="replace"))
            bar.set_postfix(failed=self.failed, refresh=False)
        bar.update()

    def note_failure(self, request: Request, why: str) -> None:
        self.failed += 1
        if self.failed <= _LOGGED_ERRORS:  # early, so that a wrong batch can be stopped
            logger.warning("Line %d has failed.", request.number, extra={"details": {"why": why}})


def _progress(lines: int, done: int) -> tqdm:
    bar = partial(tqdm, desc="Running batch", total=lines, initial=done, unit=" lines")
    if sys.stderr.isatty():
        return bar(dynamic_ncols=True, smoothing=0.05)
    return bar(file=_ToTheLog(), mininterval=_LOG_PERIOD_S, bar_format=_LOGGED_BAR)


class _ToTheLog:
    def write(self, text: str) -> None:
        if line := text.strip():
            logger.info("%s", line)
