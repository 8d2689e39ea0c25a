"""A batch's results: those that earlier runs have left, and those of this one."""

import os
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import ExitStack
from typing import BinaryIO, Literal

from moesaic.core.errors import MoesaicError
from moesaic.offline.batch.files import Output
from moesaic.offline.batch.identity import Identity
from moesaic.offline.batch.index import Index, Place
from moesaic.offline.batch.lines import Result, read_result

# What to do with earlier results that do not match: stop, or drop them and keep the rest.
# `overwrite` also drops a finished output unread, and `keep` takes those of any model.
Earlier = Literal["refuse", "keep", "overwrite"]

_LINE_START = b'{"id":"moesaic-'
_CURES = (
    "Name another output, or pass --keep-matching to keep the results of unchanged lines, "
    "or --overwrite to replace them all."
)


class Results:
    """A result that failed is not resumed from: its line is tried again."""

    def __init__(self, output: Output, index: Index, model: Identity, earlier: Earlier) -> None:
        self._output, self._index, self._model, self._earlier = output, index, model, earlier
        self._journal = output.journal

    def resume(self, files: ExitStack) -> None:
        """Find the earlier results. Their files must stay open until `finish`."""
        output = self._output
        if output.path and output.path.exists() and self._earlier != "overwrite":
            for line, place in _lines_of(files.enter_context(output.path.open("rb"))):
                if result := read_result(line):
                    self._take(result, place, output.shown)
                elif line.removeprefix(BOM_UTF8).strip():
                    raise MoesaicError(
                        f"{output.shown} holds lines that run-batch did not write. "
                        "Name another output, or pass --overwrite to replace it."
                    )
        end = 0
        for line, place in _lines_of(self._journal):
            if not end and not _LINE_START.startswith(line.lstrip(b"\0")[: len(_LINE_START)]):
                raise MoesaicError(f"{output.journal_path} is in the way. Move or delete it.")
            if line.endswith(b"\n"):  # a kill can tear the last, and a power cut spoil others
                end = place.start + place.size
                if result := read_result(line):
                    self._take(result, place, str(output.journal_path))
        self._journal.truncate(end)
        self._journal.seek(0, os.SEEK_END)

    def add(self, number: int, line: bytes) -> None:
        place = Place(self._journal.fileno(), self._journal.tell(), len(line))
        self._journal.write(line)
        self._journal.flush()
        self._index.set_result(number, place)

    def finish(self) -> None:
        lines = (place.read().removeprefix(BOM_UTF8).strip() for place in self._index.results())
        self._output.finish(line + b"\n" for line in lines)

    def _take(self, result: Result, place: Place, source: str) -> None:
        if not result.succeeded:
            return
        number, digest, model = self._index.find(result.custom_id)
        if digest != result.digest:
            why = "whose line has changed" if digest else "which the input lacks"
            problem = f"has a result for {result.custom_id[:200]}, {why}"
        elif result.model != self._model.tag(model) and self._earlier != "keep":
            problem = "has results of another model, adapter or settings"
        else:
            self._index.set_result(number, place)
            return
        if self._earlier == "refuse":
            raise MoesaicError(f"{source} {problem}. {_CURES}")


def _lines_of(file: BinaryIO) -> Iterator[tuple[bytes, Place]]:
    start = file.seek(0)
    for line in file:
        yield line, Place(file.fileno(), start, len(line))
        start += len(line)
