"""Writes replies, whole or as server-sent events."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from moesaic.router.generation import Generation
from moesaic.router.openai.requests import Call
from moesaic.router.output import Delta, ScoredToken
from moesaic.router.vocabulary import Vocabulary

Json = dict[str, Any]

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, call: Call, generation: Generation, model_name: str, vocabulary: Vocabulary
    ) -> None:
        self._call = call
        self._generation = generation
        self._vocabulary = vocabulary
        self._started: set[int] = set()
        self._head: Json = {
            "id": self.id_prefix + generation.id,
            "object": self.chunk_object if call.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }
        # All of a chunk but its choice is the same for every token, so it is encoded once.
        usage: Json = {"usage": None} if call.include_usage and not call.continuous_usage else {}
        empty_chunk: Json = self._head | usage | {"choices": []}
        self._chunk_opening = "data: " + to_json(empty_chunk).removesuffix("]}")

    def whole(self, choices: Sequence[Delta]) -> bytes:
        body = self._head | {"choices": [self._choice(choice, first=True) for choice in choices]}
        return to_json(body | {"usage": self._usage()} | self._prompt_fields()).encode()

    def events(self, deltas: Sequence[Delta]) -> bytes:
        """One write's events. After the last delta come the usage and [DONE]."""
        events = []
        fields = {"usage": self._usage()} if self._call.continuous_usage else {}
        for delta in deltas:
            if delta.choice_index in self._started:
                events.append(self._event(self._choice(delta, first=False), fields))
                continue
            prompt = {} if self._started else self._prompt_fields()
            self._started.add(delta.choice_index)
            first, *rest = self._opening_choices(delta)
            events.append(self._event(first, fields | prompt))
            events += [self._event(choice, fields) for choice in rest]
        if self._generation.finished:
            if self._call.include_usage:
                usage = self._head | {"choices": [], "usage": self._usage()}
                events.append(f"data: {to_json(usage)}\n\n")
            events.append("data: [DONE]\n\n")
        return "".join(events).encode()

    def _event(self, choice: Json, fields: Json) -> str:
        closing = "," + to_json(fields)[1:] if fields else "}"
        return f"{self._chunk_opening}{to_json(choice)}]{closing}\n\n"

    def _opening_choices(self, delta: Delta) -> list[Json]:
        """A choice's first delta, as one or more chunks."""
        return [self._choice(delta, first=True)]

    def _choice(self, delta: Delta, *, first: bool) -> Json:
        choice = self._content(delta, first)
        choice["index"] = delta.choice_index
        choice["logprobs"] = self._logprobs(delta.scored_tokens) if delta.scored_tokens else None
        choice["finish_reason"] = delta.finish_reason
        if self._call.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def _prompt_fields(self) -> Json:
        """What the reply, or its first chunk, says about the prompt."""
        return {}

    @abstractmethod
    def _content(self, delta: Delta, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json: ...


class ChatReply(Reply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _opening_choices(self, delta: Delta) -> list[Json]:
        # The openai package's stream helper can count a choice's first chunk twice.
        role = self._choice(Delta(delta.choice_index, "", [], [], None), first=True)
        role.pop("token_ids", None)
        return [role, self._choice(delta, first=False)]

    def _prompt_fields(self) -> Json:
        if not self._call.return_token_ids:
            return {}
        return {"prompt_token_ids": self._generation.prompt_ids(0)}

    def _content(self, delta: Delta, first: bool) -> Json:
        message = {"role": "assistant", "content": delta.text} if first else {"content": delta.text}
        return {"delta" if self._call.stream else "message": message}

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        return {
            "content": [
                self._token(token.id, token.logprob)
                | {"top_logprobs": [self._token(*entry) for entry in token.top]}
                for token in tokens
            ]
        }

    def _token(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self._vocabulary.label(token_id),
            "logprob": logprob,
            "bytes": list(self._vocabulary.token_bytes(token_id)),
        }


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _content(self, delta: Delta, first: bool) -> Json:
        content: Json = {"text": delta.text}
        if first and self._call.return_token_ids:
            content["prompt_token_ids"] = self._generation.prompt_ids(delta.choice_index)
        return content

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        label = self._vocabulary.label
        return {
            "tokens": [label(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            # This API always lists the sampled token too.
            "top_logprobs": [
                {label(id_): logprob for id_, logprob in (*token.top, (token.id, token.logprob))}
                for token in tokens
            ],
            "text_offset": [token.text_offset for token in tokens],
        }
