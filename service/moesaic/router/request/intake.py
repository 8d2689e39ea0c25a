"""Turns a request's prompts into token ids and images, off the event loop."""

from contextlib import nullcontext, suppress
from functools import partial
from itertools import starmap, takewhile
from pathlib import Path

from moesaic.checkpoint.config import read_vision
from moesaic.core.errors import InvalidRequestError, StartupError
from moesaic.core.packed_ids import PackedIds
from moesaic.core.sequence import TokenRules, require_token_ids
from moesaic.core.settings import Settings
from moesaic.router.dispatch.shard_pool import ShardPool
from moesaic.router.request.executors import Executors
from moesaic.router.request.generation_request import (
    MAX_REQUEST_BYTES,
    MAX_REQUEST_BYTES_WITH_IMAGES,
    GenerationRequest,
    Prompt,
)
from moesaic.router.request.images.patching import Picture
from moesaic.router.request.images.reader import ImageReader
from moesaic.router.request.prompts import Encoded, PromptEncoder
from moesaic.router.request.token_rules import token_rules
from moesaic.router.request.truncation import last_tokens, tokens_to_keep
from moesaic.text.calls.reasoning import Thinking
from moesaic.text.chat_template import given_template
from moesaic.text.chats import Chat

_CHARS_A_WORD = 100  # as slow to tokenise as a bad word, with its two calls


class Intake:
    def __init__(
        self, settings: Settings, folder: Path, executors: Executors, shards: ShardPool
    ) -> None:
        self._executors, self._shards = executors, shards
        self._remembers = settings.enable_prefix_caching
        tower = None  # even one that is left out decides how chats are rendered
        with suppress(StartupError) if settings.language_model_only else nullcontext():
            tower = read_vision(folder, settings.hf_overrides)
        self.encoder = PromptEncoder.load(
            folder,
            tower,
            given_template(settings),
            settings.tool_call_parser,
            settings.default_chat_template_kwargs,
        )
        vision = settings.vision_to_run(tower)
        usual = MAX_REQUEST_BYTES_WITH_IMAGES if vision else MAX_REQUEST_BYTES
        self.max_request_bytes = (settings.max_request_mib or 0) * 2**20 or usual
        self._images = ImageReader(vision, settings, self.max_request_bytes) if vision else None
        self._no_images = "this model takes no images"
        if settings.language_model_only:
            self._no_images = "the server takes no images, since it has --language-model-only"

    def close(self) -> None:
        if self._images is not None:
            self._images.close()

    async def encode(
        self, request: GenerationRequest, context: int, salt: bytes | None
    ) -> list[Encoded]:
        """Texts are remembered under `salt`, for the next turn. None keeps nothing."""
        salt = salt if self._remembers else None
        prompts, keep = request.prompts, tokens_to_keep(request, context)
        pairs = [(prompt, await self._read_images(prompt, request, keep)) for prompt in prompts]
        vocab_size = self._shards.info.vocab_size if self._shards.accepting() else 2**31
        schema = request.constraint.schema if request.constraint else None

        def encode(prompt: Prompt, pictures: list[Picture]) -> Encoded:
            special = request.add_special_tokens
            room = context if keep is None else None
            whole = self.encoder.encode(prompt, room, pictures, special, keep, schema, salt)
            kept = whole if keep is None else self._end_of(whole, prompt, pictures, special, keep)
            try:
                return kept._replace(ids=PackedIds.of(kept.ids))
            except OverflowError:
                require_token_ids("prompt", kept.ids, vocab_size)
                raise

        characters = sum(map(_count_characters, prompts))
        return await self._executors.tokenize(characters, lambda: list(starmap(encode, pairs)))

    async def token_rules(
        self, request: GenerationRequest, thinking: Thinking
    ) -> TokenRules | None:
        """The request's `TokenRules`, or None if nothing restricts the tokens."""
        words, allowed = request.bad_words, request.allowed_token_ids or ()
        if not words and not allowed and request.thinking_token_budget is None:
            return None
        build = partial(token_rules, request, thinking, self.encoder, self._shards.info.vocab_size)
        return await self._executors.tokenize(_CHARS_A_WORD * len(words) + len(allowed), build)

    def _end_of(
        self,
        whole: Encoded,
        prompt: Prompt,
        pictures: list[Picture],
        add_special_tokens: bool,
        keep: int,
    ) -> Encoded:
        ids, images = last_tokens(whole.ids, whole.images, pictures, keep)
        if add_special_tokens and isinstance(prompt, str) and len(whole.ids) > keep:
            # As in transformers, the tokens that begin every text stay.
            pairs = zip(self.encoder.encode("").ids[: keep - 1], whole.ids, strict=False)
            first = [added for added, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
            ids = (*first, *ids[len(first) :])
        return whole._replace(ids=ids, images=images)

    async def _read_images(
        self, prompt: Prompt, request: GenerationRequest, keep: int | None
    ) -> list[Picture]:
        parts = self.encoder.images_of(prompt) if isinstance(prompt, Chat) else request.images
        if not parts:
            return []
        if self._images is None:
            raise InvalidRequestError(parts[0].field, self._no_images)
        return await self._images.read(parts, self._shards.info, request, keep)


def _count_characters(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        return prompt.characters
    return len(prompt) if isinstance(prompt, str) else 0
