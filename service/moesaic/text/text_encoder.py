"""Tokenises text, and remembers long texts in pieces, so that a chat's turn costs its new text."""

import sys
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from cachetools import LRUCache
from tokenizers import Tokenizer

from moesaic.core.packed_ids import ID_BYTES, PackedIds
from moesaic.text.quoting import TokenQuoter
from moesaic.text.seams import LETTER, find_seams

PIECE_CHARS = 2048  # a piece ends at the first seam after so many
REMEMBERED_BYTES = 128 * 2**20  # about 14 million tokens of English or code
_ENTRY_BYTES = 400  # beside its text and its ids


class _Remembered(NamedTuple):
    ids: bytes
    size: int  # in memory, with its key


class TextEncoder:
    """Gives the ids that the tokenizer gives for the whole text. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, quoter: TokenQuoter) -> None:
        self._tokenizer, self._quoter = tokenizer, quoter
        self._lock = threading.Lock()
        # By salt, whether the piece follows a seam, and its text.
        self._pieces: LRUCache[tuple[bytes, bool, str], _Remembered] = LRUCache(
            REMEMBERED_BYTES, lambda piece: piece.size
        )
        self._seams = find_seams(tokenizer)

    def encode(
        self, text: str, *, add_special_tokens: bool = False, salt: bytes | None = None
    ) -> PackedIds:
        """Only texts of one `salt` share pieces, since time tells of a hit. None keeps nothing."""
        pieces = self._cut(text)
        if len(pieces) == 1:
            return PackedIds(self._tokenize(pieces, add_special_tokens)[0])
        # The last piece will grow, and may be short enough to guess.
        keys = [] if salt is None else [(salt, n > 0, each) for n, each in enumerate(pieces[:-1])]
        with self._lock:
            found = {n: hit.ids for n, key in enumerate(keys) if (hit := self._pieces.get(key))}
        missing = [n for n in range(len(pieces)) if n not in found]
        # After a letter, a piece gets no prefix space, and keeps the space that it has.
        texts = [LETTER + pieces[n] if n else pieces[n] for n in missing]
        before, lead, after = self._around_a_letter
        for n, ids in zip(missing, self._tokenize(texts, False), strict=True):
            found[n] = ids[lead:] if n else ids
        with self._lock:
            for n in missing[:-1] if keys else ():
                size = sys.getsizeof(pieces[n]) + len(found[n]) + _ENTRY_BYTES
                if size <= self._pieces.maxsize:
                    self._pieces[keys[n]] = _Remembered(found[n], size)
        parts = [found[n] for n in range(len(pieces))]
        return PackedIds(b"".join([before, *parts, after] if add_special_tokens else parts))

    def _cut(self, text: str) -> list[str]:
        pieces, start = [], 0
        while seam := self._seams.search(text, start + PIECE_CHARS):
            pieces.append(text[start : seam.end()])
            start = seam.end()
        return [*pieces, text[start:]]

    def _tokenize(self, texts: Sequence[str], add_special_tokens: bool) -> list[bytes]:
        quoter = self._quoter
        # The batch call releases the GIL.
        plain = iter(
            self._tokenizer.encode_batch_fast(
                [text for text in texts if not quoter.has_quotes(text)],
                add_special_tokens=add_special_tokens,
            )
        )
        return [
            PackedIds.of(quoter.encode(text) if quoter.has_quotes(text) else next(plain).ids).data
            for text in texts
        ]

    @cached_property
    def _around_a_letter(self) -> tuple[bytes, int, bytes]:
        """The special tokens before a text, the bytes of `LETTER`'s own, and those after."""
        encoding = self._tokenizer.encode(LETTER)
        own = [n for n, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        data = PackedIds.of(encoding.ids).data
        return data[: ID_BYTES * own[0]], ID_BYTES * len(own), data[ID_BYTES * (own[-1] + 1) :]
