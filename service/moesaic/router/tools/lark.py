"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

ANY_TEXT = "ANY_TEXT"
# Free white space lets a weak model write line breaks until max_tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    """Each method returns an expression, and notes the rules that it needs."""

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        self._tag_ids = tag_ids
        self._rules = [f"{ANY_TEXT}: /(?s:.*)/"]

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def terminal(self, body: str) -> str:
        """Unlike a rule, it is matched as one regular expression."""
        name = f"TERMINAL_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def tag(self, text: str) -> str:
        """A tag that has a token is that token. No text in a grammar matches such a token."""
        return f"<[{self._tag_ids[text]}]>" if text in self._tag_ids else literal(text)

    def text_through(self, end: str) -> str:
        if end in self._tag_ids:
            return f"{ANY_TEXT} {self.tag(end)}"
        return self.rule(f"{ANY_TEXT} {literal(end)}", "[lazy]")

    def json(self, schema: Mapping[str, Any], *, strict: bool) -> str:
        options = _JSON_STYLE | {"lenient": not strict, "coerce_one_of": not strict}
        return self.rule("%json " + json.dumps({**schema, "x-guidance": options}))

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, ""])
