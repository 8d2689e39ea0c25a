"""Regenerate the gRPC code under service/moesaic/rpc from protos/, or check that it is current."""

import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from scripts.generated import ROOT, write_or_check

PROTOS = ROOT / "protos"
TARGET = ROOT / "service" / "moesaic" / "rpc"
# Generated code refuses runtimes older than its generator, so this is the oldest that we support.
GENERATOR_VERSION = "1.76.0"
HEADER = (
    "# Written by scripts/generate_protos.py.\n# ruff: noqa\n# fmt: off\n# mypy: ignore-errors\n"
)


def generate() -> dict[Path, str]:
    sources = sorted(str(path.relative_to(PROTOS)) for path in PROTOS.rglob("*.proto"))
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [f"--{kind}_out={scratch}" for kind in ("python", "pyi", "grpc_python")]
        command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *sources]
        subprocess.run(command, cwd=PROTOS, check=True)
        package = Path(scratch, "moesaic")
        return {
            TARGET / path.relative_to(package): HEADER + move_into_rpc(path.read_text())
            for path in package.rglob("*_pb2*")
        }


def move_into_rpc(code: str) -> str:
    """Rename the Python modules moesaic.X to moesaic.rpc.X. Names on the wire stay."""
    code = re.sub(r"^from moesaic\.", "from moesaic.rpc.", code, flags=re.MULTILINE)
    return re.sub(r"'moesaic\.([\w.]+_pb2)'", r"'moesaic.rpc.\1'", code)


if __name__ == "__main__":
    if version("grpcio-tools") != GENERATOR_VERSION:
        sys.exit(f"This needs grpcio-tools=={GENERATOR_VERSION}.")
    write_or_check(generate(), TARGET.glob("*/*_pb2*"))
