"""Writes the replies of /v1/chat/completions and /v1/completions, whole or as events."""

import base64
import time
from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

from moesaic.router.api.adapter import Json, Reply
from moesaic.router.api.errors import Failure, openai_error
from moesaic.router.api.shared_json import SharedJson
from moesaic.router.reply.generation import Generation
from moesaic.router.reply.output import Delta, ScoredToken
from moesaic.router.request.generation_request import GenerationRequest
from moesaic.text.calls.parts import CallHeader, Part
from moesaic.text.json_values import output_json, to_json
from moesaic.text.vocabulary import Vocabulary


class ReplyOptions(NamedTuple):
    request: GenerationRequest  # as the client put it
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    opening: str = ""  # of a chat's content
    with_reasoning: bool = True


class _ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    encode = staticmethod(output_json)

    def __init__(
        self,
        reply_options: ReplyOptions,
        generation: Generation,
        model_name: str,
        vocabulary: Vocabulary,
    ) -> None:
        super().__init__(generation, model_name, vocabulary)
        self._reply_options = reply_options
        self._started: set[int] = set()
        self._head: Json = {
            "id": self.id_prefix + (reply_options.request.handling.request_id or generation.id),
            "object": self.chunk_object if reply_options.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }
        # All of a chunk but its choice is the same for every token, so it is encoded once.
        usage_last = reply_options.include_usage and not reply_options.continuous_usage
        usage: Json = {"usage": None} if usage_last else {}
        empty_chunk: Json = self._head | usage | {"choices": []}
        self._chunk_opening = "data: " + to_json(empty_chunk).removesuffix("]}")

    def whole(self, choices: Sequence[Delta]) -> Json:
        body = self._head | {"choices": [self._choice(choice, first=True) for choice in choices]}
        return body | {"usage": self._usage()} | self._version() | self._reply_fields()

    def events(self, deltas: Sequence[Delta]) -> str:
        events = []
        fields = {"usage": self._usage()} if self._reply_options.continuous_usage else {}
        fields |= self._version()
        for delta in deltas:
            if delta.choice_index in self._started:
                events.append(self._event(self._choice(delta, first=False), fields))
                continue
            once = {} if self._started else self._reply_fields()
            self._started.add(delta.choice_index)
            first, *rest = self._opening_choices(delta)
            events.append(self._event(first, fields | once))
            events += [self._event(choice, fields) for choice in rest]
        if self._generation.finished:
            if self._reply_options.include_usage:
                usage = self._head | {"choices": [], "usage": self._usage()}
                events.append(f"data: {to_json(usage)}\n\n")
            events.append("data: [DONE]\n\n")
        return "".join(events)

    def failure(self, failure: Failure) -> str:
        return f"data: {to_json(openai_error(failure))}\n\n"

    def _event(self, choice: Json, fields: Json) -> str:
        closing = "," + output_json(fields)[1:] if fields else "}"
        return f"{self._chunk_opening}{output_json(choice)}]{closing}\n\n"

    def _opening_choices(self, delta: Delta) -> list[Json]:
        """A choice's first delta, as one or more chunks."""
        return [self._choice(delta, first=True)]

    def _choice(self, delta: Delta, *, first: bool) -> Json:
        choice = self._content(delta, first)
        choice["index"] = delta.choice_index
        choice["finish_reason"] = delta.finish_reason
        if self._reply_options.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice | self._for_trainers(delta.choice_index) if delta.finish_reason else choice

    def _for_trainers(self, choice_index: int) -> Json:
        output, fields = self._generation.choices[choice_index], dict[str, Any]()
        if self._generation.names_weights:
            fields["weight_versions"] = [span._asdict() for span in output.weight_versions]
        if output.request.experts_from is not None:
            file = output.routed_experts()
            fields["routed_experts"] = file and base64.b64encode(file).decode()
        return fields

    def _usage(self) -> Json:
        usage = self._generation.usage
        body: Json = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if usage.reasoning_tokens:
            body["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
        return body

    def _prompt_fields(self, choice_index: int) -> Json:
        """The prompt's token ids and logprobs, if asked for, in vLLM's fields."""
        choice, fields = self._generation.choices[choice_index], dict[str, Any]()
        if self._reply_options.return_token_ids:
            fields["prompt_token_ids"] = list(choice.request.prompt_ids)
        if (top := self._reply_options.request.prompt_logprobs) is not None:
            ranked = (self._ranked(token, top) for token in self._scored_prompt(choice_index))
            fields["prompt_logprobs"] = [None, *ranked]
        return fields

    def _scored_prompt(self, choice_index: int) -> list[ScoredToken]:
        """The prompt's tokens with their logprobs, but for the first, which nothing predicts."""
        choice, token_bytes = self._generation.choices[choice_index], self._vocabulary.token_bytes
        ids = choice.request.prompt_ids
        ends = accumulate(sum(byte >> 6 != 2 for byte in token_bytes(id_)) for id_ in ids)
        return [
            ScoredToken(id_, each.sampled, each.top, offset)
            for id_, each, offset in zip(ids[1:], choice.prompt_logprobs, ends, strict=False)
        ]

    def _ranked(self, token: ScoredToken, top: int) -> Json:
        ranks = {id_: rank for rank, (id_, _) in enumerate(token.top, 1)}
        label = self._vocabulary.label
        return {
            str(id_): {"logprob": logprob, "rank": ranks.get(id_), "decoded_token": label(id_)}
            for id_, logprob in ((token.id, token.logprob), *token.top[:top])
        }

    def _reply_fields(self) -> Json:
        """What the reply, or its first chunk, has beside its choices."""
        return {}

    @abstractmethod
    def _content(self, delta: Delta, first: bool) -> Json:
        """The text and the logprobs."""


class ChatReply(_ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _opening_choices(self, delta: Delta) -> list[Json]:
        # The openai package's stream helper can count a choice's first chunk twice.
        role = self._choice(Delta(delta.choice_index, [], [], [], None), first=True)
        role.pop("token_ids", None)
        return [role, self._choice(delta, first=False)]

    def _reply_fields(self) -> Json:
        return self._prompt_fields(0)

    def _content(self, delta: Delta, first: bool) -> Json:
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = text = self._reply_options.opening * first + delta.text
        if self._reply_options.with_reasoning and (reasoning := delta.reasoning):
            # Clients know the field by either name.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls := [self._call(part, part.call) for part in delta.parts if part.call]:
            message["tool_calls"] = calls
            message["content"] = text or None
        logprobs = (
            {"content": list(map(self._scored, delta.scored_tokens))}
            if delta.scored_tokens
            else None
        )
        return {"delta" if self._reply_options.stream else "message": message, "logprobs": logprobs}

    def _call(self, part: Part, call: CallHeader) -> Json:
        body: Json = {"function": {"arguments": part.text}}
        if part.opens:
            function = {"name": call.name, "arguments": part.text}
            body = {"id": call.id, "type": "function", "function": function}
        return {"index": call.position} | body if self._reply_options.stream else body

    def _scored(self, token: ScoredToken) -> Json:
        label, byte_values = self._vocabulary.label, self._vocabulary.byte_values
        sampled, *top = [
            {"token": label(id_), "logprob": logprob, "bytes": byte_values(id_)}
            for id_, logprob in ((token.id, token.logprob), *token.top)
        ]
        return sampled | {"top_logprobs": top}


class _Prompt(NamedTuple):
    """What each choice of a completion repeats of its prompt, as `SharedJson` marks."""

    echo: str
    characters: int  # of the echo
    logprobs: dict[str, str]
    fields: Json


class CompletionReply(_ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shared = SharedJson()
        self._prompts: dict[int, _Prompt] = {}

    def pieces(self, text: str) -> list[bytes]:
        return self._shared.pieces(text)

    def _content(self, delta: Delta, first: bool) -> Json:
        request, logprobs = self._reply_options.request, None
        if (number := delta.choice_index // request.n) not in self._prompts:
            self._prompts[number] = self._share_prompt(number)
        prompt = self._prompts[number]
        if (top := request.sampling.logprobs) is not None:
            logprobs = self._logprobs(delta.scored_tokens, top, prompt.characters)
            for name, mark in prompt.logprobs.items() if first else ():
                logprobs[name].insert(0, mark)
        if first:
            return {"text": prompt.echo + delta.text, "logprobs": logprobs} | prompt.fields
        return {"text": delta.text, "logprobs": logprobs}

    def _share_prompt(self, number: int) -> _Prompt:
        request, share = self._reply_options.request, self._shared.items
        index, echo = number * request.n, request.prompts[number]
        fields = {name: [share(items)] for name, items in self._prompt_fields(index).items()}
        if not request.echo:
            return _Prompt("", 0, {}, fields)
        ids, logprobs = self._generation.choices[index].request.prompt_ids, {}
        if not isinstance(echo, str) or request.truncate_prompt_tokens is not None:
            echo = self._vocabulary.decode(ids)
        if (top := request.sampling.logprobs) is not None:
            scored = self._logprobs(self._scored_prompt(index), top, 0)
            opening = self._vocabulary.label(ids[0]), None, None, 0
            for (name, items), value in zip(scored.items(), opening, strict=True):
                logprobs[name] = share([value, *items])
        return _Prompt(self._shared.text(echo), len(echo), logprobs, fields)

    def _logprobs(self, tokens: Sequence[ScoredToken], top: int, offset: int) -> Json:
        label = self._vocabulary.label
        return {
            "tokens": [label(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            # This API always lists the sampled token too.
            "top_logprobs": [
                {label(id_): value for id_, value in (*token.top[:top], (token.id, token.logprob))}
                for token in tokens
            ],
            "text_offset": [offset + token.text_offset for token in tokens],
        }
