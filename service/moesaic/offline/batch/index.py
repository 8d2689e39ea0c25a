"""A batch's requests, and where their results lie. It is on disk, so its size costs no memory."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from moesaic.offline.batch.lines import Request

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE requests (number INTEGER PRIMARY KEY, custom_id, digest, url, sequences, "order",
        model, problem, start, size);
    CREATE UNIQUE INDEX ids ON requests (custom_id) WHERE problem IS NULL;
    CREATE TABLE results (number INTEGER PRIMARY KEY, fd, start, size);
"""
_UNANSWERED = """FROM requests
    WHERE (problem IS NULL) = ? AND number NOT IN (SELECT number FROM results)"""


class Place(NamedTuple):
    """Some bytes of an open file."""

    fd: int
    start: int
    size: int

    def read(self) -> bytes:
        return os.pread(self.fd, self.size, self.start)


class Index:
    def __init__(self, requests: Iterable[Request], bodies: BinaryIO) -> None:
        """Take in all requests. Their bodies go to an empty file, so the input may then change."""
        self._database, self._bodies = sqlite3.connect(""), bodies  # "" is a temporary file
        self._database.executescript(_TABLES)
        self.lines = 0
        for request in requests:
            self._add(request)
            self.lines += 1
        bodies.flush()

    def close(self) -> None:
        self._database.close()

    def find(self, custom_id: str) -> tuple[int, str, str]:
        """Return the number, the digest and the model of the sound line with this id, or blanks."""
        query = "SELECT number, digest, model FROM requests WHERE custom_id = ? AND problem IS NULL"
        return self._database.execute(query, [custom_id]).fetchone() or (0, "", "")

    def set_result(self, number: int, place: Place) -> None:
        self._database.execute("REPLACE INTO results VALUES (?, ?, ?, ?)", (number, *place))

    def count_unanswered(self, *, sound: bool) -> int:
        return int(self._database.execute(f"SELECT count(*) {_UNANSWERED}", [sound]).fetchone()[0])

    def unanswered(self, *, sound: bool) -> Iterator[Request]:
        """Yield the sound lines without a result, or the others, by adapter and prefix."""
        query = f"""SELECT number, custom_id, digest, url, sequences, "order", model, problem,
            start, size {_UNANSWERED} ORDER BY model, "order", number"""
        for *fields, start, size in self._database.execute(query, [sound]):
            fields.insert(4, Place(self._bodies.fileno(), start, size).read())
            yield Request(*fields)

    def results(self) -> Iterator[Place]:
        """Yield where each result lies, in the input's order."""
        query = "SELECT fd, start, size FROM results ORDER BY number"
        return map(Place._make, self._database.execute(query))

    def _add(self, request: Request) -> None:
        row = (*request[:4], *request[5:], self._bodies.tell(), len(request.body))
        try:
            self._database.execute("INSERT INTO requests VALUES (?,?,?,?,?,?,?,?,?,?)", row)
        except sqlite3.IntegrityError:
            first, *_ = self.find(request.custom_id)
            self._add(request._replace(problem=f"custom_id: is the same as in line {first}"))
        else:
            self._bodies.write(request.body)
