"""The `moesaic` command."""

import argparse
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from moesaic import __version__
from moesaic.core.errors import MoesaicError

_COMMANDS = {
    "serve": ("moesaic.commands.serve", "Serve a model over HTTP and gRPC."),
    "chat": ("moesaic.commands.chat", "Talk to a running server."),
    "run-batch": ("moesaic.commands.run_batch", "Answer a file in OpenAI's batch format."),
    "bench": ("moesaic.commands.bench", "Measure the engine or a running server."),
    "plan": ("moesaic.commands.plan", "List the layouts of a model that fit some GPUs."),
    "precompile": ("moesaic.commands.precompile", "Build FlashInfer's modules, without a GPU."),
    "tune": ("moesaic.commands.tune", "Find the experts' quickest tile sizes for this GPU."),
    "doctor": ("moesaic.commands.doctor", "Check this machine, and say what to fix."),
}


def main() -> NoReturn:
    code = run(sys.argv[1:])
    if sys.argv[1] == "serve" and threading.active_count() > 1:
        # Python would wait for the threads of an interrupted download.
        sys.stderr.flush()
        os._exit(code)
    sys.exit(code)


def run(argv: Sequence[str]) -> int:
    argv = ["--help" if word.startswith("--help=") else word for word in argv]  # vLLM's --help=all
    if argv[:1] in (["serve"], ["run-batch"]) and {"-h", "--help"}.isdisjoint(argv):
        args = argparse.Namespace(subcommand=argv[0], words=argv[1:])
    else:
        args = _parser(argv).parse_args(argv)
    try:
        code: int = import_module(_COMMANDS[args.subcommand][0]).run(args)
    except MoesaicError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `moesaic chat hello | head -1`
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moesaic", description="An inference service for mixture-of-experts language models."
    )
    parser.add_argument("--version", action="version", version=f"moesaic {__version__}")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:  # only the chosen command is imported, so that help is instant
            import_module(module).add_arguments(command)
    return parser
