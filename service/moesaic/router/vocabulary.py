"""The bytes that each token stands for."""

import json
import re
from collections.abc import Iterable
from functools import cache

from tokenizers import Tokenizer

from moesaic.weights.byte_level import BYTE_OF_CHARACTER

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """A token's bytes do not depend on its neighbours, so detokenising is one look-up a token.

    Without a tokenizer, and beyond its last id, tokens have no bytes.
    """

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._special_ids: dict[int, str] = {}
        self._decoders: set[str] = set()
        if tokenizer is not None:
            added = tokenizer.get_added_tokens_decoder()
            self._special_ids = {
                id_: token.content for id_, token in added.items() if token.special
            }
            if tokenizer.decoder is not None:
                decoder = json.loads(tokenizer.decoder.__getstate__())
                self._decoders = {part["type"] for part in decoder.get("decoders", [decoder])}
        # Filled on demand, which keeps start-up quick.
        self.token_bytes = cache(self._token_bytes)
        self.special_ids_except = cache(self._special_ids_except)

    def decode(self, token_ids: Iterable[int]) -> str:
        """Special tokens are kept."""
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def label(self, token_id: int) -> str:
        """How logprobs name a token. Part of a character is spelt as OpenAI spells it."""
        data = self.token_bytes(token_id)
        try:
            return data.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _special_ids_except(self, tags: tuple[str, ...]) -> frozenset[int]:
        return frozenset(id_ for id_, text in self._special_ids.items() if text not in tags)

    def _token_bytes(self, token_id: int) -> bytes:
        if self._tokenizer is None:
            return b""
        token: str | None = self._tokenizer.id_to_token(token_id)
        if token is None:
            return b""
        if token_id in self._special_ids:
            return token.encode()
        if "ByteLevel" in self._decoders:
            if all(character in BYTE_OF_CHARACTER for character in token):
                return bytes(BYTE_OF_CHARACTER[character] for character in token)
            return token.encode()  # an added token
        if "ByteFallback" in self._decoders and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # Decoders strip the first token's space, so see what a second copy adds.
        once: str = self._tokenizer.decode([token_id])
        twice: str = self._tokenizer.decode([token_id, token_id])
        return twice[len(once) :].encode()
