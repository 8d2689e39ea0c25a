"""The one state machine that turns a choice's tokens into text and picks its finish reason."""

import codecs
from typing import NamedTuple

from moesaic.core.routed_experts import RoutedShape
from moesaic.core.sequence import (
    FinishReason,
    SequenceRequest,
    SequenceUpdate,
    TokenLogprobs,
)
from moesaic.router.request.generation_request import TextOptions
from moesaic.text.calls.parts import Parser, Part
from moesaic.text.stop_strings import scan
from moesaic.text.vocabulary import Vocabulary


class ScoredToken(NamedTuple):
    id: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    text_offset: int  # in characters, from the start of the choice's text


class VersionSpan(NamedTuple):
    """The output's tokens from `start` to `end`, and the weights that sampled them."""

    version: str
    start: int
    end: int


class Delta(NamedTuple):
    """What a choice has gained since it was last read."""

    choice_index: int
    parts: list[Part]
    token_ids: list[int]
    scored_tokens: list[ScoredToken]  # one a token, if logprobs were asked for
    finish_reason: FinishReason | None
    stopped_by: str | int | None = None  # a stop string or a stop token

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if part.kind == "text"])

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if part.kind == "reasoning"])


class ChoiceOutput:
    """One choice's output so far: its tokens, text, logprobs and finish reason.

    It works token by token, so the result does not depend on how steps or reads group them.
    """

    def __init__(
        self,
        index: int,
        request: SequenceRequest,
        options: TextOptions,
        vocabulary: Vocabulary,
        parser: Parser | None = None,
        *,
        only_prompt: bool = False,
        routed: RoutedShape | None = None,
    ) -> None:
        """With `only_prompt`, the token that a shard must sample is dropped."""
        self.index = index
        self.request = request
        self.token_ids: list[int] = []  # all so far, from which another shard can continue
        self.prompt_logprobs: list[TokenLogprobs] = []  # complete before the first delta
        self._versions: list[tuple[str, int]] = []  # of the weights, each with its first token
        self.routed_records, self._routed = bytearray(), routed
        self.reasoning_tokens = 0
        self.queue_seconds, self.preemptions = 0.0, 0  # over all the shards that it has run on
        self.finish_reason: FinishReason | None = None
        self._options, self._parser, self._only_prompt = options, parser, only_prompt
        self._bytes_of = vocabulary.token_bytes
        self._hidden_ids = frozenset[int]()
        if options.skip_special_tokens:
            self._hidden_ids = vocabulary.special_ids_except(parser.tags if parser else ())
        self._partial_character = b""
        self._held = ""  # which may begin a stop string
        self._stopped_by: str | int | None = None
        self._num_characters = self._num_read = 0
        self._text: list[str] = []
        self._scored_tokens: list[ScoredToken] = []

    @property
    def weight_versions(self) -> list[VersionSpan]:
        ends = [start for _, start in self._versions[1:]] + [len(self.token_ids)]
        return [VersionSpan(*each, end) for each, end in zip(self._versions, ends, strict=False)]

    def routed_experts(self) -> bytes | None:
        """Return a NumPy file with a row for each token but the last, if all have come."""
        if self._routed is None or (start := self.request.experts_from) is None:
            return None
        tokens = len(self.request.prompt_ids) + len(self.token_ids)
        size = max(tokens - 1 - start, 0) * self._routed.nbytes
        records = bytes(self.routed_records[:size])
        return self._routed.as_npy(records) if len(records) == size else None

    def note_version(self, version: str) -> None:
        """Name the weights behind the next tokens."""
        if not self._versions or self._versions[-1][0] != version:
            self._versions.append((version, len(self.token_ids)))

    def add(self, update: SequenceUpdate) -> None:
        """Take in a shard's update. Tokens after the one that ends the choice are dropped."""
        self.prompt_logprobs += update.prompt_logprobs
        self.routed_records += update.routed_experts
        if update.queue_seconds or update.preemptions:
            self.queue_seconds += update.queue_seconds
            self.preemptions += update.preemptions
        if self._only_prompt and update.token_ids:
            self._finish(FinishReason.LENGTH)
        for position, token_id in enumerate(update.token_ids):
            if self.finish_reason:
                return
            self.token_ids.append(token_id)
            if update.logprobs:
                found = update.logprobs[position]
                scored = ScoredToken(token_id, found.sampled, found.top, self._num_characters)
                self._scored_tokens.append(scored)
            if token_id in self.request.stop_token_ids:
                self._stopped_by = token_id
                self._finish(FinishReason.STOP)
                return
            if self._parser is not None:
                self.reasoning_tokens += self._parser.is_reasoning
            if token_id not in self._hidden_ids and self._decode(self._bytes_of(token_id)):
                self._end(FinishReason.STOP)
            elif len(self.token_ids) == self.request.max_tokens:
                self._finish(FinishReason.LENGTH)
        if update.finish_reason:
            if update.finish_reason is FinishReason.ABORT and not self.token_ids:
                self._drop_partial_scores()
            self._finish(update.finish_reason)

    def take(self) -> Delta:
        if self._parser is not None:
            parts = self._parser.out.take()
        else:
            parts = [Part("text", text)] if (text := "".join(self._text)) else []
        token_ids, self._num_read = self.token_ids[self._num_read :], len(self.token_ids)
        scored, self._text, self._scored_tokens = self._scored_tokens, [], []
        return Delta(self.index, parts, token_ids, scored, self.finish_reason, self._stopped_by)

    def close(self) -> None:
        if self._parser is not None:
            self._parser.close()

    def _drop_partial_scores(self) -> None:
        if len(self.prompt_logprobs) < len(self.request.prompt_ids) - 1:
            self.prompt_logprobs.clear()

    def _decode(self, data: bytes, *, final: bool = False) -> bool:
        """Add a token's bytes to the text, and return whether the text has ended."""
        data = self._partial_character + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._partial_character = data[used:]
        self._num_characters += len(text)
        stop = None
        if self._parser is not None:
            text = self._parser.without_reasoning(text, last=final)
        if self._options.stop:
            text, stop, self._held = scan(self._held + text, self._options.stop)
            while stop and len(self.token_ids) <= self.request.min_tokens:  # too early to count
                more = scan(self._held, self._options.stop)
                text, stop, self._held = text + stop + more.before, more.match, more.rest
            if stop:
                self._stopped_by, self._held = stop, ""
                text += stop * self._options.include_stop
        self._emit(text)
        return stop is not None or (self._parser is not None and self._parser.is_done)

    def _emit(self, text: str) -> None:
        if self._parser is None:
            self._text.append(text)
        else:
            self._parser.feed(text)

    def _finish(self, reason: FinishReason) -> None:
        """Release what was held back, and end."""
        if not self.finish_reason:
            if self._parser is not None and reason is FinishReason.STOP:
                self._parser.end_turn()
            stopped = self._decode(b"", final=True)
            self._emit(self._held)
            self._end(FinishReason.STOP if stopped else reason)

    def _end(self, reason: FinishReason) -> None:
        if self._parser is not None:
            self._parser.feed("", last=True)
            out = self._parser.out
            if reason is FinishReason.STOP and 0 < out.calls_begun == out.calls_ended:
                reason = FinishReason.TOOL_CALLS
        self.finish_reason = reason
