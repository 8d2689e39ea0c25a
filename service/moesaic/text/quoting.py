"""Keeps the special tokens that users type in a chat from becoming control tokens."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from itertools import groupby
from typing import Any

from tokenizers import Tokenizer

QUOTE_CHARS = 28  # the marker and the token's id
_NOTHING = "99999999"  # in place of an id
_MOST_OPTIONS = 64
# DeepSeek's control tokens hold this bar. Most do not count as special, not even those of roles.
_WIDE_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# Gemma has tokens for these, which are ordinary text.
_HTML = re.compile(
    "</?(table|caption|thead|tbody|tfoot|tr|th|td|h[1-6]|blockquote|strong|em|b|i|u|s|sub|sup|code"
    "|a|html|body|img|span|bbox|ul|li|div|iframe|footer)>"
)


class TokenQuoter:
    """Swaps special tokens for markers while a template renders, then encodes them as text."""

    def __init__(self, tokenizer: Tokenizer, image_marker: str | None = None) -> None:
        self._added = tokenizer.get_added_tokens_decoder()
        self._added_ids = {token.content: id_ for id_, token in self._added.items()}
        self._added_pattern = _any_of(self._added_ids)
        specials = {
            t.content
            for t in self._added.values()
            if t.special or t.content == image_marker or _is_barred(t.content)
        }
        self._special_pattern = _any_of(specials)
        # Tags such as <tool_call> are often added tokens that do not count as special.
        self.tag_ids = {
            text: id_
            for text, id_ in self._added_ids.items()
            if text in specials or text[0] + text[-1] == "<>"
        }
        is_html = _HTML.fullmatch if "<blockquote>" in self._added_ids else lambda tag: None
        self._tag_pattern = _any_of(t for t in self.tag_ids if t in specials or not is_html(t))
        self._beginnings = {tag[:end] for tag in self.tag_ids for end in range(1, len(tag))}
        self._firsts = {tag[0] for tag in self.tag_ids}
        # Digits pass unchanged through a template's filters, and users cannot guess these.
        self._marker = f"{secrets.randbits(64):020d}"
        self._marker_pattern = re.compile(self._marker + r"([0-9]{8})")
        # Shares the model, but knows no added tokens.
        self._plain = Tokenizer(tokenizer.model)
        if tokenizer.normalizer is not None:
            self._plain.normalizer = tokenizer.normalizer
        if tokenizer.pre_tokenizer is not None:
            self._plain.pre_tokenizer = tokenizer.pre_tokenizer
        self._after_a_token = _past_the_start(self._plain)

    def quote(self, text: str, *, tags_too: bool = False) -> str:
        start, seal = len(text), ""
        for first in self._firsts:
            if (found := text.find(first)) >= 0:
                start = min(start, found)
                # Or what the template writes next could complete a token.
                if text[text.rfind(first) :] in self._beginnings:
                    seal = self._marker + _NOTHING
        pattern = self._tag_pattern if tags_too else self._special_pattern
        if start < len(text) and pattern.search(text, start):
            text = pattern.sub(lambda token: f"{self._marker}{self._added_ids[token[0]]:08d}", text)
        return text + seal

    def quote_all(self, value: Any, *, tags_too: bool = False) -> Any:
        """Quote every string in a JSON value."""
        if isinstance(value, str):
            return self.quote(value, tags_too=tags_too)
        if isinstance(value, (dict, Mapping)):  # the first is quicker to tell
            return {
                self.quote(key, tags_too=tags_too): self.quote_all(each, tags_too=tags_too)
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [self.quote_all(each, tags_too=tags_too) for each in value]
        return value

    def has_quotes(self, text: str) -> bool:
        return self._marker in text

    def encode(self, text: str) -> list[int]:
        """Tokenise a rendered chat. Added tokens keep their ids, unless they were quoted."""
        pieces = self._added_pattern.split(text)
        gaps = pieces[::2]
        added_ids = [self._added_ids[piece] for piece in pieces[1::2]]
        for index, id_ in enumerate(added_ids):
            if self._added[id_].lstrip:
                gaps[index] = gaps[index].rstrip()
            if self._added[id_].rstrip:
                gaps[index + 1] = gaps[index + 1].lstrip()
        [first] = self._plain.encode_batch_fast([self._unquote(gaps[0])])
        rest = self._after_a_token.encode_batch_fast([self._unquote(gap) for gap in gaps[1:]])
        ids: list[int] = first.ids
        for id_, gap in zip(added_ids, rest, strict=True):
            ids += [id_, *gap.ids]
        return ids

    def _unquote(self, text: str) -> str:
        text = text.replace(self._marker + _NOTHING, "")
        return self._marker_pattern.sub(lambda marker: self._added[int(marker[1])].content, text)


def _past_the_start(plain: Tokenizer) -> Tokenizer:
    """Return it without the prefix space that some put only at a whole text's start."""
    if plain.pre_tokenizer is None:
        return plain
    later = Tokenizer(plain.model)
    if plain.normalizer is not None:
        later.normalizer = plain.normalizer
    state = plain.pre_tokenizer.__getstate__()
    pre_tokenizer = deepcopy(plain.pre_tokenizer)
    pre_tokenizer.__setstate__(state.replace(b'_scheme":"first"', b'_scheme":"never"'))
    later.pre_tokenizer = pre_tokenizer
    return later


def _is_barred(token: str) -> bool:
    return token.count(_WIDE_BAR) > 1


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({_longest_of(sorted(tokens, reverse=True)) or '(?!)'})")


def _longest_of(texts: Sequence[str]) -> str:
    """Return a pattern for texts in falling order, in which each stands before its beginnings.

    A regex tries its options in turn, so a long list, such as Gemma 3's 6,000, becomes a tree.
    """
    if len(texts) <= _MOST_OPTIONS:
        return "|".join(map(re.escape, texts))
    branches = groupby(texts, key=lambda text: text[:1])
    return "|".join(
        f"{re.escape(first)}(?:{_longest_of([text[1:] for text in own])})"
        for first, own in branches
    )
