"""Writes the reply of /v1/messages, whole or as events."""

from collections.abc import Sequence

from moesaic.core.sequence import FinishReason
from moesaic.router.api.adapter import Json, Reply, named_event
from moesaic.router.api.blocks import Change, ContentBlock, ContentBlocks
from moesaic.router.api.errors import Failure, anthropic_error
from moesaic.router.reply.generation import Generation
from moesaic.router.reply.output import Delta
from moesaic.text.json_values import parse_arguments
from moesaic.text.vocabulary import Vocabulary

_STOP_REASONS = {
    FinishReason.STOP: "end_turn",
    FinishReason.LENGTH: "max_tokens",
    FinishReason.TOOL_CALLS: "tool_use",
    FinishReason.ABORT: "pause_turn",
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(Reply):
    keep_alive = named_event({"type": "ping"}).encode()

    def __init__(
        self, request_id: str, generation: Generation, model_name: str, vocabulary: Vocabulary
    ) -> None:
        super().__init__(generation, model_name, vocabulary)
        self._id = f"msg_{request_id or generation.id}"
        self._blocks = ContentBlocks()
        self._opened = False

    def whole(self, choices: Sequence[Delta]) -> Json:
        changes = self._blocks.add(choices[0])
        content = [_content(block) for change, block in changes if change == "close"]
        return self._message() | _ending(choices[0]) | {"content": content}

    def events(self, deltas: Sequence[Delta]) -> str:
        [delta], events = deltas, list[Json]()
        if not self._opened:
            self._opened = True
            events.append({"type": "message_start", "message": self._message()})
        for change, block in self._blocks.add(delta):
            events += _events(change, block)
        if delta.finish_reason:
            events.append(
                {"type": "message_delta", "delta": _ending(delta), "usage": self._usage()}
                | self._version()
            )
            events.append({"type": "message_stop"})
        return "".join(map(named_event, events))

    def failure(self, failure: Failure) -> str:
        return named_event(anthropic_error(failure))

    def _message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        } | self._version()

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _ending(delta: Delta) -> Json:
    if delta.finish_reason is FinishReason.STOP and isinstance(delta.stopped_by, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": delta.stopped_by}
    return {
        "stop_reason": _STOP_REASONS[delta.finish_reason or FinishReason.STOP],
        "stop_sequence": None,
    }


def _events(change: Change, block: ContentBlock) -> list[Json]:
    place = {"index": block.position}
    if change == "open":
        return [{"type": "content_block_start", **place, "content_block": _content(block)}]
    if change == "grow":
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: block.pieces[-1]}
        return [{"type": "content_block_delta", **place, "delta": delta}]
    stop = {"type": "content_block_stop", **place}
    if block.kind != "reasoning":
        return [stop]
    # Some clients send back no thinking that this event did not sign.
    delta = {"type": "signature_delta", "signature": ""}
    return [{"type": "content_block_delta", **place, "delta": delta}, stop]


def _content(block: ContentBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.call is None:
        return {"type": "text", "text": block.text}
    arguments = parse_arguments(block.text)
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
