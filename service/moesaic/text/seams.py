"""Finds the places where a text can be cut without changing its tokens.

A seam lies between a letter and a space, a line's end or a Chinese stop. It holds if the tokenizer
begins a new word there, or if no token of its vocabulary reaches across.
"""

import re
import unicodedata
from collections.abc import Callable
from functools import cache

from tokenizers import Tokenizer
from tokenizers.models import BPE

LETTER = "a"  # stands for the letter before a seam
# Latin, Greek, Cyrillic, Hebrew, Arabic, Devanagari, Thai, kana, Han and Hangul.
_RANGES = (
    *("az", "\u03b1\u03c9", "\u0430\u044f", "\u05d0\u05ea", "\u0628\u063a", "\u0915\u0939"),
    *("\u0e01\u0e2e", "\u3041\u3096", "\u4e00\u9fa5", "\uac00\ud7a3"),
)
_LETTERS = "[" + "".join(f"{ends[0]}-{ends[1]}" for ends in _RANGES) + "]"
_BREAKS = " \n\N{IDEOGRAPHIC FULL STOP}\N{FULLWIDTH COMMA}"
_TRIAL_ENDS = "", "the end", " x", "\n\n  y", "12", "'s", "(", "\u4e2d\u6587"


def find_seams(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Return a pattern whose matches end at seams. It matches nothing if none is sure to hold."""
    tokens = cache(lambda: "\0".join(tokenizer.get_vocab(with_added_tokens=False)))
    breaks = "".join(each for each in _BREAKS if _holds(tokenizer, each, tokens))
    if not breaks or not (letters := _free_letters(tokenizer, breaks)):
        return re.compile("(?!)")
    return re.compile(f"{letters}(?=[{breaks}])")


def _normal(tokenizer: Tokenizer, text: str) -> str:
    return str(tokenizer.normalizer.normalize_str(text)) if tokenizer.normalizer else text


def _free_letters(tokenizer: Tokenizer, breaks: str) -> str | None:
    """Return a pattern for the letters that no added token has before a break, or at its end."""
    written = (
        _normal(tokenizer, f"{LETTER}{each}{LETTER}").partition(LETTER)[2] for each in breaks
    )
    normal_breaks = "".join(text[0] for text in written)
    taken: set[str] = set()
    for token in tokenizer.get_added_tokens_decoder().values():
        text = _normal(tokenizer, token.content) if token.normalized else token.content
        edge = rf"(?=[{re.escape(normal_breaks if token.normalized else breaks)}]|\Z)"
        if re.match(f"[ \u2581]?{LETTER}{edge}", text):
            return None
        taken.update(re.findall(f".{edge}", text))
    taken = {each for each in taken if unicodedata.category(each)[0] in "LM"}
    # A normaliser may turn one of the other letters into another.
    letters = _LETTERS if all(map(str.isascii, taken)) else "[a-z]"
    return f"{letters}(?<![{''.join(taken)}])" if taken else letters


def _holds(tokenizer: Tokenizer, break_: str, all_tokens: Callable[[], str]) -> bool:
    def words(text: str) -> list[str]:
        text, splitter = _normal(tokenizer, text), tokenizer.pre_tokenizer
        return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]

    def ids(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    if not _normal(tokenizer, f"{LETTER}{break_}{LETTER}").partition(LETTER)[2][:-1]:
        return False  # the normaliser drops it
    starts = [f"x{letter}" for letter in "".join(_RANGES)]
    trials = [(start, break_ + end) for start in starts for end in _TRIAL_ENDS]
    if not (lead := len(ids(LETTER))):
        return False
    if any(ids(start + end) != ids(start) + ids(LETTER + end)[lead:] for start, end in trials):
        return False
    if all(words(start + end)[: len(own := words(start))] == own for start, end in trials):
        return True
    # SentencePiece's way: a whole text is one word, and only merges join its characters.
    model, written = tokenizer.model, words(f"{LETTER}{break_}{LETTER}")[0]
    if not isinstance(model, BPE) or model.ignore_merges or model.dropout:
        return False
    if words(starts[-1])[0][-1] != starts[-1][-1] or not model.byte_fallback:
        return False  # its tokens do not spell text as it is
    joined = re.compile(_LETTERS + re.escape(written.partition(LETTER)[2][:1]))
    return not joined.search(all_tokens())
