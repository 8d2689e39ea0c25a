"""Where a batch's lines come from and go to: files, pipes or URLs."""

import fcntl
import http.client
import io
import os
import shutil
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from typing import BinaryIO, Self

from moesaic.core.errors import MoesaicError

JOURNAL_SUFFIX = ".partial"
STDOUT = ("-", "/dev/stdout", "/dev/fd/1")
_SILENCE_S = 300
_UPLOAD_WAITS_S = (1, 4, 16)
_NETWORK_ERRORS = (OSError, http.client.HTTPException, ValueError)


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def _shown(name: str) -> str:
    return name.partition("?")[0] if is_url(name) else name  # the rest may be a signature


@contextmanager
def open_input(name: str, scratch: Path) -> Iterator[io.BufferedReader]:
    if not is_url(name):
        with open(0 if name == "-" else Path(name).expanduser(), "rb", closefd=name != "-") as file:
            yield file
        return
    with tempfile.TemporaryFile(dir=scratch) as copy:
        try:
            with urllib.request.urlopen(name, timeout=_SILENCE_S) as response:
                shutil.copyfileobj(response, copy)
                if response.length:
                    raise OSError("the download was cut short")
        except _NETWORK_ERRORS as error:
            raise MoesaicError(f"Cannot download {_shown(name)}: {error}") from None
        copy.seek(0)
        yield open(copy.fileno(), "rb", closefd=False)  # noqa: SIM115


class Output:
    """A batch's destination, and the journal in which results gather until all are there.

    Its block holds a lock on the journal, which the kernel drops if the run is killed.
    """

    journal: BinaryIO

    def __init__(self, name: str, source: str, tmp_dir: str | None) -> None:
        self._name, self.shown = name, _shown(name)
        path = Path(name).expanduser()
        is_stream = name in STDOUT or path.is_fifo() or path.is_char_device()
        self.path = None if is_stream or is_url(name) else path.resolve()
        if self.path and self.path.is_dir():
            raise MoesaicError(f"{name} is a folder. Name a file for the results.")
        if self.path and self.path.exists() and not os.access(self.path, os.W_OK):
            raise MoesaicError(f"{name} is read-only.")  # which would not stop a rename
        home = self.path.parent if self.path else Path()
        self.scratch = Path(tmp_dir).expanduser() if tmp_dir else home
        for folder in (home, self.scratch):
            folder.mkdir(parents=True, exist_ok=True)
        if self.path:  # whatever `tmp_dir` is, so that two runs on one file meet
            self.journal_path = self.path.with_name(self.path.name + JOURNAL_SUFFIX)
        else:  # by the input too, since runs side by side may all write to "-"
            tag = blake2b(os.fsencode(f"{_shown(source)}\0{self.shown}"), digest_size=8).hexdigest()
            self.journal_path = self.scratch / f"moesaic-batch-{tag}{JOURNAL_SUFFIX}"

    def __enter__(self) -> Self:
        while True:
            self.journal = open(self.journal_path, "a+b", opener=self._open_like_the_output)
            try:
                fcntl.flock(self.journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.journal.close()
                raise MoesaicError(f"Another run is writing {self.shown}.") from None
            if os.fstat(self.journal.fileno()).st_nlink:  # or its last holder has just removed it
                return self
            self.journal.close()

    def __exit__(self, *_: object) -> None:
        if not os.fstat(self.journal.fileno()).st_size:
            self.journal_path.unlink(missing_ok=True)
        with suppress(OSError):  # a full disk, of which a write has told
            self.journal.close()

    def finish(self, lines: Iterable[bytes]) -> None:
        """Write the whole output, and only then drop the journal."""
        if self.path:
            self._replace(self.path, lines)
        elif is_url(self._name):
            self._upload(lines)
        elif self._name in STDOUT:  # opened again, a file would lose what it holds
            sys.stdout.buffer.writelines(lines)
            sys.stdout.buffer.flush()
        else:
            with open(Path(self._name).expanduser(), "wb") as stream:
                stream.writelines(lines)
        self.journal.truncate(0)

    def _open_like_the_output(self, path: str, flags: int) -> int:
        """Results that are private in the output are so in the journal too."""
        mode = self.path.stat().st_mode if self.path and self.path.exists() else 0o666
        return os.open(path, flags, mode & 0o666 | 0o600)

    def _replace(self, path: Path, lines: Iterable[bytes]) -> None:
        whole = path.with_name(f".{path.name}.sorted")  # the next run reuses one that a kill left
        try:
            with whole.open("wb") as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(path, whole)
                file.writelines(lines)
                file.flush()
                os.fsync(file.fileno())
            whole.replace(path)
        finally:
            whole.unlink(missing_ok=True)

    def _upload(self, lines: Iterable[bytes]) -> None:
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            file.writelines(lines)
            # An empty type, since one that a signed URL does not expect fails its signature.
            headers = {"Content-Length": str(file.tell()), "Content-Type": ""}
            for wait_s in (0, *_UPLOAD_WAITS_S):
                time.sleep(wait_s)
                file.seek(0)
                try:
                    put = urllib.request.Request(self._name, file, headers, method="PUT")
                    urllib.request.urlopen(put, timeout=_SILENCE_S).close()
                    return
                except _NETWORK_ERRORS as error:
                    cause = error
                    if getattr(error, "code", 500) < 500:
                        break
        raise MoesaicError(f"Cannot upload to {self.shown}: {cause}")
