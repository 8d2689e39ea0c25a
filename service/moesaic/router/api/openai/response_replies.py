"""Writes the reply of /v1/responses, whole or as events."""

import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from moesaic.core.sequence import FinishReason
from moesaic.router.api.adapter import Json, Reply, named_event
from moesaic.router.api.blocks import Change, ContentBlock, ContentBlocks
from moesaic.router.api.errors import Failure
from moesaic.router.api.openai.response_tools import CUSTOM_ARGUMENT, Offered
from moesaic.router.reply.generation import Generation
from moesaic.router.reply.output import Delta
from moesaic.text.json_values import parse_arguments
from moesaic.text.vocabulary import Vocabulary

_TEXT_NAMES = {
    "text": "output_text",
    "reasoning": "reasoning_text",
    "call": "function_call_arguments",
}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
PLAIN = "plain:"  # begins our `encrypted_content`, which has nothing to hide from the client


class ResponseOptions(NamedTuple):
    """What the reply of /v1/responses needs to know of its request."""

    repeated: Json  # from the request
    offered: Sequence[Offered]
    request_id: str
    with_encrypted: bool  # some clients send back no other reasoning


class ResponseReply(Reply):
    def __init__(
        self,
        reply_options: ResponseOptions,
        generation: Generation,
        model_name: str,
        vocabulary: Vocabulary,
    ) -> None:
        super().__init__(generation, model_name, vocabulary)
        self._head = reply_options.repeated | {
            "id": reply_options.request_id or f"resp_{generation.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "store": False,
        }
        self._offered = {each.tool.name: each for each in reply_options.offered}
        self._with_encrypted = reply_options.with_encrypted
        self._blocks = ContentBlocks()
        self._numbers = count()
        self._opened = False

    def whole(self, choices: Sequence[Delta]) -> Json:
        for _ in self._blocks.add(choices[0]):
            pass
        return self._ended()

    def events(self, deltas: Sequence[Delta]) -> str:
        [delta], events = deltas, self._opening()
        for change, block in self._blocks.add(delta):
            events += self._changes(change, block)
        if delta.finish_reason:
            response = self._ended()
            events.append((response["status"], {"response": response}))
        return self._write(events)

    def failure(self, failure: Failure) -> str:
        error = {"code": "server_error", "message": failure.message}
        events = self._write(self._opening())
        # The openai package raises at an event with `error`. Others wait for response.failed.
        fields = {"type": "error", "sequence_number": next(self._numbers), "param": failure.param}
        events += named_event(fields | error | {"error": error})
        return events + self._write(
            [("failed", {"response": self._response("failed", error=error)})]
        )

    def _opening(self) -> list[tuple[str, Json]]:
        if self._opened:
            return []
        self._opened, body = True, {"response": self._response("in_progress")}
        return [("created", body), ("in_progress", body)]

    def _write(self, events: list[tuple[str, Json]]) -> str:
        return "".join(
            named_event({"type": f"response.{name}", "sequence_number": next(self._numbers)} | body)
            for name, body in events
        )

    def _changes(self, change: Change, block: ContentBlock) -> Iterator[tuple[str, Json]]:
        name, place = _TEXT_NAMES[block.kind], {"output_index": block.position}
        within: Json = place | {"item_id": self._id(block)}
        if block.call is None:
            within["content_index"] = 0
        extra: Json = {"logprobs": []} if block.kind == "text" else {}
        if self._is_custom(block) and change != "open":  # its text is known only at the end
            if change == "close":
                item = self._item(block, self._status(block))
                yield "custom_tool_call_input.delta", within | {"delta": item["input"]}
                yield "custom_tool_call_input.done", within | {"input": item["input"]}
                yield "output_item.done", place | {"item": item}
        elif change == "open":
            yield "output_item.added", place | {"item": self._item(block, "in_progress")}
            if block.call is None:
                yield "content_part.added", within | {"part": _part(block)}
        elif change == "grow":
            yield f"{name}.delta", within | extra | {"delta": block.pieces[-1]}
        else:
            if block.call is None:
                yield f"{name}.done", within | extra | {"text": block.text}
                yield "content_part.done", within | {"part": _part(block)}
            else:
                yield f"{name}.done", within | {"name": block.call.name, "arguments": block.text}
            yield "output_item.done", place | {"item": self._item(block, self._status(block))}

    def _is_custom(self, block: ContentBlock) -> bool:
        offered = block.call and self._offered.get(block.call.name)
        return bool(offered and offered.is_custom)

    def _status(self, block: ContentBlock) -> str:
        return "incomplete" if block.is_cut_short else "completed"

    def _id(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._generation.id}{block.position}"

    def _item(self, block: ContentBlock, status: str) -> Json:
        item: Json = {"id": self._id(block), "status": status}
        if (call := block.call) is not None:
            known = self._offered.get(call.name)
            item |= {"call_id": call.id, "name": known.name if known else call.name}
            if known and known.namespace:
                item["namespace"] = known.namespace
            if not self._is_custom(block):
                return item | {"type": "function_call", "arguments": block.text}
            text = parse_arguments(block.text).get(CUSTOM_ARGUMENT, block.text)
            return item | {"type": "custom_tool_call", "input": str(text)}
        item["content"] = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            if self._with_encrypted and status != "in_progress":
                item["encrypted_content"] = PLAIN + block.text
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _response(self, status: str, **fields: object) -> Json:
        blank: Json = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return self._head | blank | {"status": status} | self._version() | fields

    def _ended(self) -> Json:
        usage, cut_short = self._generation.usage, self._blocks.all[-1].is_cut_short
        at_limit = self._generation.choices[0].finish_reason is FinishReason.LENGTH
        return self._response(
            "incomplete" if cut_short else "completed",
            output=[self._item(block, self._status(block)) for block in self._blocks.all],
            incomplete_details={"reason": "max_output_tokens"} if at_limit else None,
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        )


def _part(block: ContentBlock) -> Json:
    part: Json = {"type": _TEXT_NAMES[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "text" else part
