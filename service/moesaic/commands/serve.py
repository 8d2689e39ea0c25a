"""`moesaic serve`: one machine, one command."""

import argparse
import logging
import os
import time
from pathlib import Path

from moesaic.core.flags import add_settings_flags, settings_from_flags
from moesaic.core.logs import formatter
from moesaic.core.settings import CLUSTER_SETTINGS, Settings
from moesaic.router.keys import KEYS_VARIABLE

logger = logging.getLogger("moesaic")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser, Settings.model_fields.keys() - CLUSTER_SETTINGS)
    parser.add_argument(
        "--api-key",
        action="extend",
        nargs="+",
        metavar="KEY",
        help=f"Keys that clients must send. Others can see a flag, so prefer {KEYS_VARIABLE}.",
    )


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()
    settings = settings_from_flags(args)
    if args.api_key:
        os.environ[KEYS_VARIABLE] = " ".join(args.api_key)
    _show_progress(settings)
    # These are too slow to import for --help.
    from moesaic.cluster.local.supervisor import serve_locally
    from moesaic.commands.banner import banner

    def announce(settings: Settings, model_folder: Path) -> None:
        seconds = time.monotonic() - started
        if settings.log_format == "json":
            logger.info("Serving %s, ready in %.1f s", settings.model_name, seconds)
        else:
            print(banner(settings, model_folder, seconds), flush=True)

    serve_locally(settings, on_ready=announce)
    return 0


def _show_progress(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(formatter(settings.log_format))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
