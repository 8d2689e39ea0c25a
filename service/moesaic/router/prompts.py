"""Turns prompts into token ids."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress, count
from pathlib import Path
from typing import Any, NamedTuple, Self

from tokenizers import AddedToken, Tokenizer

from moesaic.core.errors import InvalidRequestError, StartupError
from moesaic.core.json_files import read_optional_json
from moesaic.core.sequence import Image, require_room
from moesaic.core.vision_config import Tiling, VisionConfig
from moesaic.router.chat_template import ChatTemplate, read_template_source
from moesaic.router.images.markers import expand_markers, mark_parts
from moesaic.router.images.patching import Picture
from moesaic.router.lengths import refuse_far_too_long
from moesaic.router.quoting import QUOTE_CHARS, TokenQuoter
from moesaic.router.request import Chat, Message, Prompt
from moesaic.router.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_OTHER_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.model", "vocab.json")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Encoded(NamedTuple):
    ids: tuple[int, ...]
    images: tuple[Image, ...] = ()


class PromptEncoder:
    """Safe to call from any thread. Without a tokenizer it takes only token ids."""

    def __init__(
        self,
        tokenizer: Tokenizer | None = None,
        template: ChatTemplate | None = None,
        eos_token_ids: frozenset[int] = frozenset(),
        vision: VisionConfig | None = None,
    ) -> None:
        self.vocabulary = Vocabulary(tokenizer)
        self.eos_token_ids = eos_token_ids
        self._tokenizer = tokenizer
        self._template = template
        self._vision = vision
        self._marker = _image_marker(tokenizer, vision)
        self._quoter = None if tokenizer is None else TokenQuoter(tokenizer, self._marker)
        tokens = () if tokenizer is None else tokenizer.get_vocab()
        self._longest_token = max([QUOTE_CHARS, *map(len, tokens)])

    @classmethod
    def load(cls, folder: Path, vision: VisionConfig | None = None) -> Self:
        if not (folder / "tokenizer.json").exists():
            if any((folder / name).exists() for name in _OTHER_TOKENIZER_FILES):
                raise StartupError(
                    f"{folder} has a tokenizer, but no tokenizer.json. To write that file, "
                    "load the tokenizer with transformers and call save_pretrained."
                )
            logger.warning("%s has no tokenizer, so prompts must be token ids.", folder)
            return cls()
        config = read_optional_json(folder / "special_tokens_map.json")
        config |= read_optional_json(folder / "tokenizer_config.json")
        try:
            named_tokens = _named_tokens(config)
            tokenizer = _read_tokenizer(folder, config)
            source = read_template_source(folder, config)
        except Exception as error:  # tokenizers raises plain Exception
            raise StartupError(f"The tokenizer in {folder} is broken: {error}") from None
        eos_id = tokenizer.token_to_id(named_tokens.get("eos_token", ""))
        return cls(
            tokenizer,
            None if source is None else ChatTemplate(source, named_tokens),
            frozenset(() if eos_id is None else (eos_id,)),
            vision,
        )

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    def encode(
        self, prompt: Prompt, context: int | None = None, pictures: Sequence[Picture] = ()
    ) -> Encoded:
        """`pictures` are a chat's images. Given a context, refuse a prompt that does not fit it."""
        if isinstance(prompt, tuple):
            return Encoded(prompt)
        text, encode = self._prepare(prompt)
        if pictures:
            if self._vision is None or self._marker is None:
                raise InvalidRequestError("messages", "the tokenizer has no token for images")
            text = mark_parts(text, self._marker, pictures, self._vision)
        if context is not None:
            refuse_far_too_long(text, context, self._longest_token, encode)
        encoded = Encoded(tuple(encode(text)))
        if pictures and self._vision:
            encoded = Encoded(*expand_markers(encoded.ids, self._vision.image_token_id, pictures))
        if context is not None:
            require_room(len(encoded.ids), context)
        return encoded

    def _encode_text(self, text: str, *, add_special_tokens: bool) -> tuple[int, ...]:
        if self._tokenizer is None:
            raise InvalidRequestError("prompt", "the model has no tokenizer; send token ids")
        # The batch call releases the GIL.
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return tuple(encoding.ids)

    def _prepare(self, prompt: str | Chat) -> tuple[str, Callable[[str], Sequence[int]]]:
        """Return the whole text, and what encodes it."""
        if isinstance(prompt, str):
            return prompt, partial(self._encode_text, add_special_tokens=True)
        if self._quoter is None:
            raise InvalidRequestError("messages", "the model has no tokenizer; send token ids")
        if self._template is None:
            raise InvalidRequestError("messages", "the model has no chat template; send a prompt")
        # Idefics3's published templates render a plain string as nothing.
        as_parts = self._vision is not None and isinstance(self._vision.sizing, Tiling)
        messages = [_for_template(each, self._quoter, as_parts) for each in prompt.messages]
        values = {
            name: self._quoter.quote(value) if isinstance(value, str) else value
            for name, value in prompt.template_values.items()
        }
        text = self._template.render(messages, values)
        if self._quoter.has_quotes(text):
            return text, self._quoter.encode
        return text, partial(self._encode_text, add_special_tokens=False)


def message_ends(chat_ids: Sequence[int], end_ids: frozenset[int]) -> tuple[int, ...]:
    """Return where a later chat is likely to part from this one, as lengths.

    Another chat shares the first message. An edit changes the last. And the next turn parts after
    the last, because templates drop the reasoning that this turn's reply begins with.
    """
    # Users' text cannot hold these ids, since it is quoted.
    ends = list(compress(count(1), map(end_ids.__contains__, chat_ids)))
    return tuple(sorted({*ends[:1], *ends[-2:]}))


def _for_template(message: Message, quoter: TokenQuoter, as_parts: bool) -> dict[str, Any]:
    role = "system" if message.role == "developer" else message.role  # OpenAI's newer name
    values: dict[str, Any] = {"role": role}
    if isinstance(message.content, str) and not as_parts:
        values["content"] = quoter.quote(message.content)
    else:
        values["content"] = [
            {"type": "text", "text": quoter.quote(part)}
            if isinstance(part, str)
            else {"type": "image"}
            for part in message.parts
        ]
    if message.name is not None:
        values["name"] = quoter.quote(message.name)
    return values


def _image_marker(tokenizer: Tokenizer | None, vision: VisionConfig | None) -> str | None:
    if tokenizer is None or vision is None:
        return None
    token = tokenizer.get_added_tokens_decoder().get(vision.image_token_id)
    return None if token is None else str(token.content)


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and the like."""
    return {
        name: token if isinstance(token, str) else token["content"]
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def _read_tokenizer(folder: Path, config: Mapping[str, Any]) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # Some checkpoints list added tokens only in tokenizer_config.json.
    known = tokenizer.get_added_tokens_decoder()
    listed = {int(id_): token for id_, token in config.get("added_tokens_decoder", {}).items()}
    for id_ in sorted(listed.keys() - known.keys()):
        flags = {flag: listed[id_][flag] for flag in _TOKEN_FLAGS if flag in listed[id_]}
        tokenizer.add_tokens([AddedToken(listed[id_]["content"], **flags)])
    return tokenizer
