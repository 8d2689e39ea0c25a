"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from moesaic.core.errors import InvalidRequestError
from moesaic.text.grammar.schemas import simplified
from moesaic.text.tokenizer import DSML

MAX_GRAMMAR_CHARS = 2**22
ANY_TEXT = "ANY_TEXT"
# llguidance walks the whole vocabulary for each new state of a lazy rule. With an end like this,
# each line break makes one, so such text is matched line by line.
_OWN_LINE = re.compile(r"\n[^\n]+\n")
# Free white space lets a weak model write line breaks until max_tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    """Builds one grammar. Each method returns an expression, and notes the rules that it needs."""

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        self._tag_ids = tag_ids
        self._rules = [f"{ANY_TEXT}: /(?s:.*)/"]
        self._size = 0
        self._names: dict[tuple[str, str, str], str] = {}

    def rule(self, body: str, options: str = "") -> str:
        return self._define("rule", body, options)

    def declare(self) -> str:
        """Name a rule before its body is known, so that it can hold itself."""
        self._rules.append("")
        return f"declared_{len(self._rules) - 1}"

    def complete(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {self.rule(body)}")

    def terminal(self, body: str) -> str:
        """Define a terminal. Unlike a rule, it is matched as one regular expression."""
        return self._define("TERMINAL", body)

    def tag(self, text: str) -> str:
        """Match a tag, by its token if it has one. No text in a grammar matches such a token."""
        if text in self._tag_ids:
            return f"<[{self._tag_ids[text]}]>"
        before, mark, after = text.rpartition(DSML)
        if text == mark or not mark:
            return literal(text)
        return f"{literal(before)} {self.tag(mark)} {literal(after)}"

    def text_without(self, tags: Sequence[str], *, bare_objects: bool) -> str:
        """Any text that spells none of the tags, and that begins like JSON only if it may."""
        text = self.text_lacking(one_of(map(literal, tags)))
        return text if bare_objects else self.terminal(text + r" & ~/\s*\{(?s:.*)/")

    def text_lacking(self, part: str) -> str:
        """Any text that holds no match of an expression."""
        return self.terminal(f"{ANY_TEXT} & ~{self.terminal(f'{ANY_TEXT} {part} {ANY_TEXT}')}")

    def text_through(self, end: str, text: str = ANY_TEXT) -> str:
        if end in self._tag_ids:
            return f"{text} {self.tag(end)}"
        before, mark, after = end.rpartition(DSML)
        if mark in self._tag_ids:  # the text would take what stands before the token too
            return f"{self.terminal(f'{text} {literal(before)}')} {self.tag(mark)} {literal(after)}"
        if text == ANY_TEXT and _OWN_LINE.fullmatch(end):
            line, last = self.terminal(r"/[^\n]*\n/"), literal(end[1:])
            return self.rule(f"{line} {self.terminal(f'{line} & ~{last}')}* {last}")
        return self.rule(f"{text} {literal(end)}", "[lazy]")

    def choice_through(self, end: str, texts: Sequence[str]) -> str:
        """One of some texts, lexed as free text is, which another branch may have in its place."""
        if not _OWN_LINE.fullmatch(end):
            return self.text_through(end, one_of(map(literal, texts)))
        lines = [[literal(f"{line}\n") for line in text.split("\n")] for text in texts]
        options = [" ".join(each) for each in lines if len(each) > 1]
        if short := [each[0] for each in lines if len(each) == 1]:
            options.append(self.terminal(one_of(short)))
        return self.rule(f"{one_of(options)} {literal(end[1:])}")

    def json(self, schema: Mapping[str, Any], *, strict: bool) -> str:
        options = _JSON_STYLE | {"lenient": not strict, "coerce_one_of": not strict}
        return self.rule(
            "%json " + json.dumps(simplified(schema) | {"x-guidance": options}, ensure_ascii=False)
        )

    def grammar(self, start: str, *, may_spell_tags: bool = False) -> str:
        """Return the whole grammar.

        With `may_spell_tags`, llguidance's forcing is off: it would force a tag's token for fixed
        text that spells the tag, and then reject that token.
        """
        options = ['%llguidance {"no_forcing": true}'] * may_spell_tags
        return "\n".join([*options, f"start: {start}", *self._rules, ""])

    def _define(self, prefix: str, body: str, options: str = "") -> str:
        if (prefix, body, options) in self._names:
            return self._names[prefix, body, options]
        self._size += len(body)
        if self._size > MAX_GRAMMAR_CHARS:  # only tools can be this large
            raise InvalidRequestError(
                "tools", f"need a grammar of over {MAX_GRAMMAR_CHARS} characters"
            )
        self._names[prefix, body, options] = name = f"{prefix}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name
