import asyncio
import random
from dataclasses import fields

import pytest

from moesaic.core.shard import QUEUE_BUCKETS_S, ExpertLoad, ShardStats
from moesaic.router.metrics.counters import Metrics
from moesaic.router.metrics.ledger import Ledger, Report
from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.router_stack import MODEL, RouterStack
from tests.support.toy_tokenizer import END, GO, NOW


@pytest.fixture
def stack(empty_stack):
    return empty_stack


def test_metrics_count_requests_and_tokens(stack):
    shard = stack.add_shard()
    shard.say(GO, [NOW, GO], END)
    shard.cached_tokens = 1
    stack.complete(prompt="abc", n=2)
    list(stack.grpc.GenerateStream(pb.GenerateRequest(text="ab")))
    stack.request("/v1/completions", {"prompt": ""})
    assert stack.metric("moesaic_requests_total") == 3
    for api, outcome in [("http", "ok"), ("grpc", "ok"), ("http", "invalid")]:
        assert stack.metric("moesaic_requests_total", api=api, outcome=outcome) == 1
    expected = {
        "moesaic_requests_open": 0,
        "moesaic_prompt_tokens_total": 5,
        "moesaic_cached_tokens_total": 2,
        "moesaic_output_tokens_total": 12,
        "moesaic_first_token_seconds_count": 3,
        "moesaic_inter_token_seconds_count": 6,
        "moesaic_shards": 1,
    }
    assert {name: stack.metric(name) for name in expected} == expected


def test_metrics_give_each_choices_lengths_and_finish_reason(stack):
    shard = stack.add_shard()
    shard.say(GO, NOW, END)
    stack.complete(prompt="a" * 20, n=2)
    stack.complete(prompt="abc", max_tokens=1)
    shard.say(GO)
    assert stack.request("/v1/completions", {"prompt": "ab", "timeout": 0.2})[0] == 504
    stack.request("/v1/completions", {"prompt": ""})
    reasons = {"stop": 2, "length": 1, "abort": 1, "tool_calls": 0}
    assert {key: stack.metric("moesaic_finishes_total", reason=key) for key in reasons} == reasons
    assert stack.metric("moesaic_prompt_length_tokens_sum") == 45
    assert stack.metric("moesaic_prompt_length_tokens_bucket", le="16.0") == 2
    assert stack.metric("moesaic_output_length_tokens_sum") == 8
    assert stack.metric("moesaic_request_seconds_count") == 3
    assert stack.metric("moesaic_request_seconds_sum") >= 0.19


def test_vllms_names_have_our_values(toy_folder):
    with RouterStack(toy_folder, gateway_metrics=True) as stack:
        shard = stack.add_shard()
        shard.say(GO, NOW, END)
        shard.cached_tokens, shard.queue_seconds = 2, 0.25
        stack.complete(prompt="abcde", n=2)
        expected = {
            "prompt_tokens_total": 5,
            "prefix_cache_hits_total": 2,
            "generation_tokens_total": 6,
            "e2e_request_latency_seconds_count": 1,
            "inter_token_latency_seconds_count": 4,
            "request_prompt_tokens_sum": 10,
            "request_generation_tokens_sum": 6,
            "request_max_num_generation_tokens_sum": 3,
            "request_queue_time_seconds_sum": 0.5,
            "request_time_per_output_token_seconds_count": 2,
        }
        assert {key: stack.metric(f"vllm:{key}", model_name=MODEL) for key in expected} == expected
        assert stack.metric("vllm:request_success_total", finished_reason="stop") == 2
        assert stack.metric("vllm:request_success_total", finished_reason="tool_calls") is None
        assert stack.metric("vllm:request_queue_time_seconds_count") == 2


def test_metrics_show_every_statistic_of_every_shard(stack):
    names = [field.name for field in fields(ShardStats) if field.default == 0]
    values = {name: 100 + index for index, name in enumerate(names)}
    stack.add_shard("busy").stats = ShardStats(**values)
    stack.add_shard("idle")
    lines = [line for line in stack.request("/metrics")[1].splitlines() if 'group="0"' in line]
    shown = values | {name: values[name] / 1e6 for name in names if "microseconds" in name}
    assert sorted(filter(None, (float(line.split()[-1]) for line in lines))) == sorted(
        shown.values()
    )
    assert stack.metric("moesaic_late_compiles_total") == values["late_compiles"]
    assert stack.metric("moesaic_preemptions_total") == values["preemptions"]
    assert stack.metric("moesaic_steps_total", mode="piecewise") == values["piecewise_steps"]
    assert stack.metric("moesaic_sequences_waiting", group="1") == 0
    assert stack.metric("moesaic_idle_steps_total") == values["idle_steps"]
    assert stack.metric("moesaic_expert_moves_total") == values["expert_moves"]
    assert stack.metric("vllm:num_requests_waiting") is None


def test_metrics_show_expert_load_by_shard_rank_and_layer(stack):
    stack.add_shard("dense")
    stack.add_shard("a").stats = ShardStats(expert_load=(ExpertLoad(0, 1, 7), ExpertLoad(1, 0, 0)))
    stack.add_shard("b").stats = ShardStats(expert_load=(ExpertLoad(2, 1, 9),))
    lines = stack.request("/metrics")[1].splitlines()
    assert sorted(line for line in lines if line.startswith("moesaic_expert_tokens")) == [
        'moesaic_expert_tokens_total{group="0",layer="0",rank="1",shard="0"} 0.0',
        'moesaic_expert_tokens_total{group="0",layer="1",rank="0",shard="0"} 7.0',
        'moesaic_expert_tokens_total{group="1",layer="1",rank="2",shard="0"} 9.0',
    ]


def test_queue_times_are_a_cumulative_histogram(stack):
    counts = (2, *[0] * (len(QUEUE_BUCKETS_S) - 2), 3, 4)
    stack.add_shard().stats = ShardStats(queue_counts=counts)
    buckets = [stack.metric("moesaic_queue_seconds_bucket", le=le) for le in ("0.001", "120.0")]
    assert [*buckets, stack.metric("moesaic_queue_seconds_count")] == [2, 5, 9]


def test_gateways_get_one_series_for_all_shards(toy_folder):
    with RouterStack(toy_folder, gateway_metrics=True) as stack:
        assert stack.metric("vllm:kv_cache_usage_perc") == 1
        stack.add_shard("a").stats = ShardStats(1, 2, used_pages=1, total_pages=4)
        stack.add_shard("b").stats = ShardStats(10, 20, 0, 4, used_states=3, total_states=4)
        lines = stack.request("/metrics")[1].splitlines()
    assert [line for line in lines if line.startswith(("vllm:num", "vllm:kv"))] == [
        f'vllm:num_requests_waiting{{model_name="{MODEL}"}} 11.0',
        f'vllm:num_requests_running{{model_name="{MODEL}"}} 22.0',
        f'vllm:kv_cache_usage_perc{{model_name="{MODEL}"}} 0.5',
    ]


def test_the_tiers_hits_have_vllms_names(toy_folder):
    with RouterStack(toy_folder, gateway_metrics=True) as stack:
        stack.add_shard().stats = ShardStats(
            prompt_tokens=100, device_hit_tokens=60, host_hit_tokens=30
        )
        for name, labels, expected in (
            ("external_prefix_cache_queries", {"engine": "0.0"}, 40),
            ("external_prefix_cache_hits", {"model_name": MODEL}, 30),
            ("prompt_tokens_cached_by_source", {"source": "device"}, 60),
            ("prompt_tokens_cached_by_source", {"source": "host"}, 30),
        ):
            assert stack.metric(f"vllm:{name}_total", **labels) == expected


@pytest.mark.parametrize("seed", range(10))
def test_counts_add_up_as_routers_come_and_go_and_scrapes_are_cancelled(seed):
    rng, ledger = random.Random(seed), Ledger()

    async def slow_record(report):
        await asyncio.sleep(0)
        return await ledger.record(report)

    async def simulate():
        routers = [Metrics(slow_record) for _ in range(3)]
        sent = 0
        for _ in range(60):
            index = rng.randrange(3)
            routers[index].output_tokens.inc(tokens := rng.randrange(100))
            sent += tokens
            if rng.random() < 0.4:
                scrape = asyncio.create_task(routers[index].report([]))
                await asyncio.sleep(0)
                scrape.cancel()
            elif rng.random() < 0.3:
                await routers[index].report([])
                routers[index] = Metrics(slow_record)
        for router in routers:
            totals = await router.report([])
        assert totals.counts["moesaic_output_tokens_total", ()] == sent

    asyncio.run(simulate())


def test_group_numbers_are_stable_and_reused_and_a_failure_counts_once():
    now = 0
    ledger = Ledger(lambda: now)

    def record(router, groups, lost=(), open_requests=1):
        report = Report(router, {}, open_requests, frozenset(groups), frozenset(lost))
        return asyncio.run(ledger.record(report))

    for number in range(200):
        now += 40
        record("old", {"steady", f"group {number}"}, lost=[f"group {number - 1}"])
        totals = record("new", {"steady", f"group {number}"}, lost=[f"group {number - 1}"])
        assert totals.group_numbers["steady"] == 1
        assert len(set(totals.group_numbers.values())) == len(totals.group_numbers)
        assert max(totals.group_numbers.values()) <= 2
    assert (totals.restarts, totals.routers, totals.open_requests) == (200, 2, 2)
    now += 10
    totals = record("new", [], open_requests=5)
    assert (totals.routers, totals.open_requests) == (1, 5)
