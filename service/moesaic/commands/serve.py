"""`moesaic serve`: one machine, one command."""

import argparse
import logging
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from moesaic.commands.flags import add_settings_flags
from moesaic.commands.launch.flag import Launch
from moesaic.commands.launch.line import read_launch, take_effect
from moesaic.commands.terminal import logging_as_asked
from moesaic.core.errors import MoesaicError, StartupError
from moesaic.core.settings import CLUSTER_SETTINGS, Settings
from moesaic.host.ports import hold_port
from moesaic.router.api.keys import ADMIN_KEYS_VARIABLE, KEYS_VARIABLE

logger = logging.getLogger("moesaic")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags, for --help only. argparse stops at a first fault, so `run` reads them."""
    add_settings_flags(parser, Settings.model_fields.keys() - CLUSTER_SETTINGS)
    parser.add_argument(
        "--api-key",
        nargs="+",
        metavar="KEY",
        help=f"Keys that clients must send. Others can see a flag, so prefer {KEYS_VARIABLE}.",
    )
    parser.add_argument(
        "--admin-key",
        nargs="+",
        metavar="KEY",
        help=f"Keys for the routes that change the server. Prefer {ADMIN_KEYS_VARIABLE}.",
    )
    parser.add_argument("--config", metavar="FILE", help="Flags in YAML. The command line wins.")
    parser.epilog = "The flags of `vllm serve` work too, or say what is lacking: see docs/vllm.md."


def run(args: argparse.Namespace) -> int:
    launch = read_launch(args.words)
    with logging_as_asked(launch) as log_format:
        try:
            _serve(launch)
        except Exception as error:
            if log_format != "json":
                raise
            logger.setLevel(logging.ERROR)  # no level hides why the server ends
            logger.error("%s", error, exc_info=not isinstance(error, MoesaicError))
            return 1
    return 0


def _serve(launch: Launch) -> None:
    started = time.monotonic()
    settings = take_effect(launch)
    for key in sorted(settings.prefill_keys & CLUSTER_SETTINGS):
        raise StartupError(f"--prefill-config has {key}, which needs a cluster: see serve deploy.")
    # These are too slow to import for --help.
    from moesaic.cluster.local.ports import resolve_host
    from moesaic.cluster.local.supervisor import serve_locally
    from moesaic.commands.banner import banner

    if settings.log_format == "json":  # or each of its warnings would come twice
        logging.getLogger("huggingface_hub").handlers.clear()

    def announce(settings: Settings, model_folder: Path) -> None:
        seconds = time.monotonic() - started
        if settings.log_format == "json":
            logger.info("Serving %s, ready in %.1f s", settings.model_name, seconds)
        else:
            print(banner(settings, model_folder, seconds), flush=True)

    with _grpc_port(settings, resolve_host(settings.host)) as port:
        serve_locally(settings.model_copy(update={"grpc_port": port}), on_ready=announce)


@contextmanager
def _grpc_port(settings: Settings, host: str) -> Iterator[int]:
    """Hold the gRPC port, or any free one if the default is taken.

    A line that was written for vLLM names only the HTTP port.
    """
    port = settings.grpc_port
    with ExitStack() as held:
        if "grpc_port" not in settings.model_fields_set:
            try:
                if port == settings.port:
                    raise OSError
                # Nothing listens on the port until the server is ready. This name is taken at once.
                held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0moesaic {host} {port}")
                held.enter_context(hold_port(host, port))
            except OSError:
                with suppress(OSError):  # the host is at fault, which is reported next
                    port = held.enter_context(hold_port(host))
                    logger.warning("Port %d is taken, so gRPC is on %d.", settings.grpc_port, port)
        yield port
