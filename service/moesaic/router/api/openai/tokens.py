"""/tokenize and /detokenize, as vLLM has them."""

from functools import partial
from typing import ClassVar

from moesaic.router.api.adapter import Json, count_messages
from moesaic.router.api.field_types import TokenIds
from moesaic.router.api.openai.chats import ChatPrompt
from moesaic.router.api.options import Body
from moesaic.router.api.unsupported import LACKING
from moesaic.router.request.generation_request import Prompt
from moesaic.router.router import MAX_TOKENIZED, Router


class TokenizeTextRequest(Body):
    """The ids of a text or a chat."""

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(ChatPrompt):
    lacking: ClassVar = {
        name: LACKING[name] for name in ("add_special_tokens", "chat_template", "documents")
    }

    return_token_strs: bool = False


class DetokenizeRequest(Body):
    """The text of some ids."""

    tokens: TokenIds


async def tokenize(router: Router, body: Json, size: int) -> Json:
    fields, prompt = await router.read(size, partial(_read_prompt, body))
    if isinstance(fields, TokenizeTextRequest):
        ids = (await router.tokenize(prompt, add_special_tokens=fields.add_special_tokens)).ids
    else:
        ids = (await router.tokenize(prompt, add_special_tokens=False, **fields.pixels())).ids
    labels = None
    if fields.return_token_strs:
        labels = await router.read(size, lambda: list(map(router.vocabulary.label, ids)))
    context = router.context if router.ready else None
    return {"count": len(ids), "max_model_len": context, "tokens": list(ids), "token_strs": labels}


async def detokenize(router: Router, body: Json, size: int) -> Json:
    fields = await router.read(size, partial(DetokenizeRequest.read, body))
    return {"prompt": await router.detokenize(fields.tokens)}


def _read_prompt(body: Json) -> tuple[TokenizeTextRequest | TokenizeChatRequest, Prompt]:
    if body.get("messages") is None:
        text = TokenizeTextRequest.read(body)
        return text, text.prompt
    count_messages(body, "messages", MAX_TOKENIZED)
    fields = TokenizeChatRequest.read(body)
    return fields, fields.chat()
