"""What a call returns, with vLLM's names."""

import io
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from moesaic.router.reply.generation import Generation
from moesaic.router.reply.output import Delta
from moesaic.text.vocabulary import Vocabulary


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1. None for a token that is not among the likeliest that were asked for
    decoded_token: str | None


Logprobs = dict[int, Logprob]  # the position's own token first, then the likeliest


@dataclass
class CompletionOutput:
    """One choice. Its ids include the token that ended it, and its text does not."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: str  # "stop" or "length"
    stop_reason: str | int | None  # the stop string or the stop token, unless the model ended it
    routed_experts: np.ndarray | None = field(default=None, compare=False)

    def finished(self) -> bool:
        return True


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


class OutputWriter:
    def __init__(self, vocabulary: Vocabulary, eos_token_ids: Collection[int]) -> None:
        self._vocabulary, self._eos_token_ids = vocabulary, eos_token_ids
        self._decode = cache(lambda id_: vocabulary.decode((id_,)))

    def request(
        self, id_: str, text: str | None, generation: Generation, *, is_chat: bool, detokenize: bool
    ) -> RequestOutput:
        """Return an output that has no choices yet."""
        first, scored = generation.choices[0], None
        ids, decode = list(first.request.prompt_ids), self._decoder(detokenize)
        if first.request.prompt_logprobs is not None:
            pairs = zip(ids[1:], first.prompt_logprobs, strict=True)
            scored = [
                None,
                *(_logprobs(id_, each.sampled, each.top, decode) for id_, each in pairs),
            ]
        text = self._vocabulary.decode(ids) if is_chat else text
        return RequestOutput(id_, text, ids, scored, [], generation.cached_tokens)

    def choice(
        self, first_index: int, generation: Generation, delta: Delta, *, detokenize: bool
    ) -> CompletionOutput:
        scored, decode = delta.scored_tokens, self._decoder(detokenize)
        experts = generation.choices[delta.choice_index].routed_experts()
        return CompletionOutput(
            first_index + delta.choice_index,
            delta.text if detokenize else "",
            delta.token_ids,
            sum(token.logprob for token in scored) if scored else None,
            [_logprobs(each.id, each.logprob, each.top, decode) for each in scored] or None,
            str(delta.finish_reason),
            None if delta.stopped_by in self._eos_token_ids else delta.stopped_by,
            np.load(io.BytesIO(experts)) if experts else None,
        )

    def _decoder(self, detokenize: bool) -> Callable[[int], str | None]:
        return self._decode if detokenize else lambda _: None


def _logprobs(
    id_: int, logprob: float, top: Iterable[tuple[int, float]], decode: Callable[[int], str | None]
) -> Logprobs:
    entries = {id_: Logprob(logprob, None, decode(id_))}
    for rank, (other, value) in enumerate(top, 1):
        entries[other] = Logprob(value, rank, decode(other))
    return entries
