"""/tokenize and /detokenize, as vLLM has them."""

from functools import partial

from moesaic.router.openai.chats import read_chat_prompt
from moesaic.router.request import Prompt
from moesaic.router.router import MAX_TOKENIZED, Router
from moesaic.router.web.calls import Json
from moesaic.router.web.fields import Fields
from moesaic.router.web.options import read_token_ids


async def tokenize(router: Router, body: Fields, size: int) -> Json:
    prompt: Prompt
    if body.peek("messages") is None:
        prompt = body.require("prompt", str)
        add_special_tokens = body.take("add_special_tokens", bool) is not False
    else:
        prompt = await router.read(size, partial(read_chat_prompt, body, MAX_TOKENIZED))
        add_special_tokens = False
    with_labels = body.take("return_token_strs", bool)
    body.finish(neutral={"add_special_tokens": [False]})
    ids = (await router.tokenize(prompt, add_special_tokens=add_special_tokens)).ids
    labels = None
    if with_labels:
        labels = await router.read(size, lambda: list(map(router.vocabulary.label, ids)))
    context = router.context if router.ready else None
    return {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": labels}


async def detokenize(router: Router, body: Fields, size: int) -> Json:
    ids = await router.read(size, partial(read_token_ids, "tokens", body.require("tokens", list)))
    body.finish()
    return {"prompt": await router.detokenize(ids)}
