"""Turns prompts into token ids."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from tokenizers import Tokenizer

from moesaic.checkpoint.tokenizer_files import has_kimis_tokenizer
from moesaic.core.errors import InvalidRequestError, StartupError
from moesaic.core.sequence import Image, require_room
from moesaic.core.vision_config import Tiling, VisionConfig
from moesaic.router.request.generation_request import Prompt
from moesaic.router.request.images.markers import expand_markers, mark_parts
from moesaic.router.request.images.patching import Picture
from moesaic.router.request.lengths import refuse_far_too_long
from moesaic.router.request.truncation import without_far_start
from moesaic.text.calls.reasoning import THINK, Thinking, begun_text
from moesaic.text.chat_template import ChatTemplate, TemplateSources, read_templates
from moesaic.text.chats import Chat, ImagePart, images_in
from moesaic.text.dialects.choosing import choose_layout
from moesaic.text.quoting import QUOTE_CHARS, TokenQuoter
from moesaic.text.template_inputs import TemplateInputs
from moesaic.text.text_encoder import TextEncoder
from moesaic.text.tokenizer import read_tokenizer
from moesaic.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_SCHEMA = "answer_schema"


class Encoded(NamedTuple):
    """A prompt as token ids, with its images and whether it leaves the model reasoning."""

    ids: Sequence[int]
    images: tuple[Image, ...] = ()
    thinking: Thinking = Thinking.NO


class PromptEncoder:
    """Renders and tokenises prompts, on any thread. Without a tokenizer it takes only ids."""

    def __init__(
        self,
        tokenizer: Tokenizer | None = None,
        template: ChatTemplate | None = None,
        eos_token_ids: frozenset[int] = frozenset(),
        vision: VisionConfig | None = None,
        tool_call_parser: str = "auto",
        *,
        tool_template: ChatTemplate | None = None,
        default_values: Mapping[str, Any] | None = None,
    ) -> None:
        """Chats with tools get `tool_template`, if there is one."""
        templates = [each for each in (tool_template, template) if each]
        self.layout = choose_layout(tool_call_parser, [each.source for each in templates])
        self.vocabulary = Vocabulary(tokenizer)
        self.eos_token_ids = eos_token_ids
        self.tool_format = self.layout.calls
        self._tokenizer = tokenizer
        self._vision = vision
        self._marker = _image_marker(tokenizer, vision)
        self._quoter = None if tokenizer is None else TokenQuoter(tokenizer, self._marker)
        self._texts = TextEncoder(tokenizer, self._quoter) if tokenizer and self._quoter else None
        self.tag_ids = self._quoter.tag_ids if self._quoter else {}
        self._default_values = self._template_values(default_values or {})
        try:
            for each in templates:
                each.check_names(self._default_values)
        except InvalidRequestError as error:
            raise StartupError(f"--default-chat-template-kwargs is refused. {error}") from None
        as_parts = vision is not None and isinstance(vision.sizing, Tiling)
        self._inputs, self._tool_inputs = (
            TemplateInputs(each, self._quoter, self.tool_format, as_parts=as_parts)
            if each and self._quoter
            else None
            for each in (template, tool_template)
        )
        tokens = () if tokenizer is None else tokenizer.get_vocab()
        self._longest_token = max([QUOTE_CHARS, *map(len, tokens)])

    @classmethod
    def load(
        cls,
        folder: Path,
        vision: VisionConfig | None = None,
        template_source: str | None = None,
        tool_call_parser: str = "auto",
        default_values: Mapping[str, Any] | None = None,
    ) -> Self:
        if (loaded := read_tokenizer(folder)) is None:
            logger.warning("%s has no tokenizer, so prompts must be token ids.", folder)
            return cls()
        try:
            sources = (
                TemplateSources(template_source) if template_source else read_templates(folder)
            )
        except (LookupError, TypeError) as error:
            raise StartupError(f"The chat templates in {folder} are broken: {error}") from None
        compiled = partial(ChatTemplate, has_kimis_tokenizer=has_kimis_tokenizer(folder))
        template, tool_template = (
            None if source is None else compiled(source, loaded.named_tokens, needs_tools=tools)
            for source, tools in ((sources.default, False), (sources.tool_use, True))
        )
        return cls(
            loaded.tokenizer,
            template,
            loaded.eos_token_ids,
            vision,
            tool_call_parser,
            tool_template=tool_template,
            default_values=default_values,
        )

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    def images_of(self, chat: Chat) -> list[ImagePart]:
        """Return a chat's images in the order of its prompt, in which results may have moved."""
        images = images_in(chat.messages)
        if len(images) > 1 and self.tool_format:
            return images_in(self.tool_format.fitted(chat.messages))
        return images

    def encode(
        self,
        prompt: Prompt,
        context: int | None = None,
        pictures: Sequence[Picture] = (),
        add_special_tokens: bool = True,
        keep: int | None = None,
        schema: Mapping[str, Any] | None = None,
        salt: bytes | None = None,
    ) -> Encoded:
        """Encode a prompt and a chat's `pictures`. Given a context, refuse what does not fit.

        `schema` is that of the answer, which some templates show to the model. With a `salt`, the
        text is remembered for later prompts that have the same.
        """
        if isinstance(prompt, tuple):
            return Encoded(prompt)
        if isinstance(prompt, str):
            text, thinking = prompt, Thinking.NO
        else:
            text, add_special_tokens = self._render(prompt, schema), False
            thinking = self._thinking_after(text, prompt)
        encode = partial(self._encode_text, add_special_tokens=add_special_tokens, salt=salt)
        if pictures:
            if self._vision is None or self._marker is None or self._tokenizer is None:
                raise InvalidRequestError("messages", "the tokenizer has no token for images")
            text = mark_parts(text, self._tokenizer.id_to_token, pictures, self._vision)
        if keep is not None:  # so many tokens of its end, to which the caller cuts it
            text = without_far_start(text, keep, encode, self._marker)
        if context is not None:
            refuse_far_too_long(text, context, self._longest_token, encode)
        ids, images = encode(text), tuple[Image, ...]()
        if pictures and self._vision:
            ids, images = expand_markers(ids, self._vision.image_token_id, pictures)
        if context is not None:
            require_room(len(ids), context)
        return Encoded(ids, images, thinking)

    def _encode_text(
        self, text: str, *, add_special_tokens: bool, salt: bytes | None
    ) -> Sequence[int]:
        if self._texts is None:
            raise InvalidRequestError("prompt", "the model has no tokenizer; send token ids")
        return self._texts.encode(text, add_special_tokens=add_special_tokens, salt=salt)

    def _render(self, chat: Chat, schema: Mapping[str, Any] | None) -> str:
        if self._quoter is None:
            raise InvalidRequestError("messages", "the model has no tokenizer; send token ids")
        if (inputs := (self._tool_inputs if chat.tools else None) or self._inputs) is None:
            raise InvalidRequestError("messages", "the model has no chat template; send a prompt")
        if chat.callable_tools and self.tool_format is None:
            raise InvalidRequestError(
                "tools", "this model's format is not known; the server needs --tool-call-parser"
            )
        marker = f"{secrets.randbits(64):020d}" if chat.ending == "open" else ""
        messages, tools = inputs.values(chat, marker)
        values = self._default_values | self._template_values(chat.template_values)
        values = inputs.efforts.fitted(values)
        if schema is not None and _SCHEMA in inputs.template.source:
            values[_SCHEMA] = self._quoter.quote_all(schema)
        text = inputs.template.render(messages, tools, chat.ending == "reply", values)
        if marker:
            text, found, _ = text.rpartition(marker)
            if not found:
                raise InvalidRequestError("messages", "the chat template drops the last one")
        return text

    def _template_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = self._quoter.quote_all(given) if self._quoter else {}
        # DeepSeek's and Kimi's templates say `thinking`.
        if self.layout.think is THINK and "enable_thinking" in values:
            values.setdefault("thinking", values["enable_thinking"])
        return values

    def _thinking_after(self, text: str, chat: Chat) -> Thinking:
        if self.layout.think is None or self._quoter is None:
            return Thinking.NO
        begun = begun_text(chat)
        before = text.rstrip().removesuffix(self._quoter.quote(begun).strip()) if begun else text
        is_reply = chat.ending == "reply" or chat.continues_a_reply
        return self.layout.thinking_after(before, begun if is_reply else None)


def message_ends(chat_ids: Sequence[int], end_ids: frozenset[int]) -> tuple[int, ...]:
    """Return where a later chat is likely to part from this one, as lengths.

    Another chat shares the first message. An edit changes the last. And the next turn parts after
    the last, because templates drop the reasoning that this turn's reply begins with.
    """
    # Users' text cannot hold these ids, since it is quoted.
    ends = (1 + np.flatnonzero(np.isin(np.asarray(chat_ids), [*end_ids], kind="sort"))).tolist()
    return tuple(sorted({*ends[:1], *ends[-2:]}))


def _image_marker(tokenizer: Tokenizer | None, vision: VisionConfig | None) -> str | None:
    if tokenizer is None or vision is None:
        return None
    token = tokenizer.get_added_tokens_decoder().get(vision.image_token_id)
    return None if token is None else str(token.content)
