"""Prometheus metrics: a router's own, and those that its shards report."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from moesaic.core.errors import InvalidRequestError, UnavailableError
from moesaic.core.shard import ShardStats

_APIS = ("http", "grpc")
_OUTCOMES = ("ok", "invalid", "unavailable", "cancelled", "error")
_FIRST_TOKEN_BUCKETS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 120)
_INTER_TOKEN_BUCKETS = (0.002, 0.004, 0.006, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 1, 5)

# By field of ShardStats.
_SHARD_GAUGES = {
    "waiting": ("moesaic_sequences_waiting", "Sequences in the shard's queue."),
    "running": ("moesaic_sequences_running", "Sequences that the shard is running."),
    "used_pages": ("moesaic_cache_pages_used", "KV cache pages that sequences hold."),
    "total_pages": ("moesaic_cache_pages", "KV cache pages in all."),
    "used_states": ("moesaic_state_slots_used", "Recurrent states that sequences hold."),
    "total_states": ("moesaic_state_slots", "Recurrent states in all."),
    "snapshots": ("moesaic_state_snapshots", "Recurrent states in the prefix cache."),
}
_SHARD_COUNTERS = {
    "preemptions": ("moesaic_preemptions", "Sequences put back in the queue for lack of pages."),
    "late_compiles": ("moesaic_late_compiles", "Kernels compiled after readiness."),
    "late_captures": ("moesaic_late_captures", "Graphs captured after readiness."),
    "idle_steps": ("moesaic_idle_steps", "Steps run with no rows, for the sake of other shards."),
    "expert_moves": ("moesaic_expert_moves", "Experts that balancing copied to the shard's ranks."),
    "images_encoded": ("moesaic_images_encoded", "Images, or their squares, that were encoded."),
    "image_hits": ("moesaic_image_cache_hits", "Those whose embeddings were in the cache."),
}
_DRAFT_COUNTERS = {
    "drafted": ("moesaic_draft_tokens", "Tokens drafted, by their position in a draft."),
    "accepted": ("moesaic_accepted_draft_tokens", "Drafted tokens that were accepted."),
}
_STEP_MODES = ("eager", "piecewise", "decode_graph")


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "moesaic_requests", "Generation requests ended.", ["api", "outcome"], registry=registry
        )
        for labels in product(_APIS, _OUTCOMES):
            self._requests.labels(*labels)  # so that rates start from zero
        self._open_requests = Gauge(
            "moesaic_requests_open", "Generation requests in progress.", registry=registry
        )
        self.prompt_tokens = Counter(
            "moesaic_prompt_tokens", "Prompt tokens submitted.", registry=registry
        )
        self.cached_tokens = Counter(
            "moesaic_cached_tokens", "Prompt tokens found in the prefix cache.", registry=registry
        )
        self.output_tokens = Counter(
            "moesaic_output_tokens", "Tokens generated.", registry=registry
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
    def track(self, api: str) -> Iterator[None]:
        """Count one request, by how the block ends."""
        outcome = "error"
        self._open_requests.inc()
        try:
            yield
            outcome = "ok"
        except InvalidRequestError:
            outcome = "invalid"
            raise
        except UnavailableError:
            outcome = "unavailable"
            raise
        except (asyncio.CancelledError, GeneratorExit):
            outcome = "cancelled"
            raise
        finally:
            self._open_requests.dec()
            self._requests.labels(api, outcome).inc()

    def render(self, shards: Mapping[str, ShardStats]) -> bytes:
        own = list(self._registry.collect())
        for family in own:
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
        return generate_latest(_Snapshot([*own, *_shard_families(shards)]))


class _Snapshot(CollectorRegistry):
    def __init__(self, families: list[Metric]) -> None:
        super().__init__()
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _shard_families(shards: Mapping[str, ShardStats]) -> Iterator[Metric]:
    yield GaugeMetricFamily("moesaic_shards", "Shards that answered this scrape.", len(shards))
    for kind, table in ((GaugeMetricFamily, _SHARD_GAUGES), (CounterMetricFamily, _SHARD_COUNTERS)):
        for field, (name, meaning) in table.items():
            family = kind(name, meaning, labels=["shard"])
            for key, stats in shards.items():
                family.add_metric([key], getattr(stats, field))
            yield family
    steps = CounterMetricFamily(
        "moesaic_steps", "Steps, by how they ran.", labels=["shard", "mode"]
    )
    for (key, stats), mode in product(shards.items(), _STEP_MODES):
        steps.add_metric([key, mode], getattr(stats, f"{mode}_steps"))
    yield steps
    for field, (name, meaning) in _DRAFT_COUNTERS.items():
        family = CounterMetricFamily(name, meaning, labels=["shard", "position"])
        for key, stats in shards.items():
            for position, count in enumerate(getattr(stats, field), 1):
                family.add_metric([key, str(position)], count)
        yield family
    expert_tokens = CounterMetricFamily(
        "moesaic_expert_tokens",
        "Tokens computed by a rank's experts of a layer, once for each expert.",
        labels=["shard", "rank", "layer"],
    )
    for key, stats in shards.items():
        for rank, layer, tokens in stats.expert_load:
            expert_tokens.add_metric([key, str(rank), str(layer)], tokens)
    yield expert_tokens
