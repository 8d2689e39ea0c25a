"""Keeps one copy of the JSON that a reply repeats for each choice."""

import re
import secrets
from collections.abc import Sequence

from moesaic.text.json_values import output_json

_ONE_WRITE_BYTES = 2**18


class SharedJson:
    """The repeated values of one reply. A short mark stands for each until it is encoded."""

    def __init__(self) -> None:
        self._prefix = secrets.token_hex(8)  # which no text can be made to hold
        self._values: dict[str, bytes] = {}  # by their marks, as they stand in JSON

    def text(self, text: str) -> str:
        """Return a mark to put within a string."""
        mark = f"{self._prefix}+{len(self._values)};"
        self._values[mark] = output_json(text)[1:-1].encode()
        return mark

    def items(self, items: Sequence[object]) -> str:
        """Return a mark to put in a list, for at least one item."""
        mark = f"{self._prefix}-{len(self._values)}"
        self._values[output_json(mark)] = output_json(items)[1:-1].encode()
        return mark

    def pieces(self, json: str) -> list[bytes]:
        if self._prefix not in json:
            return [json.encode()]
        parts = re.split(rf'({self._prefix}\+\d+;|"{self._prefix}-\d+")', json)
        pieces = [self._values[part] if n % 2 else part.encode() for n, part in enumerate(parts)]
        return pieces if sum(map(len, pieces)) > _ONE_WRITE_BYTES else [b"".join(pieces)]
