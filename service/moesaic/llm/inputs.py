"""Reads prompts and chats in the forms that vLLM's offline API takes."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NotRequired, TypedDict, TypeVar

from PIL.Image import Image

from moesaic.core.errors import InvalidRequestError, MoesaicError
from moesaic.core.packed_ids import PackedIds
from moesaic.llm.values import as_json, image_file, plain
from moesaic.offline.window import prefix_key
from moesaic.router.api.openai.chats import ChatPrompt
from moesaic.router.api.options import Templated
from moesaic.router.request.generation_request import Prompt
from moesaic.text.chats import ImagePart
from moesaic.text.json_values import require_unicode

T = TypeVar("T")

_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "cache_salt")
_HINTS = ("type", "multi_modal_uuids")
_FORMS = "must be a string, a list of token ids, or a dict with prompt or prompt_token_ids"


class InputError(MoesaicError, ValueError):
    """A call's arguments are wrong. `index` is that of the prompt at fault, if one is."""

    outputs: Sequence[Any] = ()  # those that had ended, with None for each of the others

    def __init__(self, problem: str, index: int | None = None) -> None:
        super().__init__(problem if index is None else f"In input {index}, {problem}")
        self.index = index


class _Extras(TypedDict, total=False):
    mm_processor_kwargs: Mapping[str, Any]
    cache_salt: str


class TextPrompt(_Extras):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Image | Sequence[Image]]]


class TokensPrompt(_Extras):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]  # only for the output


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt


class Input(NamedTuple):
    prompt: Prompt
    text: str | None  # to show in the output
    fields: dict[str, Any]  # of its GenerationRequest
    cache_salt: str = ""


@contextmanager
def blaming(index: int | None = None) -> Iterator[None]:
    """Raise a bad request as a ValueError, which is what vLLM's programs catch."""
    try:
        yield
    except InvalidRequestError as cause:
        raise InputError(str(cause), index) from None


def prompt_list(prompts: Any) -> list[Any]:
    """Return the prompts of a call, which may have been given just one."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    listed = list(prompts)
    is_ids = listed and not hasattr(listed[0], "__len__") and hasattr(listed[0], "__index__")
    return [listed] if is_ids else listed


def chat_list(messages: Any) -> list[Any]:
    listed = list(messages)
    is_batch = not listed or (hasattr(listed[0], "__len__") and not hasattr(listed[0], "keys"))
    return listed if is_batch else [listed]


def one_each(name: str, given: T | Sequence[T], count: int) -> Sequence[T]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise InputError(f"{name}: has {len(given)} entries for {count} prompts")
    return given


def in_cache_order(
    prompts: Sequence[Any], as_bytes: Callable[[Any], bytes], kinds: Sequence[Any]
) -> list[int]:
    """Return the order in which to run them: by kind, with those that begin alike as neighbours."""
    keys = []
    try:
        for prompt in prompts:
            keys.append(prefix_key(as_bytes(prompt)))
    except InvalidRequestError as error:
        raise InputError(str(error), len(keys)) from None
    return sorted(range(len(keys)), key=lambda index: (kinds[index], keys[index]))


def prompt_bytes(given: Any) -> bytes:
    """Return bytes that begin alike where prompts do, without reading any image."""
    text, ids = _text_and_ids(given)
    return (text or "").encode() if ids is None else ids.data


def chat_bytes(messages: Any) -> bytes:
    return json.dumps(messages, ensure_ascii=False, default=_address).encode(errors="replace")


def _address(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else id(value)


def read_prompt(given: Any) -> Input:
    text, ids = _text_and_ids(given)
    prompt = (text or "") if ids is None else ids[:]
    if not isinstance(given, Mapping):
        return Input(prompt, text, {})
    if unknown := given.keys() - {*_KEYS, *_HINTS}:
        raise InvalidRequestError(str(unknown.pop()), f"is none of {', '.join(_KEYS)}")
    fields: dict[str, Any] = {}
    if sizes := given.get("mm_processor_kwargs"):
        fields = Templated.read(
            plain("mm_processor_kwargs", {"mm_processor_kwargs": sizes})
        ).pixels()
    if images := _images(given.get("multi_modal_data") or {}):
        if ids is not None:
            raise InvalidRequestError("multi_modal_data", "needs the prompt as text, and no ids")
        fields["images"] = images
    return Input(prompt, text, fields, str(given.get("cache_salt") or ""))


def read_chat(options: Mapping[str, Any], messages: Any) -> Input:
    listed = json.loads(as_json("messages", messages))
    for message in listed if isinstance(listed, list) else ():
        if isinstance(message, dict) and isinstance(parts := message.get("content"), list):
            message["content"] = list(map(_as_url_part, parts))
    fields = ChatPrompt.read({**options, "messages": listed})
    return Input(fields.chat(), None, fields.pixels())


def _as_url_part(part: Any) -> Any:
    """vLLM's and transformers' parts for an image that is in memory."""
    if isinstance(part, dict) and (url := part.get("image_pil") or part.get("image")):
        return {"type": "image_url", "image_url": url}
    return part


def _text_and_ids(given: Any) -> tuple[str | None, PackedIds | None]:
    text, ids = (given, None) if isinstance(given, str) else (None, given)
    if isinstance(given, Mapping):
        text, ids = given.get("prompt"), given.get("prompt_token_ids")
    if ids is None:
        if not isinstance(text, str):
            raise InvalidRequestError("prompt", _FORMS)
        require_unicode("prompt", text)
        return text, None
    try:
        return text, PackedIds.of(ids.tolist() if hasattr(ids, "tolist") else iter(ids))
    except (TypeError, OverflowError):
        raise InvalidRequestError("prompt", _FORMS) from None


def _images(data: Mapping[str, Any]) -> tuple[ImagePart, ...]:
    if others := data.keys() - {"image"}:
        raise InvalidRequestError("multi_modal_data", f"has {min(others)}; only images are read")
    given = data.get("image")
    images = [] if given is None else given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, Image) for each in images):
        raise InvalidRequestError("multi_modal_data", "must hold PIL images")
    return tuple(ImagePart(f"image[{n}]", image_file(each)) for n, each in enumerate(images))
