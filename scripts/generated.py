"""Keeps committed files equal to what a script makes."""

import argparse
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def write_or_check(wanted: Mapping[Path, str], existing: Iterable[Path]) -> None:
    """`existing` are the script's files as they stand. Those that are not wanted are removed."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--check", action="store_true", help="write nothing; fail if stale")
    present = {path: path.read_text() for path in existing}
    stale = sorted(path for path in {*wanted, *present} if wanted.get(path) != present.get(path))
    if parser.parse_args().check and stale:
        names = ", ".join(str(path.relative_to(ROOT)) for path in stale)
        sys.exit(f"Stale: {names}. Run `make generate`.")
    for path in stale:
        if path in wanted:
            path.write_text(wanted[path])
        else:
            path.unlink()
