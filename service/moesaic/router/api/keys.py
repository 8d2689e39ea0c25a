"""API keys. They come from the environment, since Serve logs and shows an application's args."""

import hashlib
import hmac
import os
from itertools import product

from moesaic.core.errors import MoesaicError, StartupError
from moesaic.router.errors import NoAdminKeyError, UnauthenticatedError

KEYS_VARIABLE = "MOESAIC_API_KEYS"
ADMIN_KEYS_VARIABLE = "MOESAIC_ADMIN_KEYS"
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
CLIENT_KEY_VARIABLE = "MOESAIC_API_KEY"


class ApiKeys:
    """The keys that the server accepts. Without API keys it admits everyone, but never as admin."""

    def __init__(self, *, private: bool = False) -> None:
        """A `private` router has no port, and so no keys."""
        self._digests = [] if private else _digests_in(KEYS_VARIABLE, VLLM_KEY_VARIABLE)
        self._admins = [] if private else _digests_in(ADMIN_KEYS_VARIABLE)

    @property
    def has_admin(self) -> bool:
        return bool(self._admins)

    @property
    def required(self) -> bool:
        return bool(self._digests)

    def check(self, authorization: str, bare_key: str = "") -> None:
        """Refuse a request without a valid key. The time taken tells nothing about any key."""
        if self._digests and not _is_among(self._digests + self._admins, authorization, bare_key):
            raise UnauthenticatedError

    def check_admin(self, authorization: str, bare_key: str = "") -> None:
        if not self._admins:
            raise NoAdminKeyError
        if not _is_among(self._admins, authorization, bare_key):
            raise UnauthenticatedError("admin")


def _is_among(digests: list[bytes], authorization: str, bare_key: str) -> bool:
    scheme, _, key = authorization.strip().partition(" ")
    given = _digest(key.strip() if scheme.lower() == "bearer" else ""), _digest(bare_key.strip())
    return bool(sum(hmac.compare_digest(*pair) for pair in product(given, digests)))


def _digests_in(*variables: str) -> list[bytes]:
    given = [name for name in variables if name in os.environ]
    digests = [_digest(key) for name in given for key in _keys_in(name)]
    if given and not digests:
        raise StartupError(f"{min(given)} is set, but holds no key. Unset it, or add one.")
    return digests


def _keys_in(variable: str) -> list[str]:
    text = os.environ[variable].replace("\ufeff", "").strip()
    if not text.isascii():
        raise StartupError(f"{variable} must be ASCII, since a key travels in a header.")
    if variable == VLLM_KEY_VARIABLE:  # one key, so no part of it may pass for another
        return [text] if text else []
    return text.replace(",", " ").split()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def client_headers(key: str | None) -> dict[str, str]:
    """The headers that carry our commands' key. OPENAI_API_KEY is never sent."""
    key = (key or os.environ.get(CLIENT_KEY_VARIABLE, "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise MoesaicError("An API key must be one line of ASCII.")
    return {"Authorization": f"Bearer {key}"} if key else {}
