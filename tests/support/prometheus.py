"""A real Prometheus, with the compose file's config."""

import json
from contextlib import contextmanager
from urllib.parse import urlencode

import yaml

from tests.support.server import Api, running, wait_until
from tests.support.tools import CHART, ROOT, tool

ALERTS = CHART / "monitoring" / "alerts.yaml"


class Prometheus(Api):
    def get(self, route, **parameters):
        status, text = self.request("GET", f"/api/v1/{route}?{urlencode(parameters)}")
        assert status == 200, text
        return json.loads(text)["data"]

    def values(self, query):
        return [float(each["value"][1]) for each in self.get("query", query=query)["result"]]


def assert_comes_to(read, expected):
    """A scrape that is too slow hides every series until the next one."""
    try:
        wait_until(lambda: read() == expected, period_s=0.5)
    except TimeoutError:
        assert (actual := read()) == expected, actual


def dashboard_queries(*boards):
    for board in boards:
        path = CHART / "monitoring" / "dashboards" / f"moesaic-{board}.json"
        for panel in json.loads(path.read_text())["panels"]:
            for target in panel["targets"]:
                yield target["expr"].replace("$job", "moesaic").replace("$__rate_interval", "1m")


@contextmanager
def scraping(server, folder):
    """Yield Prometheus after its first scrape. Its API key is "b"."""
    config = yaml.safe_load((ROOT / "docker" / "prometheus.yaml").read_text())
    config |= {"global": {"scrape_interval": "500ms", "evaluation_interval": "1s"}}
    config["rule_files"] = [str(ALERTS)]
    config["scrape_configs"][0] |= {
        "static_configs": [{"targets": [f"{server.host}:{server.port}"]}],
        "authorization": {"credentials": "b"},
    }
    (folder / "prometheus.yaml").write_text(yaml.dump(config))
    prometheus = Prometheus()
    with running(
        tool("prometheus"),
        f"--config.file={folder / 'prometheus.yaml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address=127.0.0.1:{prometheus.port}",
    ) as process:
        process.wait_for_line("Server is ready")
        wait_until(lambda: prometheus.values("moesaic_output_tokens_total"))
        yield prometheus
