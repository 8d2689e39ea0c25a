"""`moesaic serve`: one machine, one command."""

import argparse
import logging
import time
from pathlib import Path

from moesaic.core.flags import add_settings_flags, settings_from_flags
from moesaic.core.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()
    settings = settings_from_flags(args)
    _show_progress()
    # These are too slow to import for --help.
    from moesaic.cluster.local.supervisor import serve_locally
    from moesaic.commands.banner import banner

    def announce(settings: Settings, model_folder: Path) -> None:
        print(banner(settings, model_folder, time.monotonic() - started), flush=True)

    serve_locally(settings, on_ready=announce)
    return 0


def _show_progress() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("moesaic")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
