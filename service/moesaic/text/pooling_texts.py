"""Tokenises a pooling model's texts and pairs as sentence-transformers does, and cuts long ones."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from moesaic.core.errors import InvalidRequestError, StartupError
from moesaic.models.spec.pooling import PoolingSpec
from moesaic.text.chat_template import ChatTemplate, read_templates
from moesaic.text.quoting import TokenQuoter
from moesaic.text.seams import LETTER
from moesaic.text.tokenizer import LoadedTokenizer

_CHARS_A_TOKEN = 8  # a first guess, on the high side
_MARGIN = 256  # tokens. Those next to a cut in the text may not be the whole text's.


class Cut(NamedTuple):
    """The most tokens to keep of an input, and whether those are its last."""

    tokens: int
    keeps_end: bool = False

    def of(self, ids: Sequence[int], before: int = 0, after: int = 0) -> Sequence[int]:
        """Cut between the first `before` ids and the last `after`, which stay."""
        if (excess := len(ids) - self.tokens) <= 0:
            return ids
        if self.tokens <= before + after:
            raise _no_room(self.tokens)
        start = before if self.keeps_end else self.tokens - after
        return [*ids[:start], *ids[start + excess :]]


class PoolingTexts:
    """Any thread may call it."""

    def __init__(
        self, spec: PoolingSpec, loaded: LoadedTokenizer, folder: Path, given_template: str | None
    ) -> None:
        self._spec, self._tokenizer = spec, loaded.tokenizer
        self._quoter = TokenQuoter(loaded.tokenizer)
        self.longest_token = max(map(len, loaded.tokenizer.get_vocab()))
        source = given_template or (read_templates(folder).default if spec.uses_template else None)
        if spec.uses_template and source is None:
            raise StartupError(
                "sentence_bert_config.json needs a chat template, and there is none."
            )
        self._template = None if source is None else ChatTemplate(source, loaded.named_tokens)
        letter = loaded.tokenizer.encode(LETTER)
        own = [n for n, sequence in enumerate(letter.sequence_ids) if sequence is not None]
        self._before, self._after = letter.ids[: own[0]], letter.ids[own[-1] + 1 :]

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def prompt_length(self, prompt: str, *, special: bool) -> int:
        """Count the tokens that stand before a text's own."""
        if not prompt or self._spec.uses_template:
            return 0
        return len(self.ids(self._cased(prompt))) + special * len(self._before)

    def ids(self, text: str | tuple[str, str], *, special: bool = False) -> list[int]:
        # The batch call releases the GIL.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=special)
        ids: list[int] = encoding.ids
        return ids

    def encode(
        self, texts: Sequence[str], prompt: str, cut: Cut | None, *, special: bool
    ) -> list[Sequence[int]]:
        """Encode single texts. A cut spares the prompt, and the tokens that the tokenizer adds."""
        if self._spec.uses_template:
            return [
                self._fitted([text], self._renderer(("user",), prompt, {}), cut) for text in texts
            ]
        whole = [self._cased(prompt + (self._near(text, cut) if cut else text)) for text in texts]
        encodings = self._tokenizer.encode_batch_fast(whole, add_special_tokens=special)
        if cut is None:
            return [each.ids for each in encodings]
        before = self.prompt_length(prompt, special=special) or special * len(self._before)
        return [cut.of(each.ids, before, special * len(self._after)) for each in encodings]

    def encode_pair(
        self, query: str, document: str, prompt: str, values: Mapping[str, Any], cut: Cut | None
    ) -> Sequence[int]:
        """A cut shortens the longer text first, and never the template around them."""

        def plain(texts: Sequence[str]) -> list[int]:
            pair = self._cased(prompt + texts[0]), self._cased(texts[1])
            return self.ids("".join(pair) if self._spec.joins_pairs else pair, special=True)

        encode = self._renderer(("query", "document"), prompt, values) if self._template else plain
        return self._fitted([query, document], encode, cut)

    def shortened(self, text: str, cut: Cut) -> str:
        text = self._near(text, cut)
        [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=False)
        if len(offsets := encoding.offsets) <= cut.tokens:
            return text
        if cut.keeps_end:
            return text[max(offsets[-cut.tokens - 1][1], 1) :]
        return text[: min(offsets[cut.tokens][0], len(text) - 1)]

    def _renderer(
        self, roles: Sequence[str], prompt: str, values: Mapping[str, Any]
    ) -> Callable[[Sequence[str]], list[int]]:
        template, quoter = self._template, self._quoter
        assert template is not None
        system = [{"role": "system", "content": quoter.quote(prompt)}] if prompt else []
        values = quoter.quote_all(values)

        def encode(texts: Sequence[str]) -> list[int]:
            pairs = zip(roles, texts, strict=True)
            messages = [{"role": role, "content": quoter.quote(text)} for role, text in pairs]
            text = self._cased(
                template.render(system + messages, None, self._spec.opens_reply, values)
            )
            ids = quoter.encode(text) if quoter.has_quotes(text) else self.ids(text)
            if self._spec.uses_template:
                return ids
            # Templates for vLLM leave these to the tokenizer.
            begun = ids[: len(self._before)] == self._before
            return [*(() if begun else self._before), *ids, *self._after]

        return encode

    def _fitted(
        self, texts: Sequence[str], encode: Callable[[Sequence[str]], list[int]], cut: Cut | None
    ) -> list[int]:
        if cut is None:
            return encode(texts)
        texts = [self._near(text, cut) for text in texts]
        while (excess := len(ids := encode(texts)) - cut.tokens) > 0:
            lengths = [len(self.ids(text)) for text in texts]
            if max(lengths) <= 1:
                raise _no_room(cut.tokens)
            # A special token in a text counts as one here, and is then spelt out.
            room = sum(lengths) - excess if sum(lengths) > excess + 1 else sum(lengths) // 2
            short = min(*lengths, room // 2) if len(texts) > 1 else 0
            longest = lengths.index(max(lengths))
            texts = [
                self.shortened(text, cut._replace(tokens=room - short if n == longest else short))
                for n, text in enumerate(texts)
            ]
        return ids

    def _near(self, text: str, cut: Cut) -> str:
        """Drop text that is sure to be cut, so that tokenising costs what the kept part does."""
        size = _CHARS_A_TOKEN * (cut.tokens + _MARGIN)
        while 2 * size < len(text):
            part = text[-size:] if cut.keeps_end else text[:size]
            if len(self.ids(part)) >= cut.tokens + _MARGIN:
                return part
            size *= 2
        return text

    def _cased(self, text: str) -> str:
        return text.lower() if self._spec.lower_case else text


def _no_room(tokens: int) -> InvalidRequestError:
    return InvalidRequestError(
        "truncate_prompt_tokens", f"{tokens} leaves no room beside the tokens around the text"
    )
