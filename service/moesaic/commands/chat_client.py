"""The little of OpenAI's API that `moesaic chat` needs."""

import json
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from moesaic.core.errors import MoesaicError


class RefusedError(MoesaicError):
    """The server is there, and answered with an error."""


class ChatClient:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self._url = url
        self._headers = {"Content-Type": "application/json", **headers}
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
            self._connection_type = {"http": HTTPConnection, "https": HTTPSConnection}[parts.scheme]
        except (KeyError, ValueError):
            raise MoesaicError(f"--url {url} is not like http://HOST:PORT.") from None
        self._prefix = parts.path.rstrip("/").removesuffix("/v1") + "/v1"

    def model_name(self) -> str:
        with self._request("GET", "/models") as response:
            return str(json.load(response)["data"][0]["id"])

    def stream(self, request: dict[str, Any]) -> Generator[tuple[str, str], None, None]:
        """Yield the reply in pieces, each with its reasoning and its text."""
        body = json.dumps(request | {"stream": True})
        with self._request("POST", "/chat/completions", body) as response:
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    return
                chunk = json.loads(data)
                if "error" in chunk:
                    raise RefusedError(_error_message(data))
                for choice in chunk["choices"]:
                    delta = choice["delta"]
                    yield delta.get("reasoning") or "", delta.get("content") or ""
        raise MoesaicError(f"The server at {self._url} ended the reply early.")

    @contextmanager
    def _request(self, method: str, path: str, body: str | None = None) -> Iterator[HTTPResponse]:
        try:
            with closing(self._connection_type(self._host, self._port)) as connection:
                connection.request(method, self._prefix + path, body, self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    message = _error_message(response.read())
                    raise RefusedError(f"{message} (HTTP {response.status})")
                yield response
        except ConnectionRefusedError:
            raise MoesaicError(
                f"No server answers at {self._url}. "
                "Start one with `moesaic serve MODEL`, or name another with --url."
            ) from None
        except (OSError, HTTPException) as error:
            raise MoesaicError(f"The connection to {self._url} failed: {error}") from None
        except (ValueError, LookupError, TypeError):
            raise MoesaicError(f"The server at {self._url} does not speak OpenAI's API.") from None


def _error_message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace").strip()[:200]
