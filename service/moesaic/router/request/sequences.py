"""Turns a request and its encoded prompts into the sequences that a shard runs."""

from collections.abc import Sequence
from dataclasses import replace

from moesaic.core.errors import InvalidRequestError
from moesaic.core.sequence import (
    SamplingParams,
    SequenceRequest,
    TokenRules,
    require_range,
    require_token_ids,
)
from moesaic.core.shard import ShardInfo
from moesaic.router.request.generation_request import (
    MAX_PROMPT_LOGPROBS,
    MAX_ROUTED_BYTES,
    GenerationRequest,
)
from moesaic.router.request.prompts import Encoded, message_ends
from moesaic.text.chats import Chat


def make_sequences(
    id_: str,
    request: GenerationRequest,
    prompts: Sequence[Encoded],
    grammar: str,
    rules: TokenRules | None,
    info: ShardInfo,
    defaults: SamplingParams,
    adapter: str = "",
) -> list[SequenceRequest]:
    """Return one sequence a choice. `info` must have all the end-of-sequence ids."""
    stop_token_ids, eos_token_ids = request.stop_token_ids, frozenset(info.eos_token_ids)
    require_token_ids("stop_token_ids", stop_token_ids, info.vocab_size)
    if grammar or not request.ignore_eos:  # a grammar that has ended allows nothing else
        stop_token_ids |= eos_token_ids
    if request.prompt_logprobs is not None:
        tokens = request.n * sum(len(prompt.ids) for prompt in prompts)
        if tokens * (1 + request.prompt_logprobs) > MAX_PROMPT_LOGPROBS:
            raise InvalidRequestError(
                "prompt_logprobs", f"would be over {MAX_PROMPT_LOGPROBS} entries in all"
            )
    experts_from = _experts_from(request, prompts, info)
    sequences: list[SequenceRequest] = []
    sampling = request.sampling.complete(defaults)
    for prompt, encoded in zip(request.prompts, prompts, strict=True):
        if sequences and request.sampling.seed is None:  # or equal prompts would get equal answers
            sampling = replace(sampling, seed=sampling.seed + 1)
        max_tokens = 1 if request.wants_only_prompt else request.max_tokens
        if max_tokens is None:
            room = info.max_model_len - len(encoded.ids)
            max_tokens = min(room, max(request.default_max_tokens or room, request.min_tokens))
        first = SequenceRequest(
            f"{id_}-{len(sequences)}",
            encoded.ids,
            max_tokens,
            sampling,
            stop_token_ids=stop_token_ids,
            boundaries=message_ends(encoded.ids, eos_token_ids) if isinstance(prompt, Chat) else (),
            images=encoded.images,
            min_tokens=request.min_tokens,
            grammar=grammar,
            prompt_logprobs=request.prompt_logprobs,
            priority=request.handling.priority,
            cache_salt=request.handling.salt,
            rules=rules,
            experts_from=experts_from,
            adapter=adapter,
        )
        first.check(info.vocab_size, info.max_model_len)
        sequences.append(first)
        for choice in range(1, request.n):  # the first scores the prompt for them all
            name = f"{id_}-{len(sequences)}"
            sequences.append(replace(first, id=name, choice=choice, prompt_logprobs=None))
    return sequences


def _experts_from(
    request: GenerationRequest, prompts: Sequence[Encoded], info: ShardInfo
) -> int | None:
    wanted, start = request.return_routed_experts, request.routed_experts_prompt_start
    if wanted and not info.routed:
        problem = "needs a server with --enable-return-routed-experts"
        raise InvalidRequestError("return_routed_experts", problem)
    if wanted is False or not info.routed:
        return None
    lengths = [len(prompt.ids) for prompt in prompts]
    require_range("routed_experts_prompt_start", start, 0, min(lengths))
    if (
        request.n * sum(length - start for length in lengths) * info.routed.nbytes
        > MAX_ROUTED_BYTES
    ):
        problem = f"must be later, or the routed experts take over {MAX_ROUTED_BYTES} bytes"
        raise InvalidRequestError("routed_experts_prompt_start", problem)
    return start
