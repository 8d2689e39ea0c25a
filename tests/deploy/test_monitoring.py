"""A real Prometheus, with the compose file's config, scrapes a server under load."""

import json
import os
import re
from functools import partial

import pytest
import yaml

from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.prometheus import ALERTS, assert_comes_to, dashboard_queries, scraping
from tests.support.server import serve, wait_until
from tests.support.tools import ROOT, run, tool
from tests.support.traffic import PROMPT, TOKENS, traffic

RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
FLAGS = (
    "--device=cpu --served-model-name=tiny --routers=2 --gateway-metrics --log-format=json "
    "--data-parallel-size=2 --enable-expert-parallel --max-num-seqs=4 --max-num-batched-tokens=48 "
    "--speculative-tokens=1 --speculative-method=ngram --no-adaptive-speculation"
)

# What the panels of vLLM's examples/observability/prometheus_grafana/grafana.json read.
VLLMS_QUANTILES = [
    "e2e_request_latency_seconds",
    "inter_token_latency_seconds",
    "time_to_first_token_seconds",
    "request_time_per_output_token_seconds",
    "request_prompt_tokens",
    "request_generation_tokens",
]
VLLMS_RATES = [
    "prompt_tokens_total",
    "generation_tokens_total",
    "request_success_total",
    "request_queue_time_seconds_sum",
    "request_prefill_time_seconds_sum",
    "request_decode_time_seconds_sum",
    "request_max_num_generation_tokens_sum",
]
VLLMS_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


@pytest.fixture(scope="module")
def scraped(tmp_path_factory):
    """Yield Prometheus, the server, and all that the clients received."""
    tool("prometheus")  # skips before a server starts
    folder = tmp_path_factory.mktemp("monitoring")
    model = save_tiny_checkpoint("qwen3_moe", folder / "model")
    with serve(model, *FLAGS.split(), env=os.environ | {"MOESAIC_API_KEYS": "a,b"}) as server:
        server.headers["Authorization"] = "Bearer a"
        with scraping(server, folder) as prometheus:
            with traffic(server, "tiny", "a") as load:
                load.wait_for_more(80)
            wait_until(
                lambda: prometheus.values("sum(moesaic_requests_total)") == [len(load.answers)]
            )
            yield prometheus, server, load.answers


def test_the_counters_equal_what_the_clients_received(scraped):
    prometheus, _, answers = scraped
    expected = {
        "moesaic_output_tokens_total": sum(map(len, answers)),
        "moesaic_prompt_tokens_total": len(answers) * len(PROMPT),
        'sum(moesaic_requests_total{outcome="ok"})': len(answers),
        "moesaic_first_token_seconds_count": len(answers),
        "sum(moesaic_queue_seconds_count)": len(answers),
        "moesaic_routers": 2,
        "moesaic_shards": 2,
        "vllm:num_requests_running": 0,
        "resets(moesaic_output_tokens_total[10m])": 0,  # though the routers took turns to answer
    }
    assert {len(answer) for answer in answers} == {TOKENS}
    assert_comes_to(
        lambda: {query: prometheus.values(query) for query in expected},
        {query: [value] for query, value in expected.items()},
    )


def test_the_shards_agree_on_r(scraped):
    prometheus, *_ = scraped
    wait_until(lambda: len(set(prometheus.values("moesaic_all2all_rows_total"))) == 1)
    [rows], [used], [tokens] = (
        wait_until(partial(prometheus.values, f"sum(moesaic_{name}_total)"))
        for name in ("all2all_rows", "all2all_tokens", "step_tokens")
    )
    assert rows > used == tokens
    assert_comes_to(lambda: prometheus.values("sum(moesaic_padding_tokens_total)"), [rows - used])


def test_every_dashboard_query_returns_numbers(scraped):
    prometheus, *_ = scraped
    queries = list(dashboard_queries("service", "experts"))
    assert len(queries) > 30
    assert_comes_to(lambda: [q for q in queries if not prometheus.values(f"({q}) >= 0")], [])
    assert prometheus.get("label/job/values", **{"match[]": "moesaic_groups"}) == ["moesaic"]


def test_vllms_board_finds_its_series(scraped):
    prometheus, *_ = scraped
    of_model = '{model_name="tiny"}'
    queries = [
        *(
            f"histogram_quantile(0.9, sum by (le) (rate(vllm:{name}_bucket{of_model}[5m]))) > 0"
            for name in VLLMS_QUANTILES
        ),
        *(f"rate(vllm:{name}{of_model}[5m]) > 0" for name in VLLMS_RATES),
        *(f"vllm:{name}{of_model}" for name in VLLMS_GAUGES),
    ]
    assert_comes_to(lambda: [query for query in queries if len(prometheus.values(query)) != 1], [])
    assert prometheus.get("label/model_name/values") == ["tiny"]


def test_every_alert_reads_real_series(scraped):
    prometheus, *_ = scraped
    selectors = {each for rule in RULES for each in re.findall(r"\w+\{.*?\}", rule["expr"])}
    assert len(selectors) >= len(RULES)
    assert_comes_to(lambda: [each for each in selectors if not prometheus.values(each)], [])
    assert prometheus.values('ALERTS{alertstate="firing"}') == []
    # Nor is one pending, bar those that follow the machine's speed and the random weights.
    others = 'ALERTS{alertname!~"MoesaicQueueIsSlow|MoesaicExpertsAreUneven"}'
    wait_until(lambda: not prometheus.values(others))


def test_promtool_accepts_the_page_and_the_docs_list_its_names(scraped):
    _, server, _ = scraped
    page = server.request("GET", "/metrics")[1]
    own = "".join(line for line in page.splitlines(True) if "vllm:" not in line)  # not our names
    run(tool("promtool"), "check", "metrics", input=own)
    docs = (ROOT / "docs" / "monitoring.md").read_text()
    names = re.findall(r"# TYPE (?:moesaic_)?(\S+)", page)
    assert [name for name in names if not re.search(f"`{name}[`{{]", docs)] == []


def test_the_whole_log_is_json(scraped):
    messages = [json.loads(line)["message"] for line in scraped[1].log.splitlines()]
    assert any(message.startswith("Memory plan") for message in messages)


def test_each_alert_fires_when_it_should():
    cases = ROOT / "tests" / "deploy" / "alert_cases.yaml"
    assert "SUCCESS" in run(tool("promtool"), "test", "rules", cases)
    docs = (ROOT / "docs" / "monitoring.md").read_text()
    for rule in RULES:
        assert f'alertname="{rule["alert"]}"' in cases.read_text()
        assert rule["annotations"]["runbook"] == f"docs/monitoring.md#{rule['alert'].lower()}"
        assert f"### {rule['alert']}\n" in docs
