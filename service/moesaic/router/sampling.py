"""Completes a client's sampling options with the model's defaults."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from moesaic.core.errors import InvalidRequestError, StartupError
from moesaic.core.json_files import read_optional_json
from moesaic.core.sequence import SamplingParams

MAX_LOGIT_BIASES = 1024

MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_seeds = random.SystemRandom()


@dataclass(frozen=True, slots=True)
class SamplingOptions:
    """The fields of SamplingParams, with None for those that the client left out."""

    temperature: float | None = None
    top_k: int | None = None  # -1 is off, like 0
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        if len(self.logit_bias) > MAX_LOGIT_BIASES:
            raise InvalidRequestError("logit_bias", f"may have at most {MAX_LOGIT_BIASES} entries")
        self.complete(SamplingParams())  # checks the ranges

    def complete(self, defaults: SamplingParams) -> SamplingParams:
        """If there is no seed, each call draws a new one."""
        given = {option.name: getattr(self, option.name) for option in fields(self)}
        given["logit_bias"] = tuple(sorted(self.logit_bias.items()))
        if self.top_k == -1:
            given["top_k"] = 0
        if self.seed is None:
            given["seed"] = _seeds.getrandbits(63)
        return replace(defaults, **{key: given[key] for key in given if given[key] is not None})


def read_sampling_defaults(model_folder: Path) -> SamplingParams:
    path = model_folder / "generation_config.json"
    config = read_optional_json(path)
    values = {name: config[name] for name in MODEL_DEFAULTS if config.get(name) is not None}
    try:
        for name, value in values.items():
            if not isinstance(value, int if name == "top_k" else int | float):
                raise InvalidRequestError(name, f"cannot be {value!r}")
        return SamplingOptions(**values).complete(SamplingParams())
    except InvalidRequestError as error:
        raise StartupError(f"{path} has an invalid {error}") from None
