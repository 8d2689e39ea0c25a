"""Reads the fields that all the APIs spell alike, most of them as vLLM does."""

import re
from typing import Any

from moesaic.core.errors import InvalidRequestError
from moesaic.router.request import Handling, TextOptions
from moesaic.router.sampling import SamplingOptions
from moesaic.router.web.fields import Fields, expect

_TOKEN_ID = re.compile(r"-?[0-9]{1,18}")

# Hints, and what never changes the answer.
HARMLESS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "prediction",
    "verbosity",
    "guided_decoding_backend",
)


def read_sampling(body: Fields, logprobs: int | None = None) -> SamplingOptions:
    logit_bias = {}
    for key, bias in (body.take("logit_bias", dict) or {}).items():
        if not _TOKEN_ID.fullmatch(key):
            raise InvalidRequestError("logit_bias", "its keys must be token ids")
        logit_bias[int(key)] = expect("logit_bias", bias, float)
    return SamplingOptions(
        temperature=body.take("temperature", float),
        top_k=body.take("top_k", int),
        top_p=body.take("top_p", float),
        min_p=body.take("min_p", float),
        presence_penalty=body.take("presence_penalty", float),
        frequency_penalty=body.take("frequency_penalty", float),
        repetition_penalty=body.take("repetition_penalty", float),
        logit_bias=logit_bias,
        seed=body.take("seed", int),
        logprobs=logprobs,
    )


def read_handling(body: Fields) -> Handling:
    priority, salt = body.take("priority", int), body.take("cache_salt", str)
    return Handling(priority or 0, body.take("timeout", float), salt or "")


def read_strings(body: Fields, name: str) -> tuple[str, ...]:
    if (value := body.take_any(name)) is None:
        return ()
    strings = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in strings):
        raise InvalidRequestError(body.path(name), "must be a string or a list of strings")
    return tuple(expect(body.path(name), each, str) for each in strings)


def read_token_ids(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        either = "a string, a list of token ids, or a list of either"
        raise InvalidRequestError(name, f"must be {either if name == 'prompt' else 'token ids'}")
    return tuple(value)


def read_template_values(body: Fields) -> dict[str, Any]:
    values = body.take("chat_template_kwargs", dict) or {}
    return {name: value for name, value in values.items() if value is not None}


def read_stopping(body: Fields) -> dict[str, Any]:
    """Return the fields of a request that say where its choices end."""
    stop_token_ids = read_token_ids("stop_token_ids", body.take("stop_token_ids", list) or [])
    return {
        "min_tokens": body.take("min_tokens", int) or 0,
        "text": TextOptions(
            stop=tuple(filter(None, read_strings(body, "stop"))),
            include_stop=bool(body.take("include_stop_str_in_output", bool)),
            skip_special_tokens=body.take("skip_special_tokens", bool) is not False,
        ),
        "stop_token_ids": frozenset(stop_token_ids),
        "ignore_eos": bool(body.take("ignore_eos", bool)),
    }
