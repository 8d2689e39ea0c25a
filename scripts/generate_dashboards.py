"""Writes the Grafana dashboards. With --check, only fails if they are stale."""

import json
import re

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import LegendDisplayMode, LegendPlacement

from scripts.generated import ROOT, write_or_check

SOURCE = model.DataSourceRef(type_val="prometheus", uid="${source}")


def panel(title: str, unit: str, meaning: str, queries: dict[str, str]) -> timeseries.Panel:
    """`queries` is by legend. In them `@name` stands for that metric of the chosen job."""
    made = timeseries.Panel().title(title).description(meaning).unit(unit).min(0)
    for ref, (name, query) in zip("ABCDEF", queries.items(), strict=False):
        query = re.sub(r"@(\w+)", r'moesaic_\1{job="$job"}', query)
        made.with_target(prometheus.Dataquery().expr(query).legend_format(name).ref_id(ref))
    legend = common.VizLegendOptions().show_legend(True)
    made.legend(legend.display_mode(LegendDisplayMode.LIST).placement(LegendPlacement.BOTTOM))
    return made.datasource(SOURCE).span(8).height(8)


def rate(counter: str, by: str = "") -> str:
    return f"sum by ({by}) (rate(@{counter}[$__rate_interval]))"


def quantiles(histogram: str) -> dict[str, str]:
    buckets = rate(f"{histogram}_bucket", "le")
    return {f"p{share}": f"histogram_quantile(0.{share}, {buckets})" for share in (50, 95, 99)}


def busiest_over_mean(load: str, by: str) -> str:
    return f"max by ({by}) ({load}) / avg by ({by}) ({load})"


def service() -> list[timeseries.Panel]:
    return [
        panel(
            "Requests",
            "reqps",
            "Generation requests, by how they ended.",
            {"{{outcome}}": rate("requests_total", "outcome")},
        ),
        panel(
            "Tokens a second",
            "short",
            "Counted as in each reply's usage.",
            {kind: rate(f"{kind}_tokens_total") for kind in ("prompt", "output")},
        ),
        panel(
            "Open work",
            "short",
            "Requests at the routers, and sequences at the shards.",
            {
                "requests": "sum(@requests_open)",
                "running": "sum(@sequences_running)",
                "waiting": "sum(@sequences_waiting)",
            },
        ),
        panel("First token", "s", "With tokenising and queue.", quantiles("first_token_seconds")),
        panel(
            "Between tokens", "s", "A step, as streams see it.", quantiles("inter_token_seconds")
        ),
        panel("Queue", "s", "From reaching a shard to the first step.", quantiles("queue_seconds")),
        panel("Whole request", "s", "From its arrival to its end.", quantiles("request_seconds")),
        panel("Prompt length", "short", "In tokens.", quantiles("prompt_length_tokens")),
        panel("Output length", "short", "In tokens, a choice.", quantiles("output_length_tokens")),
        panel(
            "Finish reasons",
            "ops",
            "Choices, by why they ended. abort is a client that left, a deadline or a failure.",
            {"{{reason}}": rate("finishes_total", "reason")},
        ),
        panel(
            "Cache use",
            "percentunit",
            "Pages that sequences hold, in each group's fullest shard.",
            {"group {{group}}": "max by (group) (@cache_pages_used / @cache_pages)"},
        ),
        panel(
            "Prefix hits",
            "percentunit",
            "The share of prompt tokens that came from the cache, and from each of its tiers.",
            {"hits": f"{rate('cached_tokens_total')} / {rate('prompt_tokens_total')}"}
            | {
                tier: f"{rate(f'{tier}_hit_tokens_total')} / {rate('admitted_tokens_total')}"
                for tier in ("device", "host")
            },
        ),
        panel(
            "Host tier",
            "bytes",
            "A warm tier is full. Its size grows for a while after readiness.",
            {"used": "sum(@host_cache_used_bytes)", "size": "sum(@host_cache_bytes)"},
        ),
        panel(
            "Host tier's copies",
            "Bps",
            "Much stored and little loaded means that chats return too late, or never.",
            {way: rate(f"host_cache_{way}_bytes_total") for way in ("stored", "loaded")},
        ),
        panel(
            "Waiting for the host tier",
            "short",
            "Sequences that wait for a copy, and copies that failed in the 15 minutes before.",
            {
                "sequences": "sum(@sequences_copying)",
                "failed copies": "sum(increase(@host_cache_failed_copies_total[15m]))",
            },
        ),
        panel(
            "Preemptions",
            "ops",
            "Sequences put back in the queue for lack of pages.",
            {"group {{group}}": rate("preemptions_total", "group")},
        ),
        panel(
            "Size",
            "short",
            "What serves now.",
            {kind: f"sum(@{kind})" for kind in ("routers", "groups", "shards")},
        ),
        panel(
            "Restarts",
            "short",
            "Groups that failed, in the 15 minutes before.",
            {"restarts": "sum(increase(@group_restarts_total[15m]))"},
        ),
    ]


def experts_and_graphs() -> list[timeseries.Panel]:
    padding, real = rate("padding_tokens_total", "group"), rate("step_tokens_total", "group")
    rows, steps = rate("all2all_rows_total", "group"), rate("steps_total", "group")
    by_layer = busiest_over_mean(rate("expert_tokens_total", "group, layer, rank"), "group, layer")
    accepted, drafted = (
        rate(f"{kind}_tokens_total", "position") for kind in ("accepted_draft", "draft")
    )
    return [
        panel(
            "Steps",
            "ops",
            "Eager steps are those too large for a graph.",
            {"{{mode}}": rate("steps_total", "mode"), "idle": rate("idle_steps_total")},
        ),
        panel(
            "Padding",
            "percentunit",
            "The share of a step's tokens that only fill it to its bucket.",
            {"group {{group}}": f"{padding} / ({padding} + {real})"},
        ),
        panel(
            "Compiled while serving",
            "short",
            "It should stay at 0.",
            {"kernels": "sum(@late_compiles_total)"},
        ),
        panel(
            "R",
            "short",
            "The mean rows that a rank may send in an all-to-all, and those that held a token.",
            {
                "R, group {{group}}": f"{rows} / {steps}",
                "used, group {{group}}": f"{rate('all2all_tokens_total', 'group')} / {steps}",
            },
        ),
        panel(
            "Imbalance of sent tokens",
            "short",
            "The busiest shard's tokens over the mean. 1 is even.",
            {
                "group {{group}}": busiest_over_mean(
                    rate("step_tokens_total", "group, shard"), "group"
                )
            },
        ),
        panel(
            "Imbalance of expert work",
            "short",
            "The busiest rank's expert tokens over the mean. Needs expert parallelism.",
            {
                "mean layer, group {{group}}": f"avg by (group) ({by_layer})",
                "worst layer, group {{group}}": f"max by (group) ({by_layer})",
            },
        ),
        panel(
            "Expert load",
            "short",
            "Tokens a second through each rank's experts. Needs expert parallelism.",
            {"group {{group}}, rank {{rank}}": rate("expert_tokens_total", "group, rank")},
        ),
        panel(
            "Expert moves",
            "ops",
            "Experts that balancing copied.",
            {"group {{group}}": rate("expert_moves_total", "group")},
        ),
        panel(
            "Draft acceptance",
            "percentunit",
            "By position in the draft. Needs speculation.",
            {"position {{position}}": f"{accepted} / {drafted}"},
        ),
    ]


def roles() -> list[timeseries.Panel]:
    def by_role(series: str) -> dict[str, str]:
        return {"{{role}}": f"sum by (role) ({series} * on (group, shard) group_right @role)"}

    done = rate("transfers_total")
    return [
        panel("Shards", "short", "Those that serve now.", {"{{role}}": "sum by (role) (@role)"}),
        panel(
            "Computed tokens",
            "short",
            "A second, with drafts. Decode groups also compute short prompts.",
            by_role(rate("step_tokens_total", "group, shard")),
        ),
        panel(
            "Queues",
            "short",
            "Sequences that wait. The role with the queue needs more groups.",
            by_role("@sequences_waiting") | {"for pages": "sum(@sequences_transferring)"},
        ),
        panel(
            "Transfers",
            "reqps",
            "After a failed one, the decode group computes the prompt again. Its log says why.",
            {"done": done, "failed": rate("failed_transfers_total")},
        ),
        panel(
            "Transferred",
            "Bps",
            "Into the decode groups' ranks, which fetch only what they lack.",
            {"group {{group}}": rate("transferred_bytes_total", "group")},
        ),
        panel(
            "Wait for pages",
            "s",
            "The mean. It lies between a reply's first two tokens.",
            {"mean": f"{rate('transfer_seconds_total')} / {done}"},
        ),
    ]


def render(uid: str, title: str, panels: list[timeseries.Panel]) -> str:
    job = dashboard.QueryVariable("job").datasource(SOURCE)
    job.query("label_values(moesaic_groups, job)")
    job.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
    board = dashboard.Dashboard(title).uid(uid).tags(["moesaic"]).refresh("30s")
    board.time("now-1h", "now").tooltip(model.DashboardCursorSync.CROSSHAIR)
    board.with_variable(dashboard.DatasourceVariable("source").type("prometheus"))
    board.with_variable(job)
    for number, each in enumerate(panels, 1):
        board.with_panel(each.id(number))
    return json.dumps(board.build(), cls=JSONEncoder, indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    boards = {
        "moesaic-service": ("Moesaic: service", service()),
        "moesaic-experts": ("Moesaic: experts and graphs", experts_and_graphs()),
        "moesaic-roles": ("Moesaic: prefill and decode", roles()),
    }
    folder = ROOT / "helm" / "monitoring" / "dashboards"
    files = {folder / f"{uid}.json": render(uid, *board) for uid, board in boards.items()}
    write_or_check(files, folder.iterdir())
