"""The one state machine that turns a choice's tokens into text and picks its finish reason."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from moesaic.core.sequence import (
    LOWEST_LOGPROB,
    FinishReason,
    SequenceRequest,
    SequenceUpdate,
    TokenLogprobs,
)
from moesaic.router.stop_strings import StopScanner
from moesaic.router.vocabulary import Vocabulary


class ScoredToken(NamedTuple):
    id: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    text_offset: int  # in characters, from the start of the choice's text


class Delta(NamedTuple):
    """What a choice has gained since it was last read."""

    choice_index: int
    text: str
    token_ids: list[int]
    scored_tokens: list[ScoredToken]  # one a token, if logprobs were asked for
    finish_reason: FinishReason | None


class ChoiceOutput:
    """Works token by token, so the result does not depend on how steps or reads group them."""

    def __init__(
        self, index: int, request: SequenceRequest, stop: Sequence[str], vocabulary: Vocabulary
    ) -> None:
        self.index = index
        self.request = request
        self.num_tokens = 0
        self.finish_reason: FinishReason | None = None
        self._output_bytes = vocabulary.output_bytes
        self._scanner = StopScanner(stop) if stop else None
        self._partial_character = b""
        self._num_characters = 0
        self._text: list[str] = []
        self._token_ids: list[int] = []
        self._scored_tokens: list[ScoredToken] = []

    def add(self, update: SequenceUpdate) -> None:
        """Tokens after the one that ends the choice are dropped."""
        for position, token_id in enumerate(update.token_ids):
            if self.finish_reason:
                return
            self.num_tokens += 1
            self._token_ids.append(token_id)
            if update.logprobs:
                self._score(token_id, update.logprobs[position])
            if token_id in self.request.stop_token_ids:
                self._finish(FinishReason.STOP)
                return
            self._decode(self._output_bytes(token_id), final=False)
            if self.num_tokens == self.request.max_tokens:
                self._finish(FinishReason.LENGTH)
        if update.finish_reason:
            self._finish(update.finish_reason)

    def take(self) -> Delta:
        delta = Delta(
            self.index,
            "".join(self._text),
            self._token_ids,
            self._scored_tokens,
            self.finish_reason,
        )
        self._text, self._token_ids, self._scored_tokens = [], [], []
        return delta

    def _score(self, token_id: int, logprobs: TokenLogprobs) -> None:
        top = tuple((id_, max(LOWEST_LOGPROB, logprob)) for id_, logprob in logprobs.top)
        sampled = max(LOWEST_LOGPROB, logprobs.sampled)
        self._scored_tokens.append(ScoredToken(token_id, sampled, top, self._num_characters))

    def _decode(self, data: bytes, *, final: bool) -> None:
        data = self._partial_character + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._partial_character = data[used:]
        self._num_characters += len(text)
        if self._scanner is not None:
            text, stopped = self._scanner.scan(text)
            if stopped:
                self.finish_reason = FinishReason.STOP
        self._text.append(text)

    def _finish(self, reason: FinishReason) -> None:
        """Release what was held back, unless a stop string has ended the choice."""
        if self.finish_reason:
            return
        self._decode(b"", final=True)
        if self._scanner is not None:
            self._text.append(self._scanner.held)
        self.finish_reason = self.finish_reason or reason
