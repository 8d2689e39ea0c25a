"""Reads a model's tokenizer, for the router's text and for a shard's sampling and grammars."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from llguidance import LLTokenizer, TokenizerWrapper
from pydantic import BaseModel
from tokenizers import AddedToken, Tokenizer, processors

from moesaic.checkpoint.tokenizer_files import (
    CONFIG_FILE,
    RANKS_FILE,
    config_beside,
    tokenizer_file,
)
from moesaic.core.errors import StartupError
from moesaic.core.json_files import read_optional_json
from moesaic.core.schema import validate
from moesaic.models.spec import ModelSpec
from moesaic.text.kimi_tokenizer import build_kimi_tokenizer
from moesaic.text.token_bytes import TokenBytes

# A token that stands within each tag of DeepSeek-V3.2's tool calls.
DSML = "｜DSML｜"  # noqa: RUF001
# These end a turn of gpt-oss, Gemma 4 or GLM, but not every checkpoint's configs list them.
_TURN_ENDS = ("<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<|observation|>")
_OTHER_TOKENIZER_FILES = (CONFIG_FILE, "tokenizer.model", "vocab.json", RANKS_FILE)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Sets of tokens that llguidance allows at once, where it can. Its own have two lengths, and so
# leave it most of the vocabulary to walk near a string's `maxLength`.
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (2, 4, 6, 8, 10, 14, 30)),
    r'[^"\\\x00-\x1F\x7F]+',
]


class LoadedTokenizer(NamedTuple):
    tokenizer: Tokenizer
    named_tokens: dict[str, str]  # bos_token, eos_token and the like
    eos_token_ids: frozenset[int]


class GrammarVocabulary(NamedTuple):
    """What grammars need of a tokenizer. It is read at start-up, as the files may change later."""

    tokenizer_json: str
    eos_token_ids: list[int]
    added_texts: list[tuple[int, str]]  # by id, for added tokens that are not ASCII

    def build(self, vocab_size: int | None = None) -> LLTokenizer:
        ends = self.eos_token_ids or None
        built = LLTokenizer(self.tokenizer_json, vocab_size, ends, _SLICES)
        misread = {
            id_: text.encode()
            for id_, text in self.added_texts
            if id_ < built.vocab_size and built.decode_bytes([id_]) != text.encode()
        }
        if not misread:
            return built
        return LLTokenizer(TokenizerWrapper(_Corrected(built, misread)), vocab_size, ends, _SLICES)


class _Corrected:
    """A tokenizer for llguidance with the right bytes for added tokens.

    By itself, llguidance takes such a token's letters for bytes, and so misreads the č of čaj.
    """

    bos_token_id = None

    def __init__(self, built: LLTokenizer, corrections: Mapping[int, bytes]) -> None:
        self._built, ids = built, range(built.vocab_size)
        self.eos_token_id = built.eos_token
        self.tokens = [corrections.get(id_) or built.decode_bytes([id_]) for id_ in ids]
        self.special_token_ids = list(filter(built.is_special_token, ids))

    def __call__(self, text: bytes) -> list[int]:
        return self._built.tokenize_bytes(text)


class _AddedTokens(BaseModel):
    added_tokens_decoder: dict[int, Any] = {}


def read_tokenizer(folder: Path) -> LoadedTokenizer | None:
    """Read a model's tokenizer, or return None if the folder has none at all."""
    if (path := tokenizer_file(folder)) is None:
        if any((folder / name).exists() for name in _OTHER_TOKENIZER_FILES):
            raise StartupError(
                f"{folder} has a tokenizer, but no tokenizer.json. To write that file, "
                "load the tokenizer with transformers and call save_pretrained. "
                f"Of the tokenizers in a {RANKS_FILE}, only Kimi-K2's is read; "
                "convert any other with transformers' convert_tiktoken_to_fast."
            )
        return None
    config = read_optional_json(folder / "special_tokens_map.json")
    config |= config_beside(path)
    try:
        named_tokens = {
            name: token if isinstance(token, str) else token["content"]
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        tokenizer = _read(path, config)
        if config.get("add_bos_token") is True and not tokenizer.encode("").ids:
            _begin_texts_with(tokenizer, named_tokens.get("bos_token", ""))
    except Exception as error:  # tokenizers raises plain Exception
        raise StartupError(f"The tokenizer in {folder} is broken: {error}") from None
    ends = map(tokenizer.token_to_id, (named_tokens.get("eos_token", ""), *_TURN_ENDS))
    return LoadedTokenizer(
        tokenizer, named_tokens, frozenset(id_ for id_ in ends if id_ is not None)
    )


def count_real_tokens(folder: Path, spec: ModelSpec) -> int:
    """Return how many ids may be sampled. Many heads have spare rows that no token maps to."""
    if (path := tokenizer_file(folder)) is None:
        return spec.vocab_size
    try:
        ids = [*_parse(path).get_vocab().values()]
    except Exception as error:  # tokenizers raises plain Exception
        raise StartupError(f"{path} is not a valid tokenizer: {error}") from None
    ids += validate(_AddedTokens, config_beside(path), CONFIG_FILE).added_tokens_decoder
    return min(spec.vocab_size, int(max([*ids, *spec.eos_token_ids], default=0)) + 1)


def _parse(path: Path) -> Tokenizer:
    if path.name == RANKS_FILE:
        return build_kimi_tokenizer(path, config_beside(path))
    data = path.read_bytes()  # Tokenizer.from_file reads neither a BOM nor UTF-16
    return Tokenizer.from_str(data.decode(json.detect_encoding(data)))


def _read(path: Path, config: Mapping[str, Any]) -> Tokenizer:
    tokenizer = _parse(path)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # Some checkpoints list added tokens only in tokenizer_config.json.
    known = tokenizer.get_added_tokens_decoder()
    listed = {int(id_): token for id_, token in config.get("added_tokens_decoder", {}).items()}
    for id_ in sorted(listed.keys() - known.keys()):
        flags = {flag: listed[id_][flag] for flag in _TOKEN_FLAGS if flag in listed[id_]}
        tokenizer.add_tokens([AddedToken(listed[id_]["content"], **flags)])
    return tokenizer


def _begin_texts_with(tokenizer: Tokenizer, token: str) -> None:
    """Begin every text with this token. DeepSeek says so only in tokenizer_config.json."""
    if (id_ := tokenizer.token_to_id(token)) is not None:
        special = {"id": "first", "ids": [id_], "tokens": [token]}
        begin = processors.TemplateProcessing(single="first $A", special_tokens=[special])
        tokenizer.post_processor = processors.Sequence(
            [*filter(None, [tokenizer.post_processor]), begin]
        )


def read_grammar_vocabulary(
    folder: Path, eos_token_ids: Collection[int] = (), vocab_size: int | None = None
) -> GrammarVocabulary | None:
    """Read what grammars need of a model's tokenizer, or return None if it has none."""
    if (loaded := read_tokenizer(folder)) is None:
        return None
    tokenizer = loaded.tokenizer
    if vocab_size is not None and tokenizer.get_vocab_size() > vocab_size:
        tokenizer = _without_added_tokens_from(vocab_size, tokenizer)
    # llguidance keeps only special tokens, and those in angle brackets, apart from text.
    if tokenizer.token_to_id(DSML) is not None:
        tokenizer.add_special_tokens([AddedToken(DSML, special=True, normalized=False)])
    known = range(tokenizer.get_vocab_size())
    ends = sorted(id_ for id_ in loaded.eos_token_ids.union(eos_token_ids) if id_ in known)
    bytes_of = TokenBytes(tokenizer)
    texts = [
        (id_, bytes_of(id_).decode())
        for id_, token in tokenizer.get_added_tokens_decoder().items()
        if not token.content.isascii() and bytes_of(id_).endswith(token.content.encode())
    ]
    return GrammarVocabulary(tokenizer.to_str(), ends, texts)


def _without_added_tokens_from(first_id: int, tokenizer: Tokenizer) -> Tokenizer:
    """Gemma 3's small models have no logit for their last token, which is for images."""
    saved = json.loads(tokenizer.to_str())
    saved["added_tokens"] = [each for each in saved["added_tokens"] if each["id"] < first_id]
    return Tokenizer.from_str(json.dumps(saved))
