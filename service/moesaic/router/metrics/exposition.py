"""The page that Prometheus scrapes: the routers' totals, and what each shard reports."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, product

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from moesaic.core.shard import QUEUE_BUCKETS_S, ShardKey, ShardStats
from moesaic.router.metrics.ledger import Totals
from moesaic.router.metrics.vllm_names import under_vllms_names

# By field of ShardStats.
_GAUGES = {
    "waiting": ("moesaic_sequences_waiting", "Sequences in the shard's queue."),
    "running": ("moesaic_sequences_running", "Sequences that the shard is running."),
    "used_pages": ("moesaic_cache_pages_used", "KV cache pages that sequences hold."),
    "total_pages": ("moesaic_cache_pages", "KV cache pages in all."),
    "used_states": ("moesaic_state_slots_used", "Recurrent states that sequences hold."),
    "total_states": ("moesaic_state_slots", "Recurrent states in all."),
    "snapshots": ("moesaic_state_snapshots", "Recurrent states in the prefix cache."),
    "copying": ("moesaic_sequences_copying", "Running sequences that wait for the host tier."),
    "transferring": (
        "moesaic_sequences_transferring",
        "Those that wait for another shard's pages.",
    ),
    "host_used_bytes": ("moesaic_host_cache_used_bytes", "What the host tier holds."),
    "host_total_bytes": ("moesaic_host_cache_bytes", "The host tier's memory so far."),
}
_COUNTERS = {
    "preemptions": ("moesaic_preemptions", "Sequences put back in the queue for lack of pages."),
    "prompt_tokens": ("moesaic_admitted_tokens", "Prompt tokens of the sequences that began."),
    "device_hit_tokens": ("moesaic_device_hit_tokens", "Those that the device's cache had."),
    "host_hit_tokens": ("moesaic_host_hit_tokens", "Those that came from the host tier."),
    "host_stored_bytes": ("moesaic_host_cache_stored_bytes", "Copied to the host tier."),
    "host_loaded_bytes": ("moesaic_host_cache_loaded_bytes", "Copied back to the device."),
    "failed_copies": ("moesaic_host_cache_failed_copies", "Copies that failed, at a cost of hits."),
    "transfers": ("moesaic_transfers", "Requests whose pages came from a prefill shard."),
    "failed_transfers": ("moesaic_failed_transfers", "Those whose pages were computed again."),
    "transferred_bytes": ("moesaic_transferred_bytes", "What the shard's ranks got of them."),
    "late_compiles": ("moesaic_late_compiles", "Kernels compiled after readiness."),
    "idle_steps": ("moesaic_idle_steps", "Steps run with no rows, for the sake of other shards."),
    "step_tokens": ("moesaic_step_tokens", "Real tokens that steps have run."),
    "padding_tokens": ("moesaic_padding_tokens", "Tokens that only filled a step to its size."),
    "all2all_rows": ("moesaic_all2all_rows", "R, the all-to-all's rows a rank, summed over steps."),
    "all2all_tokens": ("moesaic_all2all_tokens", "Those of the first rank that held a token."),
    "expert_moves": ("moesaic_expert_moves", "Experts that balancing copied to the shard's ranks."),
    "images_encoded": ("moesaic_images_encoded", "Images, or their squares, that were encoded."),
    "image_hits": ("moesaic_image_cache_hits", "Those whose embeddings were in the cache."),
    "adapter_loads": ("moesaic_adapter_loads", "Adapters that were copied to the device."),
}
METRIC_NAMES = {field: name for field, (name, _) in (_GAUGES | _COUNTERS).items()}
_DRAFT_COUNTERS = {
    "drafted": ("moesaic_draft_tokens", "Tokens drafted, by their position in a draft."),
    "accepted": ("moesaic_accepted_draft_tokens", "Drafted tokens that were accepted."),
}
_STEP_MODES = ("eager", "piecewise", "decode_graph")
_WHERE = ("group", "shard")

_Shards = Mapping[tuple[str, str], ShardStats]  # by the values of those labels


def render(
    traffic: Sequence[Metric],
    totals: Totals,
    stats: Mapping[ShardKey, ShardStats],
    gateway_model: str | None,
    roles: Mapping[ShardKey, str] | None = None,
) -> bytes:
    """Render the /metrics page. With `gateway_model`, add vLLM's names."""
    labels = {key: (str(totals.group_numbers[key.group]), str(key.shard)) for key in stats}
    shards = {labels[key]: stats[key] for key in stats}
    ours = [family for family in traffic if family.name.startswith("moesaic_")]
    families = [*ours, *_service(totals, shards), *_plain(shards), *_labelled(shards)]
    role = GaugeMetricFamily(
        "moesaic_role", "1 for each shard with a role.", labels=[*_WHERE, "role"]
    )
    for key, name in (roles or {}).items():
        if key in labels:
            role.add_metric([*labels[key], name], 1)
    families.append(role)
    if gateway_model is not None:
        families += under_vllms_names(gateway_model, traffic, shards)
    return generate_latest(_Snapshot(families))


class _Snapshot(CollectorRegistry):
    def __init__(self, families: list[Metric]) -> None:
        super().__init__()
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _service(totals: Totals, shards: _Shards) -> Iterator[Metric]:
    for name, meaning, value in (
        ("moesaic_requests_open", "Generation requests in progress.", totals.open_requests),
        ("moesaic_routers", "Routers that have reported lately.", totals.routers),
        ("moesaic_groups", "Groups that answered this scrape.", len(dict(shards.keys()))),
        ("moesaic_shards", "Shards that answered this scrape.", len(shards)),
    ):
        yield GaugeMetricFamily(name, meaning, value)
    yield CounterMetricFamily(
        "moesaic_group_restarts", "Groups that failed while serving.", totals.restarts
    )


def _plain(shards: _Shards) -> Iterator[Metric]:
    for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for field, (name, meaning) in table.items():
            family = kind(name, meaning, labels=_WHERE)
            for where, stats in shards.items():
                family.add_metric(where, getattr(stats, field))
            yield family


def _labelled(shards: _Shards) -> Iterator[Metric]:
    queue = HistogramMetricFamily(
        "moesaic_queue_seconds", "From reaching a shard to its first step.", labels=_WHERE
    )
    bounds = [*map(floatToGoString, QUEUE_BUCKETS_S), "+Inf"]
    for where, stats in shards.items():
        buckets = list(zip(bounds, accumulate(stats.queue_counts), strict=True))
        queue.add_metric(where, buckets, stats.queue_microseconds / 1e6)
    yield queue
    transfers = CounterMetricFamily(
        "moesaic_transfer_seconds", "From a request's handover until its pages came.", labels=_WHERE
    )
    for where, stats in shards.items():
        transfers.add_metric(where, stats.transfer_microseconds / 1e6)
    yield transfers
    steps = CounterMetricFamily(
        "moesaic_steps", "Steps, by how they ran.", labels=[*_WHERE, "mode"]
    )
    for (where, stats), mode in product(shards.items(), _STEP_MODES):
        steps.add_metric([*where, mode], getattr(stats, f"{mode}_steps"))
    yield steps
    for field, (name, meaning) in _DRAFT_COUNTERS.items():
        family = CounterMetricFamily(name, meaning, labels=[*_WHERE, "position"])
        for where, stats in shards.items():
            for position, count in enumerate(getattr(stats, field), 1):
                family.add_metric([*where, str(position)], count)
        yield family
    expert_tokens = CounterMetricFamily(
        "moesaic_expert_tokens",
        "Tokens computed by a rank's experts of a layer, once for each expert.",
        labels=[*_WHERE, "rank", "layer"],
    )
    for where, stats in shards.items():
        for rank, layer, tokens in stats.expert_load:
            expert_tokens.add_metric([*where, str(rank), str(layer)], tokens)
    yield expert_tokens
