"""Puts a request's allowed ids, bad words and thinking budget in terms of tokens."""

from moesaic.core.errors import InvalidRequestError
from moesaic.core.sequence import ThinkingBudget, TokenRules, require_token_ids
from moesaic.router.request.generation_request import GenerationRequest
from moesaic.router.request.prompts import PromptEncoder
from moesaic.text.calls.reasoning import Thinking


def token_rules(
    request: GenerationRequest, thinking: Thinking, encoder: PromptEncoder, vocab_size: int
) -> TokenRules | None:
    if request.bad_words and not encoder.has_tokenizer:
        raise InvalidRequestError("bad_words", "cannot work, as the model has no tokenizer")

    def encode(text: str) -> tuple[int, ...]:
        return tuple(encoder.encode(text, add_special_tokens=False).ids)

    # A word has other tokens after a space than at the start of a line.
    bare = {word.lstrip() or word for word in request.bad_words}
    words = {ids for word in bare for text in (word, f" {word}") if (ids := encode(text))}
    allowed = set(request.allowed_token_ids or ())
    require_token_ids("allowed_token_ids", allowed, vocab_size)
    if allowed and all((id_,) in words for id_ in allowed):
        raise InvalidRequestError("bad_words", "forbid every one of allowed_token_ids")
    budget, tokens, think = None, request.thinking_token_budget, encoder.layout.think
    if think and thinking is not Thinking.NO and tokens is not None and tokens >= 0:
        opening = think.opener + think.label if thinking is Thinking.MAY_BEGIN else ""
        length = len(encode(opening)) + tokens
        budget = ThinkingBudget(length, opening, think.closer, encode(think.closer))
        if think.reopening:
            words.add(encode(think.reopening))
    return TokenRules((*allowed,), (*words,), budget) if allowed or words or budget else None
