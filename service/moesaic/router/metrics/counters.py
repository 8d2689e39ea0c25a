"""What a router counts, and how that reaches the ledger."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import Metric
from prometheus_client.samples import Sample

from moesaic.core.sequence import FinishReason
from moesaic.router.metrics import buckets
from moesaic.router.metrics.ledger import Report, Series, Totals
from moesaic.router.metrics.record import OUTCOMES, Run, outcome_of
from moesaic.router.metrics.vllm_names import VllmHistograms

Record = Callable[[Report], Awaitable[Totals]]

_APIS = ("http", "grpc")


class Metrics:
    """One router's Prometheus counters and histograms."""

    def __init__(self, record: Record, *, like_vllm: bool = False) -> None:
        self.lost_groups: set[str] = set()
        self.group_numbers: Mapping[str, int] = {}  # as of the last report
        self._record = record
        self._name = secrets.token_hex(8)
        self._reported: dict[Series, float] = {}
        self._open_requests = 0
        self._registry = CollectorRegistry()
        counter = partial(Counter, namespace="moesaic", registry=self._registry)
        histogram = partial(Histogram, namespace="moesaic", registry=self._registry)
        # Every series is made now, so that its rate starts from zero.
        requests = counter("requests", "Generation requests ended.", ["api", "outcome"])
        self._requests = {labels: requests.labels(*labels) for labels in product(_APIS, OUTCOMES)}
        finishes = counter("finishes", "Choices ended, by finish reason.", ["reason"])
        self._finishes = {reason: finishes.labels(reason) for reason in FinishReason}
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens submitted.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self.output_tokens = counter("output_tokens", "Tokens generated.")
        self.continuations = counter("continuations", "Requests kept after losing their shard.")
        self.first_token_seconds = histogram(
            "first_token_seconds",
            "From a validated request to each choice's first token.",
            buckets=buckets.FIRST_TOKEN,
        )
        self.inter_token_seconds = histogram(
            "inter_token_seconds",
            "Between the steps that add to a choice.",
            buckets=buckets.INTER_TOKEN,
        )
        self._request_seconds = histogram(
            "request_seconds",
            "From arrival to end, of requests that reached a shard.",
            buckets=buckets.REQUEST,
        )
        self._prompt_length = histogram(
            "prompt_length_tokens", "Each ended choice's prompt.", buckets=buckets.LENGTH
        )
        self._output_length = histogram(
            "output_length_tokens", "Each ended choice's output.", buckets=buckets.LENGTH
        )
        self._vllms = VllmHistograms(self._registry) if like_vllm else None

    @contextmanager
    def track(self, api: str) -> Iterator[None]:
        """Count one generation request, by how the block ends."""
        outcome = "ok"
        self._open_requests += 1
        try:
            yield
        except BaseException as error:
            outcome = outcome_of(error)
            raise
        finally:
            self._open_requests -= 1
            self._requests[api, outcome].inc()

    def count_run(self, run: Run, seconds: float) -> None:
        self._request_seconds.observe(seconds)
        for choice in run.choices:
            self._finishes[choice.finish_reason].inc()
            self._prompt_length.observe(choice.prompt_tokens)
            self._output_length.observe(choice.output_tokens)
        if self._vllms is not None:
            self._vllms.count(run)

    async def report(self, groups: Iterable[str]) -> Totals:
        """Send the ledger what was counted since the last report, and return its totals.

        Nothing is sent twice: a ledger that misses a report has lost the earlier ones too.
        """
        before = self._reported
        self._reported = now = {
            _series(sample): sample.value
            for family in self._families()
            for sample in family.samples
        }
        added = {series: value - before.get(series, 0) for series, value in now.items()}
        lost, self.lost_groups = frozenset(self.lost_groups), set()
        report = Report(self._name, added, self._open_requests, frozenset(groups), lost)
        totals = await asyncio.shield(self._record(report))
        self.group_numbers = totals.group_numbers
        return totals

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
