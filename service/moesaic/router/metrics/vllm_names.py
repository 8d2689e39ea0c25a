"""Our metrics under vLLM's names, which its Grafana board and inference gateways read.

Each has one series for the whole service, since a gateway reads only one. The tiers' counters are
by shard, as their sum would fall when a shard goes.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from moesaic.core.shard import QUEUE_BUCKETS_S, ShardStats
from moesaic.router.metrics import buckets
from moesaic.router.metrics.ledger import Series
from moesaic.router.metrics.record import Run

_RENAMED = (
    ("moesaic_prompt_tokens", "vllm:prompt_tokens"),
    ("moesaic_prompt_tokens", "vllm:prefix_cache_queries"),
    ("moesaic_cached_tokens", "vllm:prefix_cache_hits"),
    ("moesaic_output_tokens", "vllm:generation_tokens"),
    ("moesaic_finishes", "vllm:request_success"),
    ("moesaic_request_seconds", "vllm:e2e_request_latency_seconds"),
    ("moesaic_first_token_seconds", "vllm:time_to_first_token_seconds"),
    ("moesaic_inter_token_seconds", "vllm:inter_token_latency_seconds"),
    ("moesaic_prompt_length_tokens", "vllm:request_prompt_tokens"),
    ("moesaic_output_length_tokens", "vllm:request_generation_tokens"),
)
_VLLMS_REASONS = {"tool_calls": "stop"}


class VllmHistograms:
    """The histograms of vLLM's that have no twin among ours."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._queue, self._prefill, self._decode, self._a_token, self._longest = (
            Histogram(f"vllm:request_{name}", meaning, buckets=bounds, registry=registry)
            for name, meaning, bounds in (
                ("queue_time_seconds", "Up to a choice's first step.", QUEUE_BUCKETS_S),
                ("prefill_time_seconds", "From then to its first token.", buckets.FIRST_TOKEN),
                ("decode_time_seconds", "From then to its last token.", buckets.REQUEST),
                ("time_per_output_token_seconds", "That time a token.", buckets.INTER_TOKEN),
                ("max_num_generation_tokens", "A request's longest output.", buckets.LENGTH),
            )
        )

    def count(self, run: Run) -> None:
        self._longest.observe(max(choice.output_tokens for choice in run.choices))
        for choice in run.choices:
            if choice.first_token_at is None or choice.last_token_at is None:
                continue
            waited = choice.first_token_at - run.submitted_at
            decoding = choice.last_token_at - choice.first_token_at
            self._queue.observe(choice.queue_seconds)
            self._prefill.observe(max(waited - choice.queue_seconds, 0))
            self._decode.observe(decoding)
            self._a_token.observe(decoding / max(choice.output_tokens - 1, 1))


def under_vllms_names(
    model: str, traffic: Iterable[Metric], by_shard: Mapping[tuple[str, str], ShardStats]
) -> Iterator[Metric]:
    """Yield the metrics under vLLM's names, each with the model's label."""
    by_name = {family.name: family for family in traffic}
    only_vllms = [(name, name) for name in by_name if name.startswith("vllm:")]
    for ours, theirs in (*_RENAMED, *only_vllms):
        yield _renamed(by_name[ours], theirs, model)
    yield from _tiers(model, by_shard)
    shards = by_shard.values()
    used = fmean([each.cache_use for each in shards] or [1])  # with no shard, it counts as full
    for name, meaning, value in (
        ("num_requests_waiting", "Sequences in all queues.", sum(each.waiting for each in shards)),
        ("num_requests_running", "Sequences running.", sum(each.running for each in shards)),
        ("kv_cache_usage_perc", "The share of the caches in use, from 0 to 1.", used),
    ):
        family = GaugeMetricFamily(f"vllm:{name}", meaning, labels=["model_name"])
        family.add_metric([model], value)
        yield family


def _tiers(model: str, shards: Mapping[tuple[str, str], ShardStats]) -> Iterator[Metric]:
    queries, hits, by_source = (
        CounterMetricFamily(f"vllm:{name}", meaning, labels=["model_name", "engine", *more])
        for name, meaning, *more in (
            ("external_prefix_cache_queries", "Prompt tokens that the device's cache lacked."),
            ("external_prefix_cache_hits", "Those that came from the host tier."),
            ("prompt_tokens_cached_by_source", "Cached prompt tokens, by tier.", "source"),
        )
    )
    for where, stats in shards.items():
        labels = [model, ".".join(where)]
        queries.add_metric(labels, stats.prompt_tokens - stats.device_hit_tokens)
        hits.add_metric(labels, stats.host_hit_tokens)
        by_source.add_metric([*labels, "device"], stats.device_hit_tokens)
        by_source.add_metric([*labels, "host"], stats.host_hit_tokens)
    yield from (queries, hits, by_source)


def _renamed(family: Metric, name: str, model: str) -> Metric:
    values: dict[Series, float] = defaultdict(float)
    for sample in family.samples:
        labels = sample.labels | {"model_name": model}
        if reason := labels.pop("reason", None):
            labels["finished_reason"] = _VLLMS_REASONS.get(reason, reason)
        values[name + sample.name.removeprefix(family.name), tuple(labels.items())] += sample.value
    renamed = Metric(name, family.documentation, family.type)
    for (series, pairs), value in values.items():
        renamed.add_sample(series, dict(pairs), value)
    return renamed
