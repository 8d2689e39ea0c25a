"""`moesaic serve`: one machine, one command."""

import argparse
import json
import logging
import shlex
import time

from moesaic.cluster.local.ports import reachable_host
from moesaic.core.flags import add_settings_flags, settings_from_flags
from moesaic.core.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser)


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()
    settings = settings_from_flags(args)
    _show_progress()
    from moesaic.cluster.local.supervisor import serve_locally  # too slow to import for --help

    def announce(settings: Settings) -> None:
        print(_banner(settings, time.monotonic() - started), flush=True)

    serve_locally(settings, on_ready=announce)
    return 0


def _show_progress() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("moesaic")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def _banner(settings: Settings, seconds: float) -> str:
    url = f"http://{reachable_host(settings.host)}:{settings.port}"
    request = {
        "model": settings.model_name,
        "messages": [{"role": "user", "content": "Hello!"}],
        "max_tokens": 64,
    }
    return f"""
Serving {settings.model_name}, ready in {seconds:.1f} s

  HTTP  http://{settings.host}:{settings.port}
  gRPC  {settings.host}:{settings.grpc_port}

Try it:

  curl {url}/v1/chat/completions -H 'Content-Type: application/json' \\
    -d {shlex.quote(json.dumps(request))}

  moesaic chat --url {url}
"""
