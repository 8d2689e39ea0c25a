"""Turns a pooling request into checked token ids, and says which of them are pooled."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, repeat
from pathlib import Path
from typing import NamedTuple, TypeVar

from moesaic.core.errors import InvalidRequestError
from moesaic.core.packed_ids import PackedIds
from moesaic.core.sequence import Image, require_fitting, require_token_ids
from moesaic.core.settings import Settings
from moesaic.core.shard import ShardInfo
from moesaic.models.spec.pooling import PoolingSpec
from moesaic.router.request.lengths import refuse_far_too_long
from moesaic.router.request.pooling_request import (
    MAX_INPUT_TOKENS,
    EmbeddingRequest,
    ScoringRequest,
    Truncation,
)
from moesaic.router.request.prompts import Encoded
from moesaic.text.chat_template import given_template
from moesaic.text.pooling_texts import Cut, PoolingTexts
from moesaic.text.tokenizer import read_tokenizer

logger = logging.getLogger(__name__)

T = TypeVar("T")

# At once. The tokenizer's results take hundreds of bytes a token.
_MOST_TEXTS, _MOST_CHARS = 256, 2**19


class PoolingInput(NamedTuple):
    ids: PackedIds
    pooled: range  # of positions. Nothing after them needs to run.
    images: tuple[Image, ...] = ()


class PoolingEncoder:
    """Any thread may call it. Without a tokenizer it takes only ids."""

    def __init__(self, spec: PoolingSpec, settings: Settings, folder: Path) -> None:
        self._spec, self._prompts = spec, dict(spec.prompts)
        self._default_values = settings.default_chat_template_kwargs
        loaded = read_tokenizer(folder)
        self._texts = loaded and PoolingTexts(spec, loaded, folder, given_template(settings))
        if spec.label_tokens and self._texts and not self._texts.has_template:
            logger.warning(
                "A query and a document are only joined, so clients must send the model's own "
                "prompt around them. Or pass a --chat-template for the roles query and document."
            )
        if spec.mode == "cls":
            logger.warning("CLS pooling reads the first token, which sees no other in a decoder.")

    def singles(
        self, request: EmbeddingRequest, inputs: Sequence[str | Encoded], info: ShardInfo
    ) -> list[PoolingInput]:
        """Encode a request's `inputs`, of which all but the texts have their ids already."""
        cut, special = _cut(request.truncation, info), request.add_special_tokens
        prompt = self._prompt(request.prompt_name)

        def each_input() -> Iterator[tuple[Encoded, int]]:
            for _, run in groupby(inputs, type):
                given = list(run)
                if texts := [each for each in given if isinstance(each, str)]:
                    yield from self._encode("input", texts, prompt, cut, info, special=special)
                for each in (each for each in given if isinstance(each, Encoded)):
                    yield each._replace(ids=cut.of(each.ids)) if cut else each, 0

        return self._checked("input", each_input(), info)

    def around_chats(self, request: EmbeddingRequest) -> tuple[Sequence[int], Sequence[int]]:
        """Return the ids that go before each chat's own, and after them."""
        return self._require_texts("messages").added_ids if request.wraps_chats else ((), ())

    def pairs(self, request: ScoringRequest, info: ShardInfo) -> list[PoolingInput]:
        """Return a cross-encoder's input for each document."""
        texts, cut = self._require_texts("documents"), _cut(request.truncation, info)
        queries, documents = self._limited(request, texts)
        prompt, values = self._query_prompt(request), {**self._default_values}
        values |= request.template_values
        if request.instruction is not None:  # where vLLM's templates look for it
            values["instruction"] = request.instruction
        for name, own in (("queries", queries), ("documents", documents)) if cut is None else ():
            self._refuse_far_too_long(name, own, info)
        self._refuse_far_too_long("instruction", [prompt], info)
        pairs = zip(queries if queries[1:] else repeat(queries[0]), documents, strict=False)
        encoded = (
            Encoded(ids)
            for some in _batches(pairs, lambda pair: len(prompt) + sum(map(len, pair)))
            for ids in texts.encode_pairs(some, prompt, values, cut)
        )
        return self._checked("documents", zip(encoded, repeat(0)), info)

    def apart(self, request: ScoringRequest, info: ShardInfo) -> list[PoolingInput]:
        """Return an embedding model's input for each query, and then for each document."""
        queries, documents = self._limited(request, self._require_texts("documents"))
        cut, inputs = _cut(request.truncation, info), []
        self._refuse_far_too_long("instruction", [self._query_prompt(request)], info)
        for name, texts, prompt in (
            ("queries", queries, self._query_prompt(request)),
            ("documents", documents, self._prompt(None)),
        ):
            inputs += self._checked(name, self._encode(name, texts, prompt, cut, info), info)
        return inputs

    def _encode(
        self,
        name: str,
        texts: Sequence[str],
        prompt: str,
        cut: Cut | None,
        info: ShardInfo,
        *,
        special: bool = True,
    ) -> Iterator[tuple[Encoded, int]]:
        """Yield each text's ids, with the number of them that pooling skips."""
        encoder = self._require_texts(name)
        skipped = 0 if self._spec.pools_prompt else encoder.prompt_length(prompt, special=special)
        if cut is None:
            self._refuse_far_too_long(name, texts, info)
        for some in _batches(texts, lambda text: len(prompt) + len(text)):
            for ids in encoder.encode(some, prompt, cut, special=special):
                yield Encoded(ids), skipped

    def _checked(
        self, name: str, inputs: Iterable[tuple[Encoded, int]], info: ShardInfo
    ) -> list[PoolingInput]:
        checked, total = [], 0
        for index, ((ids, images, _), skipped) in enumerate(inputs):
            field = f"{name}[{index}]"
            if not ids:
                raise InvalidRequestError(field, "must have at least one token")
            require_fitting(field, len(ids), info.max_model_len)
            require_token_ids(field, ids, info.vocab_size)
            if (total := total + len(ids)) > MAX_INPUT_TOKENS:
                raise InvalidRequestError(
                    name, f"may have at most {MAX_INPUT_TOKENS} tokens in all"
                )
            pooled = self._pooled(ids, min(skipped, len(ids) - 1))
            images = tuple(each for each in images if each.end <= pooled.stop)
            checked.append(PoolingInput(PackedIds.of(ids), pooled, images))
        return checked

    def _pooled(self, ids: Sequence[int], first: int) -> range:
        if self._spec.mode == "cls":
            return range(first, first + 1)
        if self._spec.mode != "lasttoken":
            return range(first, len(ids))
        end = len(ids)
        while end > 1 and ids[end - 1] == self._spec.pad_token_id:
            end -= 1
        return range(end - 1, end)

    def _limited(self, request: ScoringRequest, texts: PoolingTexts) -> list[Sequence[str]]:
        return [
            [text for some in _batches(own, len) for text in texts.shortened(some, Cut(most))]
            if most
            else own
            for own, most in (
                (request.queries, request.max_tokens_per_query),
                (request.documents, request.max_tokens_per_doc),
            )
        ]

    def _query_prompt(self, request: ScoringRequest) -> str:
        given = request.instruction
        return self._prompt(request.prompt_name) if given is None else given

    def _prompt(self, name: str | None) -> str:
        if name is None:
            return self._spec.default_prompt
        if name not in self._prompts:
            known = ", ".join(self._prompts) or "none"
            raise InvalidRequestError("prompt_name", f"is not among the model's prompts: {known}")
        return self._prompts[name]

    def _refuse_far_too_long(self, name: str, texts: Sequence[str], info: ShardInfo) -> None:
        encoder = self._require_texts(name)
        for index, text in enumerate(texts):
            try:
                refuse_far_too_long(text, info.max_model_len, encoder.longest_token, encoder.ids)
            except InvalidRequestError as error:
                error.field = f"{name}[{index}]"
                raise

    def _require_texts(self, name: str) -> PoolingTexts:
        if self._texts is None:
            raise InvalidRequestError(name, "the model has no tokenizer; embed token ids")
        return self._texts


def _batches(inputs: Iterable[T], chars_of: Callable[[T], int]) -> Iterator[list[T]]:
    batch, chars = [], 0
    for each in inputs:
        batch.append(each)
        if (chars := chars + chars_of(each)) >= _MOST_CHARS or len(batch) == _MOST_TEXTS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _cut(truncation: Truncation, info: ShardInfo) -> Cut | None:
    tokens = truncation.within(info.max_model_len)
    return None if tokens is None else Cut(tokens, keeps_end=truncation.side == "left")
