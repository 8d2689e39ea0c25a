"""Tokenises a pooling model's texts and pairs as sentence-transformers does, and cuts long ones."""

from collections.abc import Callable, Mapping, Sequence
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Encoding

from moesaic.core.errors import InvalidRequestError, StartupError
from moesaic.models.spec.pooling import PoolingSpec
from moesaic.text.chat_template import ChatTemplate, read_templates
from moesaic.text.quoting import TokenQuoter
from moesaic.text.seams import LETTER
from moesaic.text.tokenizer import LoadedTokenizer

Texts = Sequence[str]  # of one input: a text, or a query and a document
_Encode = Callable[[Sequence[Texts]], list[list[int]]]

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
            raise no_room(self.tokens)
        start = before if self.keeps_end else self.tokens - after
        return [*ids[:start], *ids[start + excess :]]

    def of_text(self, text: str, encoding: Encoding) -> str:
        """A text with too many tokens loses at least a character."""
        if (excess := len(encoding) - self.tokens) <= 0:
            return text
        dropped = encoding.token_to_chars(excess - 1 if self.keeps_end else self.tokens)
        assert dropped is not None  # only an added token has no place
        start, end = dropped
        return text[max(end, 1) :] if self.keeps_end else text[: min(start, len(text) - 1)]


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

    @property
    def added_ids(self) -> tuple[Sequence[int], Sequence[int]]:
        """What the tokenizer puts before a text, and after it."""
        return self._before, self._after

    def prompt_length(self, prompt: str, *, special: bool) -> int:
        """Count the tokens that stand before a text's own."""
        if not prompt or self._spec.uses_template:
            return 0
        return len(self.ids(self._cased(prompt))) + special * len(self._before)

    def ids(self, text: str) -> list[int]:
        return self._ids_of([text], special=False)[0]

    def encode(
        self, texts: Sequence[str], prompt: str, cut: Cut | None, *, special: bool
    ) -> Sequence[Sequence[int]]:
        """Encode single texts. A cut spares the prompt, and the tokens that the tokenizer adds."""
        if self._spec.uses_template:
            return self._fitted(
                [[text] for text in texts], self._renderer(("user",), prompt, {}), cut
            )
        whole = [self._cased(prompt + (self._near(text, cut) if cut else text)) for text in texts]
        encoded = self._ids_of(whole, special=special)
        if cut is None:
            return encoded
        before = self.prompt_length(prompt, special=special) or special * len(self._before)
        return [cut.of(ids, before, special * len(self._after)) for ids in encoded]

    def encode_pairs(
        self, pairs: Sequence[Texts], prompt: str, values: Mapping[str, Any], cut: Cut | None
    ) -> list[list[int]]:
        """A cut shortens the longer text first, and never the template around them."""

        def plain(inputs: Sequence[Texts]) -> list[list[int]]:
            cased = [(self._cased(prompt + query), self._cased(text)) for query, text in inputs]
            joined = ["".join(pair) if self._spec.joins_pairs else pair for pair in cased]
            return self._ids_of(joined, special=True)

        encode = self._renderer(("query", "document"), prompt, values) if self._template else plain
        return self._fitted(pairs, encode, cut)

    def shortened(self, texts: Sequence[str], cut: Cut) -> list[str]:
        texts = [self._near(text, cut) for text in texts]
        return [cut.of_text(*each) for each in zip(texts, self._placed(texts), strict=True)]

    def _ids_of(self, texts: Sequence[str | tuple[str, str]], *, special: bool) -> list[list[int]]:
        # The batch calls release the GIL, and use every core.
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=special)
        return [each.ids for each in encodings]

    def _placed(self, texts: Sequence[str]) -> list[Encoding]:
        """Tokenise them with each token's place in its text."""
        encodings: list[Encoding] = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return encodings

    def _renderer(self, roles: Sequence[str], prompt: str, values: Mapping[str, Any]) -> _Encode:
        template, quoter = self._template, self._quoter
        assert template is not None
        system = [{"role": "system", "content": quoter.quote(prompt)}] if prompt else []
        values = quoter.quote_all(values)

        def render(texts: Texts) -> str:
            pairs = zip(roles, texts, strict=True)
            messages = [{"role": role, "content": quoter.quote(text)} for role, text in pairs]
            return self._cased(
                template.render(system + messages, None, self._spec.opens_reply, values)
            )

        def encode(inputs: Sequence[Texts]) -> list[list[int]]:
            texts = list(map(render, inputs))
            plain = iter(self._ids_of([*filterfalse(quoter.has_quotes, texts)], special=False))
            encoded = [
                quoter.encode(text) if quoter.has_quotes(text) else next(plain) for text in texts
            ]
            return encoded if self._spec.uses_template else list(map(self._wrapped, encoded))

        return encode

    def _wrapped(self, ids: list[int]) -> list[int]:
        """Add the tokens that templates for vLLM leave to the tokenizer."""
        begun = ids[: len(self._before)] == self._before
        return [*(() if begun else self._before), *ids, *self._after]

    def _fitted(self, inputs: Sequence[Texts], encode: _Encode, cut: Cut | None) -> list[list[int]]:
        if cut is None:
            return encode(inputs)
        inputs = [[self._near(text, cut) for text in texts] for texts in inputs]
        encoded = encode(inputs)
        while long := [n for n, ids in enumerate(encoded) if len(ids) > cut.tokens]:
            placed = iter(self._placed([text for n in long for text in inputs[n]]))
            for n in long:
                encodings = list(islice(placed, len(inputs[n])))
                inputs[n] = _without(len(encoded[n]) - cut.tokens, inputs[n], encodings, cut)
            for n, ids in zip(long, encode([inputs[n] for n in long]), strict=True):
                encoded[n] = ids
        return encoded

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


def _without(excess: int, texts: Texts, encodings: Sequence[Encoding], cut: Cut) -> list[str]:
    """Take this many tokens from one text or two, and first from the longer."""
    lengths = list(map(len, encodings))
    if max(lengths) <= 1:
        raise no_room(cut.tokens)
    # A special token in a text counts as one here, and is then spelt out.
    room = sum(lengths) - excess if sum(lengths) > excess + 1 else sum(lengths) // 2
    short = min(*lengths, room // 2) if len(texts) > 1 else 0
    longest = lengths.index(max(lengths))
    return [
        cut._replace(tokens=room - short if n == longest else short).of_text(*each)
        for n, each in enumerate(zip(texts, encodings, strict=True))
    ]


def no_room(tokens: int) -> InvalidRequestError:
    return InvalidRequestError(
        "truncate_prompt_tokens", f"{tokens} leaves no room beside the tokens around the text"
    )
