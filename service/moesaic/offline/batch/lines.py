"""The lines of a batch's input and output, in OpenAI's format."""

import io
import json
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any, NamedTuple

from moesaic.core.errors import InvalidRequestError
from moesaic.offline.window import prefix_key
from moesaic.text.json_values import parse_json, to_json

_GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_POOLING = ("/v1/embeddings", "/v1/score", "/v1/rerank", "/v2/rerank")
URLS = (*_GENERATING, *_POOLING, "/score", "/rerank", "/classify")
# In the order in which they decide a cached prefix.
_PROMPT_FIELDS = (
    *("cache_salt", "tools", "system", "instructions", "messages", "prompt", "input"),
    *("query", "queries", "text_1"),
)
_ID = re.compile(r"moesaic-([0-9a-f]{12})-([0-9a-f]{32})")
_BLANKS = " \t\n\ufeff\x1a"  # files that were joined have a BOM in the middle, or `copy`'s Ctrl-Z


class Request(NamedTuple):
    """A line of the input."""

    number: int
    custom_id: str  # as JSON
    digest: str  # of its id, its URL and its body, however they are spaced
    url: str = ""
    body: bytes = b""
    sequences: int = 1
    order: bytes = b""
    model: str = ""  # as the body names it
    problem: str | None = None  # why it cannot be sent


class Answer(NamedTuple):
    status: int
    body: bytes


class Result(NamedTuple):
    """What resuming needs of a line of the output."""

    custom_id: str
    model: str
    digest: str
    succeeded: bool


def read_requests(file: io.BufferedReader) -> Iterator[Request]:
    """Read UTF-8, or UTF-16 with a BOM as PowerShell writes it. Blank lines are skipped."""
    wide = file.peek(2)[:2] in (BOM_UTF16_LE, BOM_UTF16_BE)
    encoding = ("utf-16", "surrogatepass") if wide else ("utf-8", "surrogateescape")
    for number, line in enumerate(io.TextIOWrapper(file, *encoding), 1):
        if line := line.strip(_BLANKS):
            yield _read_request(number, line)


def _read_request(number: int, line: str) -> Request:
    fields: Any = None
    try:
        fields = parse_json("line", line)
        if not line.isascii():
            line.encode()  # fails for bytes that were no UTF-8
        url, body = _url_and_body(fields)
        custom_id, data = to_json(fields["custom_id"]), to_json(body).encode()
    except InvalidRequestError as error:
        problem = str(error)
    except UnicodeError:
        problem = "line: is not UTF-8. Save the file as UTF-8"
    except ValueError:
        problem = "body: has a number that is not finite"
    else:
        prompt = json.dumps([body[name] for name in _PROMPT_FIELDS if name in body])
        n = body.get("n")
        sequences = min(n, 2**31) if type(n) is int and n > 0 else 1
        digest = _digest(f"{custom_id}{url}".encode() + data)
        model = str(body.get("model") or "").encode(errors="replace").decode()
        order = prefix_key(prompt.encode())
        return Request(number, custom_id, digest, url, data, sequences, order, model)
    given = fields.get("custom_id") if isinstance(fields, dict) else None
    custom_id = to_json(given if type(given) in (str, int) else None)
    return Request(number, custom_id, _digest(b"%d" % number), problem=problem)


def _url_and_body(fields: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(fields, dict):
        raise InvalidRequestError("line", "must be one JSON object, with custom_id, url and body")
    if type(fields.get("custom_id")) not in (str, int):
        raise InvalidRequestError("custom_id", "is required, and must be a string")
    if str(fields.get("method") or "POST").upper() != "POST":
        raise InvalidRequestError("method", "must be POST")
    if (url := fields.get("url")) not in URLS:
        raise InvalidRequestError("url", f"must be one of {', '.join(URLS)}")
    if not isinstance(body := fields.get("body"), dict):
        raise InvalidRequestError("body", "is required, and must be an object")
    if body.get("stream"):
        raise InvalidRequestError("stream", "cannot be true in a batch")
    return url, body


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


def refusal_line(request: Request, model: str) -> bytes:
    """Return the output for a line that was never sent."""
    error = {"code": "invalid_line", "message": request.problem, "line": request.number}
    return _line(request, model, b"null", error)


def result_line(request: Request, model: str, answer: Answer) -> bytes:
    error, body = None, answer.body
    if answer.status != 200:
        try:
            given = json.loads(body)["error"]
            code, message = given.get("code") or given.get("type"), given["message"]
        except (ValueError, LookupError, TypeError, AttributeError):  # a proxy's page
            code, message, body = None, body[:200].decode(errors="replace"), b"null"
        error = {"code": code or "error", "message": message, "line": request.number}
    body = body.replace(b"\n", b" ").replace(b"\r", b" ")  # JSON has them only between values
    parts = answer.status, request.digest.encode(), body
    return _line(request, model, b'{"status_code":%d,"request_id":"%b","body":%b}' % parts, error)


def _line(request: Request, model: str, response: bytes, error: object) -> bytes:
    head = f'{{"id":"moesaic-{model}-{request.digest}","custom_id":{request.custom_id},"response":'
    return b'%b%b,"error":%b}\n' % (head.encode(), response, to_json(error).encode())


def read_result(line: bytes) -> Result | None:
    """Read a line of the output. None if it is not one of ours, or is cut short."""
    try:
        fields = json.loads(line)
        if found := _ID.fullmatch(fields["id"]):
            return Result(to_json(fields["custom_id"]), found[1], found[2], not fields["error"])
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    return None
