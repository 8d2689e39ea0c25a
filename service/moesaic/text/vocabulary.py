"""Turns token ids into text."""

from collections.abc import Iterable
from functools import cache

from tokenizers import Tokenizer

from moesaic.text.token_bytes import TokenBytes


class Vocabulary:
    """Each token's bytes, so that detokenising is one look-up a token.

    Without a tokenizer, and beyond its last id, tokens have no bytes.
    """

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        added = {} if tokenizer is None else tokenizer.get_added_tokens_decoder()
        self._special_ids = {id_: token.content for id_, token in added.items() if token.special}
        # Filled on demand, which keeps start-up quick.
        self.token_bytes = cache(_no_bytes if tokenizer is None else TokenBytes(tokenizer))
        self.label, self.byte_values = cache(self._label), cache(self._byte_values)
        self.special_ids_except = cache(self._special_ids_except)

    def decode(self, token_ids: Iterable[int]) -> str:
        """Return the text of these ids, with their special tokens."""
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def _label(self, token_id: int) -> str:
        """How logprobs name a token. Part of a character is spelt as OpenAI spells it."""
        data = self.token_bytes(token_id)
        try:
            return data.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _byte_values(self, token_id: int) -> tuple[int, ...]:
        return tuple(self.token_bytes(token_id))

    def _special_ids_except(self, tags: tuple[str, ...]) -> frozenset[int]:
        return frozenset(id_ for id_, text in self._special_ids.items() if text not in tags)


def _no_bytes(token_id: int) -> bytes:
    return b""
