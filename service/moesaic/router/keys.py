"""API keys. They come from the environment, since Serve logs and shows an application's args."""

import hashlib
import hmac
import os

from moesaic.core.errors import StartupError
from moesaic.router.errors import UnauthenticatedError

KEYS_VARIABLE = "MOESAIC_API_KEYS"


class ApiKeys:
    """Admits everyone if the variable is not set."""

    def __init__(self) -> None:
        text = os.environ.get(KEYS_VARIABLE)
        keys = (text or "").replace("\ufeff", "").replace(",", " ").split()
        if text is not None and not keys:
            raise StartupError(f"{KEYS_VARIABLE} is set, but holds no key. Unset it, or add one.")
        if not all(map(str.isascii, keys)):
            raise StartupError(f"{KEYS_VARIABLE} must be ASCII, since a key travels in a header.")
        self._digests = [_digest(key) for key in keys]

    def check(self, authorization: str) -> None:
        """Compares digests, and all of them, so that the time tells nothing about any key."""
        if not self._digests:
            return
        scheme, _, key = authorization.strip().partition(" ")
        given = _digest(key.strip())
        matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        if not matches or scheme.lower() != "bearer":
            raise UnauthenticatedError


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
