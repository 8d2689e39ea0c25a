"""What a router counts, and how that reaches the ledger."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import Metric
from prometheus_client.samples import Sample

from moesaic.core.errors import InvalidRequestError, UnavailableError
from moesaic.router.errors import DeadlineError, OverloadedError
from moesaic.router.ledger import Report, Series, Totals

logger = logging.getLogger(__name__)

Record = Callable[[Report], Awaitable[Totals]]

_APIS = ("http", "grpc")
_FAILURES = (
    ("invalid", InvalidRequestError),
    ("overloaded", OverloadedError),
    ("unavailable", UnavailableError),
    ("timeout", DeadlineError),
    ("cancelled", asyncio.CancelledError | GeneratorExit),
)
_OUTCOMES = ("ok", *(name for name, _ in _FAILURES), "error")
_FIRST_TOKEN_BUCKETS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 120)
_INTER_TOKEN_BUCKETS = (0.002, 0.004, 0.006, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self, record: Record, *, log_requests: bool) -> None:
        self.lost_groups: set[str] = set()
        self._record = record
        self._log_requests = log_requests
        self._name = secrets.token_hex(8)
        self._reported: dict[Series, float] = {}
        self._open_requests = 0
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "moesaic_requests", "Generation requests ended.", ["api", "outcome"], registry=registry
        )
        for labels in product(_APIS, _OUTCOMES):
            self._requests.labels(*labels)  # so that rates start from zero
        self.prompt_tokens = Counter(
            "moesaic_prompt_tokens", "Prompt tokens submitted.", registry=registry
        )
        self.cached_tokens = Counter(
            "moesaic_cached_tokens", "Prompt tokens found in the prefix cache.", registry=registry
        )
        self.output_tokens = Counter(
            "moesaic_output_tokens", "Tokens generated.", registry=registry
        )
        self.continuations = Counter(
            "moesaic_continuations", "Requests kept after losing their shard.", registry=registry
        )
        self.first_token_seconds = Histogram(
            "moesaic_first_token_seconds",
            "From a validated request to each choice's first token.",
            buckets=_FIRST_TOKEN_BUCKETS,
            registry=registry,
        )
        self.inter_token_seconds = Histogram(
            "moesaic_inter_token_seconds",
            "Between the steps that add to a choice.",
            buckets=_INTER_TOKEN_BUCKETS,
            registry=registry,
        )

    @contextmanager
    def track(self, api: str) -> Iterator[dict[str, Any]]:
        """Count one request, by how the block ends. Yields the fields of its line in the log."""
        outcome, began = "error", time.monotonic()
        details: dict[str, Any] = {"api": api}
        self._open_requests += 1
        try:
            yield details
            outcome = "ok"
        except BaseException as error:
            outcome = next((name for name, kind in _FAILURES if isinstance(error, kind)), "error")
            raise
        finally:
            self._open_requests -= 1
            self._requests.labels(api, outcome).inc()
            if self._log_requests:
                details |= {"outcome": outcome, "seconds": round(time.monotonic() - began, 3)}
                logger.info("Request ended", extra={"details": details})

    async def report(self, groups: Iterable[str]) -> Totals:
        """A count is sent once. If the ledger misses it, it has lost all the others too."""
        before = self._reported
        self._reported = now = {
            _series(sample): sample.value
            for family in self._families()
            for sample in family.samples
        }
        added = {series: value - before.get(series, 0) for series, value in now.items()}
        lost, self.lost_groups = frozenset(self.lost_groups), set()
        report = Report(self._name, added, self._open_requests, frozenset(groups), lost)
        return await asyncio.shield(self._record(report))

    def of_all_routers(self, totals: Totals) -> Iterator[Metric]:
        for family in self._families():
            family.samples = [
                sample._replace(value=totals.counts[_series(sample)]) for sample in family.samples
            ]
            yield family

    def _families(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
            yield family


def _series(sample: Sample) -> Series:
    return sample.name, tuple(sample.labels.items())
