"""Converts the public API's messages to the router's values, and back."""

from collections.abc import Sequence
from typing import Any

from moesaic.core.errors import InvalidRequestError
from moesaic.core.sequence import FinishReason, require_room
from moesaic.router.generation import Generation
from moesaic.router.lengths import require_few_messages
from moesaic.router.output import Delta, ScoredToken
from moesaic.router.request import Chat, GenerationRequest, ImagePart, Message, Prompt, join_parts
from moesaic.router.sampling import SamplingOptions
from moesaic.router.vocabulary import Vocabulary
from moesaic.rpc.v1 import inference_pb2 as pb

_FINISH_REASONS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    FinishReason.STOP: pb.FINISH_REASON_STOP,
    FinishReason.LENGTH: pb.FINISH_REASON_LENGTH,
}


def decode_request(request: pb.GenerateRequest, context: int) -> GenerationRequest:
    require_room(len(request.token_ids.ids), context)
    require_few_messages(request.chat.messages, context)
    # ListFields gives only the fields that are set.
    sampling: dict[str, Any] = {field.name: value for field, value in request.sampling.ListFields()}
    sampling["logit_bias"] = dict(request.sampling.logit_bias)
    sampling["logprobs"] = request.logprobs if request.HasField("logprobs") else None
    return GenerationRequest(
        prompts=(decode_prompt(request),),
        sampling=SamplingOptions(**sampling),
        n=request.n if request.HasField("n") else 1,
        max_tokens=request.max_tokens if request.HasField("max_tokens") else None,
        stop=tuple(filter(None, request.stop)),
        stop_token_ids=frozenset(request.stop_token_ids),
        ignore_eos=request.ignore_eos,
    )


def decode_prompt(request: pb.GenerateRequest | pb.TokenizeRequest) -> Prompt:
    if request.HasField("text"):
        return request.text
    if request.HasField("chat"):
        messages = enumerate(request.chat.messages)
        return Chat(tuple(_decode_message(each, f"messages[{n}]") for n, each in messages))
    if isinstance(request, pb.GenerateRequest) and request.HasField("token_ids"):
        return tuple(request.token_ids.ids)
    raise InvalidRequestError("prompt", "is required")


def _decode_message(message: pb.ChatMessage, path: str) -> Message:
    if message.content and message.parts:
        raise InvalidRequestError(path, "may have content or parts, but not both")
    parts = (_decode_part(part, f"{path}.parts[{n}]") for n, part in enumerate(message.parts))
    return Message(message.role, message.content or join_parts(parts), message.name or None)


def _decode_part(part: pb.ContentPart, path: str) -> str | ImagePart:
    if (kind := part.WhichOneof("kind")) is None:
        raise InvalidRequestError(path, "must have a text, an image or an image_url")
    return part.text if kind == "text" else ImagePart(f"{path}.{kind}", getattr(part, kind))


def encode_response(
    generation: Generation, deltas: Sequence[Delta], vocabulary: Vocabulary
) -> pb.GenerateResponse:
    response = pb.GenerateResponse(id=generation.id)
    for delta in deltas:
        response.choices.add(
            index=delta.choice_index,
            text=delta.text,
            token_ids=delta.token_ids,
            logprobs=[_encode_logprobs(token, vocabulary) for token in delta.scored_tokens],
            finish_reason=_FINISH_REASONS[delta.finish_reason],
        )
    if generation.finished:
        usage = generation.usage
        response.usage.prompt_tokens = usage.prompt_tokens
        response.usage.completion_tokens = usage.completion_tokens
        response.usage.cached_tokens = usage.cached_tokens
    return response


def _encode_logprobs(token: ScoredToken, vocabulary: Vocabulary) -> pb.PositionLogprobs:
    sampled, *top = (
        pb.TokenLogprob(token_id=id_, logprob=logprob, token_bytes=vocabulary.token_bytes(id_))
        for id_, logprob in ((token.id, token.logprob), *token.top)
    )
    return pb.PositionLogprobs(sampled=sampled, top=top)
