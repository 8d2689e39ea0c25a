"""The flags of `moesaic bench`."""

import argparse
import json
import logging

from moesaic.bench.arguments import count, positive, workload
from moesaic.bench.workload import Workload
from moesaic.core.flags import add_settings_flags, settings_from_flags
from moesaic.core.settings import GROUP_SETTINGS, SERVER_SETTINGS, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work",
        type=workload,
        action="append",
        metavar="STREAMS:IN:OUT",
        help="Streams at once, and each one's tokens in and out. May be repeated. "
        "Default: 1:1024:128 and 64:1024:128.",
    )
    parser.add_argument(
        "--rounds", type=count, default=3, metavar="N", help="Timed rounds. Default: 3."
    )
    parser.add_argument("--url", help="Measure the server at this address, not an engine.")
    parser.add_argument(
        "--ceilings",
        type=positive,
        nargs=2,
        metavar=("TB/S", "TFLOP/S"),
        help="The device's copy and matrix rates, for the floors. Default: measured here.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON, not a table.")
    add_settings_flags(parser, Settings.model_fields.keys() - SERVER_SETTINGS - GROUP_SETTINGS)


def run(args: argparse.Namespace) -> int:
    settings = settings_from_flags(args)
    from moesaic.bench import floors, report  # torch is slow to import, and --help needs none

    logging.basicConfig(format="%(message)s")
    logging.getLogger("moesaic").setLevel(logging.INFO)
    workloads = args.work or [Workload(1, 1024, 128), Workload(64, 1024, 128)]
    ceilings = args.ceilings and floors.Ceilings(*(1e12 * rate for rate in args.ceilings))
    if args.url:
        url = args.url if "://" in args.url else f"http://{args.url}"
        figures = report.bench_server(settings, url, workloads, args.rounds, ceilings)
    else:
        figures = report.bench_engine(settings, workloads, args.rounds, ceilings)
    print(json.dumps(figures) if args.json else report.as_table(figures))
    return 0
