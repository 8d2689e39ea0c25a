"""`moesaic run-batch`: answers a file of requests, with a model of its own or with a server."""

import argparse
import asyncio
import logging
import os
import signal
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from moesaic.commands.arguments import count
from moesaic.commands.launch.flag import Launch
from moesaic.commands.launch.line import read_launch, settings_of, take_effect
from moesaic.commands.terminal import logging_as_asked
from moesaic.core.errors import MoesaicError
from moesaic.offline.batch.files import STDOUT, Output
from moesaic.offline.batch.results import Earlier
from moesaic.offline.batch.run import Summary, Target, run_batch
from moesaic.router.api.keys import CLIENT_KEY_VARIABLE, client_headers

logger = logging.getLogger("moesaic")

_CONCURRENCY = 512
_WITH_A_SERVER = {"api-key", "recovery-timeout", "log-level", "log-format"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MoesaicError(f"{message}. See `moesaic run-batch --help`.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add its own flags. `run` reads the others as `moesaic serve` does."""
    flags = {
        "-i --input-file": "Requests in OpenAI's batch format: a path, a URL to GET, or -.",
        "-o --output-file": "Their results, in the same order: a path, a URL to PUT, or -.",
        "--output-tmp-dir": "A folder for temporary files. Default: the output's.",
        "--server": "Send the requests to this URL, and load no model.",
        "--max-concurrency": f"Sequences in flight at that server. Default: {_CONCURRENCY}.",
        "--keep-matching": "Keep earlier results of unchanged lines, of any model. Drop the rest.",
        "--overwrite": "Replace an existing output.",
        "--enable-metrics": "Serve /metrics on --host and --port.",
        "--url": argparse.SUPPRESS,  # vLLM's older name for that host
    }
    earlier = parser.add_mutually_exclusive_group()
    for spellings, text in flags.items():
        names = spellings.split()
        if names[0] in ("--keep-matching", "--overwrite"):
            earlier.add_argument(*names, action="store_true", help=text)
        elif names[0] == "--enable-metrics":
            parser.add_argument(*names, action="store_true", help=text)
        else:
            kind = count if names[0] == "--max-concurrency" else str
            parser.add_argument(*names, type=kind, required=len(names) > 1, help=text)
    parser.epilog = (
        "Without --server, name a model with --model. The flags of `moesaic serve` apply to it. "
        f"With --server, the key is {CLIENT_KEY_VARIABLE} or --api-key, and --recovery-timeout is "
        "how long the server may be away. After a stop, the same command resumes."
    )


def run(args: argparse.Namespace) -> int:
    add_arguments(parser := _Parser(allow_abbrev=False, add_help=False))
    own, rest = parser.parse_known_args(list(map(_with_dashes, args.words)))
    launch = read_launch(rest)
    with logging_as_asked(launch) as log_format:
        if log_format == "json" and own.output_file in STDOUT:
            raise MoesaicError("--log-format json takes over standard output. Name a file for -o.")
        target = _remote(own, launch) if own.server else _local(own, launch)
        try:
            summary = _run(own, target)
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                raise
            raise MoesaicError(f"{error.filename or 'The batch'}: {error.strerror}") from None
        except UnicodeError as error:
            raise MoesaicError(f"The input is not whole UTF-16: {error}") from None
        except sqlite3.OperationalError as error:
            raise MoesaicError(f"Cannot index the batch: {error}. Set TMPDIR.") from None
        lines, failed = summary.lines, summary.failed
        logger.info("Wrote %d lines: %d succeeded, and %d failed.", lines, lines - failed, failed)
    return int(lines == failed)


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    dashed = flag.startswith("--") and "." not in flag  # JSON's keys keep their underscores
    return flag.replace("_", "-") + equals + value if dashed else word


def _run(own: argparse.Namespace, target: Target) -> Summary:
    output = Output(own.output_file, own.input_file, own.output_tmp_dir)
    with suppress(FileNotFoundError):
        if output.path and output.path.samefile(Path(own.input_file).expanduser()):
            raise MoesaicError("The output would replace the input. Name another file.")
    earlier: Earlier = "overwrite" if own.overwrite else "keep" if own.keep_matching else "refuse"
    with _ending_at_a_signal():
        return asyncio.run(run_batch(own.input_file, output, target, earlier))


@contextmanager
def _ending_at_a_signal() -> Iterator[None]:
    """End as a kill would, even within a download. The journal and the ranks are safe from it."""

    def end(number: int, _: object) -> None:
        try:
            logger.warning("Stopped. The same command resumes the batch.")
        finally:
            os._exit(128 + number)

    with ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.signal(number, end))
        yield


def _local(own: argparse.Namespace, launch: Launch) -> Target:
    if "://" in (own.url or ""):
        raise MoesaicError("--url is the host of the metrics, as in vLLM. Did you mean --server?")
    if own.max_concurrency:
        raise MoesaicError("--max-concurrency needs --server. Here, pass --max-num-seqs.")
    if "model" not in launch.given and not launch.refusals:
        raise MoesaicError("Name a model with --model, or a running server with --server.")
    settings = take_effect(launch)
    from moesaic.offline.batch.local import LocalTarget  # too slow to import for --help

    metrics_address = own.url or settings.host, settings.port
    return LocalTarget(settings, metrics_address if own.enable_metrics else None)


def _remote(own: argparse.Namespace, launch: Launch) -> Target:
    unused = sorted(launch.given.keys() - _WITH_A_SERVER) + ["enable-metrics"] * own.enable_metrics
    if unused:
        raise MoesaicError(
            f"--{unused[0]} is for a model that run-batch loads itself, so it cannot go with "
            "--server. Each line's body names its model."
        )
    launch.given["model"] = "MODEL"
    patience_s = settings_of(launch).recovery_timeout
    from moesaic.offline.batch.remote import RemoteTarget

    headers = client_headers(launch.given.get("api-key", [None])[0])
    return RemoteTarget(own.server, headers, own.max_concurrency or _CONCURRENCY, patience_s)
