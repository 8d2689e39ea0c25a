"""The flags of `moesaic bench`."""

import argparse
import asyncio
import json
import logging
from typing import TYPE_CHECKING

from moesaic.bench.chats import run_chats
from moesaic.bench.table import Report, as_table
from moesaic.bench.workload import Workload
from moesaic.commands.arguments import any_work, count, positive
from moesaic.commands.flags import add_settings_flags, settings_from_flags
from moesaic.core.errors import StartupError
from moesaic.core.settings import GROUP_SETTINGS, SERVER_SETTINGS, Settings
from moesaic.core.step import MAX_DRAFTS
from moesaic.router.api.keys import CLIENT_KEY_VARIABLE, client_headers

if TYPE_CHECKING:
    from moesaic.bench.floors import Ceilings

_USUAL_WORK = (Workload(1, 1024, 128), Workload(64, 1024, 128))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work",
        type=any_work,
        action="append",
        metavar="STREAMS:IN:OUT[:OPTION]",
        help="Streams at once, and each one's tokens in and out. Options: shared=N for a cached "
        "prefix, adapters=N for so many random ones, rate=R for so many prompts a second, and "
        "chat, nucleus or logprobs for sampling. Or chats: agents:CHATS:START:END[:pause=S], "
        "or evicted:LENGTH:NEW for a turn of one that has left the device. May be repeated. "
        "Default: 1:1024:128 and 64:1024:128.",
    )
    parser.add_argument(
        "--rounds", type=count, default=3, metavar="N", help="Timed rounds. Default: 3."
    )
    parser.add_argument(
        "--force-tokens",
        type=positive,
        metavar="X",
        help="Accept drafts, right or wrong, so that a step with drafts yields X tokens a stream "
        "on average, such as 3.0. The text is then nonsense, so a server cannot do this.",
    )
    parser.add_argument("--url", help="Measure the server at this address, not an engine.")
    parser.add_argument(
        "--engine", action="store_true", help="Run chats on a bare engine, and start no server."
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="Time one rank of the layout that the settings give, with stand-ins for its peers, "
        "and model its links. --work is then one shard's.",
    )
    parser.add_argument(
        "--gpus-per-node", type=count, metavar="N", help="For --rehearse's links. Default: 8."
    )
    parser.add_argument(
        "--ceilings",
        type=positive,
        nargs=2,
        metavar=("TB/S", "TFLOP/S"),
        help="The device's copy and matrix rates, for the floors. Default: measured here.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON, not a table.")
    parser.add_argument(
        "--api-key", metavar="KEY", help=f"For --url. Default: ${CLIENT_KEY_VARIABLE}."
    )
    parser.add_argument(
        "--faults",
        type=count,
        metavar="N",
        help="Start a server, and kill or freeze this many ranks under one workload, by default "
        "32:64:64. It then defaults to 2 groups of 2 ranks, in float32.",
    )
    add_settings_flags(parser, Settings.model_fields.keys() - SERVER_SETTINGS)


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("moesaic").setLevel(logging.INFO)
    if args.force_tokens and (args.url or args.faults):
        raise StartupError("--force-tokens needs an engine of its own: no server forces drafts.")
    if args.force_tokens and not 1 <= args.force_tokens <= 1 + MAX_DRAFTS:
        raise StartupError(f"--force-tokens must be from 1 to {1 + MAX_DRAFTS}.")
    if args.engine and (args.url or args.faults):
        raise StartupError("--engine starts no server, so it takes neither --url nor --faults.")
    if args.url and "://" not in args.url:
        args.url = f"http://{args.url}"
    streams = [work for work in args.work or () if isinstance(work, Workload)]
    if any(work.adapters for work in streams) and (args.url or args.faults or args.rehearse):
        raise StartupError("--work with adapters takes no --url, --faults or --rehearse.")
    if args.gpus_per_node and not args.rehearse:
        raise StartupError("--gpus-per-node needs --rehearse.")
    if (args.rehearse or args.faults) and any(work.rate for work in streams):
        raise StartupError("--rehearse and --faults take no --work with a rate.")
    if args.rehearse:
        figures = _rehearsed(args)
    elif any(not isinstance(work, Workload) for work in args.work or ()):
        figures = asyncio.run(_with_chats(args))
    else:
        figures = _with_faults(args) if args.faults else _for_speed(args)
    print(json.dumps(figures) if args.json else as_table(figures))
    return 1 if figures.get("lost") or figures.get("differing") else 0


async def _with_chats(args: argparse.Namespace) -> Report:
    from moesaic.bench import chat_targets

    if args.faults or args.force_tokens or any(isinstance(work, Workload) for work in args.work):
        raise StartupError("Chats take no --faults, no --force-tokens and no --work of streams.")
    settings = _one_ranks_settings(args) if args.url or args.engine else settings_from_flags(args)
    if args.url:
        opening = chat_targets.running_server(args.url, client_headers(args.api_key))
    else:
        opening = (chat_targets.bare_engine if args.engine else chat_targets.started_server)(
            settings
        )
    async with opening as target:
        return {"model": settings.model} | await run_chats(target, args.work, args.rounds)


def _with_faults(args: argparse.Namespace) -> Report:
    from moesaic.bench import faults

    if args.url or len(args.work or ()) > 1:
        raise StartupError(
            "--faults starts a server of its own, for one --work. It takes no --url."
        )
    defaults = {name: value for name, value in faults.DEFAULTS.items() if name not in args}
    settings, [work] = settings_from_flags(args, **defaults), args.work or [Workload(32, 64, 64)]
    if not 2 <= settings.groups <= work.streams:
        raise StartupError("--faults needs two groups or more, and a stream for each.")
    return faults.bench_faults(settings, work, args.faults)


def _rehearsed(args: argparse.Namespace) -> Report:
    settings, workloads = settings_from_flags(args), args.work or _USUAL_WORK
    if args.url or args.faults or args.engine or settings.groups > 1:
        raise StartupError("--rehearse runs one rank: no --url, --faults, --engine or --groups.")
    if not all(isinstance(work, Workload) and work.output_len > 1 for work in workloads):
        raise StartupError("--rehearse times decode steps: give --work streams with an OUT over 1.")
    if settings.speculative_model and settings.asked_drafter:
        raise StartupError("--rehearse cannot count the exchanges of a --speculative-model.")
    from moesaic.bench import floors, rehearsal, report

    ceilings = _ceilings(args) or floors.measure_ceilings(*report.describe(settings)[1:])
    return rehearsal.rehearse(
        settings, workloads, args.rounds, ceilings, args.gpus_per_node or 8, args.force_tokens
    )


def _ceilings(args: argparse.Namespace) -> "Ceilings | None":
    from moesaic.bench.floors import Ceilings

    return args.ceilings and Ceilings(*(1e12 * rate for rate in args.ceilings))


def _one_ranks_settings(args: argparse.Namespace) -> Settings:
    for name in sorted(GROUP_SETTINGS & vars(args).keys()):
        raise StartupError(
            f"--{name.replace('_', '-')} needs --faults. To time a group, serve it and pass --url. "
            "To time one of its ranks, pass --rehearse."
        )
    return settings_from_flags(args)


def _for_speed(args: argparse.Namespace) -> Report:
    settings = _one_ranks_settings(args)
    from moesaic.bench import report  # torch is slow to import, and --help needs none

    workloads, ceilings = args.work or _USUAL_WORK, _ceilings(args)
    if not args.url:
        return report.bench_engine(settings, workloads, args.rounds, ceilings, args.force_tokens)
    return report.bench_server(
        settings, args.url, client_headers(args.api_key), workloads, args.rounds, ceilings
    )
