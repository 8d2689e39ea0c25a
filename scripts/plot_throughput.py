"""Plots throughput against a user's speed: python -m scripts.plot_throughput OUT.svg < REPORTS

REPORTS are lines from `moesaic bench --json`. Each is printed as a table, and its workloads with
1,024 tokens in and 128 out are drawn. It needs matplotlib.
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot, ticker

from moesaic.bench.table import as_table

# vLLM 0.26 on an H200, as in docs/performance.md: the decode step in ms, and output tokens/s.
PEER_AT_64_STREAMS = {
    "llama-3.1-8b": (7.37, 3358),
    "qwen3-30b-a3b": (18.4, 2523),
    "qwen3.5-0.8b": (3.84, 11033),
    "qwen3.5-35b-a3b": (19.4, 2347),
}


def main(target: str) -> None:
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "moesaic"}
    figure, axes = pyplot.subplots(figsize=(9, 6), layout="constrained")
    for report in map(json.loads, sys.stdin):
        print(as_table(report), end="\n\n", flush=True)
        name = Path(report["model"]).name
        rows = [r for r in report["workloads"] if (r["input_len"], r["output_len"]) == (1024, 128)]
        if not rows:
            continue
        rows.sort(key=lambda row: row["streams"])
        points = [(1e3 / row["decode_step_ms"], row["output_tokens_per_s"]) for row in rows]
        [line] = axes.plot(*zip(*points, strict=True), marker="o", label=name)
        for row, point in zip(rows, points, strict=True):
            axes.annotate(row["streams"], point, (4, 4), textcoords="offset points", size=8)
        if name in PEER_AT_64_STREAMS:
            step_ms, rate = PEER_AT_64_STREAMS[name]
            axes.plot(1e3 / step_ms, rate, "x", color=line.get_color())
    axes.plot([], "kx", label="vLLM 0.26 on an H200, 64 streams")
    axes.set(title=f"{report['device']}, by the number of streams", xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.set(major_formatter="{x:,.0f}", minor_formatter=ticker.NullFormatter())
    axes.set(xlabel="Tokens/s of one stream, decoding", ylabel="Output tokens/s, prefill included")
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(sys.argv[1])
