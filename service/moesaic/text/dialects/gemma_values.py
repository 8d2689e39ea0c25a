"""Writes values in Gemma 4's syntax, and turns JSON schemas into grammars of it."""

import re
from itertools import accumulate
from typing import Any

from llguidance._lib import regex_to_lark

from moesaic.text.calls.arguments import RULES_OF_THE_WHOLE, Member, members_of
from moesaic.text.calls.format import arguments_schema
from moesaic.text.calls.shapes import Shape
from moesaic.text.calls.values import spelt, to_json
from moesaic.text.chats import Tool
from moesaic.text.grammar.lark import ANY_TEXT, Lark, literal, one_of
from moesaic.text.grammar.schemas import BOUNDS, Schema, simplified, standing_alone

QUOTE = '<|"|>'
_BARE_KEY = r"[\w$@][\w$@.\[\]-]*"
_SCALARS = frozenset(("integer", "number", "boolean", "null"))
# A strict tool's value with one of these is written as JSON, in which llguidance enforces them.
_NEED_JSON = RULES_OF_THE_WHOLE | {
    *("format", "patternProperties", "unevaluatedProperties", "additionalItems"),
    *("unevaluatedItems", "uniqueItems", "contains"),
}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\[\]\\])*\]")
_MAX_DEPTH = 24  # what lies deeper is JSON too


def written(value: Any) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{_written_key(key)}:{written(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(written, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else spelt(value)


def _written_key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else written(key)


class ValueGrammars:
    """The grammars of one tool's values. Keys are sorted, as the template sorts them."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark, self._tool = lark, tool
        self._schema = arguments_schema(tool)
        self._rules: dict[str, str] = {}  # by schema, since one may hold itself

    def arguments(self) -> str:
        return self._value(Shape.of(self._schema), 0)

    def _value(self, shape: Shape, depth: int) -> str:
        if (key := to_json(shape.schema)) not in self._rules:
            self._rules[key] = name = self._lark.declare()
            if self._needs_json(shape) or depth > _MAX_DEPTH:
                alone = standing_alone(shape.schema, self._schema)
                options = [self._lark.json(alone, strict=self._tool.strict)]
            else:
                options = [each for way in shape.each_way() for each in self._options(way, depth)]
            # With no option, llguidance says that nothing matches.
            self._lark.complete(
                name, one_of(options or [self._lark.json({"enum": []}, strict=True)])
            )
        return self._rules[key]

    def _needs_json(self, shape: Shape) -> bool:
        if not self._tool.strict or shape.values is not None:
            return False
        schemas = (simplified(each, deep=False) for way in shape.ways for each in way)
        return not shape.is_complete or any(
            each.keys() & _NEED_JSON or _is_tuple(each) or _pattern(each) is None
            for each in schemas
        )

    def _options(self, way: Shape, depth: int) -> list[str]:
        if way.values is not None:
            return [self._fixed(written(each)) for each in way.values]
        lark, options = self._lark, []
        schemas = [simplified(each, deep=False) for each in way.ways[0]]
        if "string" in way.types:
            texts = list(filter(None, map(_pattern, schemas)))
            if (lengths := _counts(schemas, "minLength", "maxLength")) != (0, None):
                texts.append(f"/(?s:.{_repeats(*lengths)})/")
            text = lark.terminal(" & ".join(texts)) if texts else ANY_TEXT
            options.append(f"{lark.tag(QUOTE)} {lark.text_through(QUOTE, text)}")
        if scalars := sorted(way.types & _SCALARS):
            words = (*BOUNDS, "multipleOf")
            rules = [{word: each[word] for word in words if word in each} for each in schemas]
            schema = {"allOf": [{"type": scalars}, *filter(None, rules)]}
            options.append(lark.json(schema, strict=self._tool.strict))
        if "array" in way.types:
            options.append(self._array(way, schemas, depth + 1))
        if "object" in way.types:
            options.append(self._object(members_of(way, may_be_open=True), depth + 1))
        return options

    def _array(self, way: Shape, schemas: list[Schema], depth: int) -> str:
        least, most = _counts(schemas, "minItems", "maxItems")
        if most == 0 or any(each.get("items") is False and not _is_tuple(each) for each in schemas):
            return '"[" "]"'
        item = self._value(Shape.of({}) if any(map(_is_tuple, schemas)) else way.part(0), depth)
        more = f'("," {item}){_repeats(max(least - 1, 0), most and most - 1)}' * (most != 1)
        return f'"[" ({item} {more}){"?" * (not least)} "]"'

    def _object(self, members: list[Member], depth: int) -> str:
        """Build it from the last member on, so that each is followed by a rule for the rest."""
        firsts: list[str] = []  # each way to begin, and to go on from there
        rest = ""
        for key, shape, is_required in sorted(members, key=_place, reverse=True):
            name = f"/{_BARE_KEY}:/" if key is None else self._fixed(_written_key(key) + ":")
            member = self._lark.rule(f"{name} {self._value(shape, depth)}")
            if key is None:
                rest = f'("," {member})*'
            if is_required:
                firsts.clear()
            firsts.append(f"{member} {rest}")
            if key is not None:
                rest = self._lark.rule(f'("," {member}){"?" * (not is_required)} {rest}')
        may_be_empty = not any(each.is_required for each in members)
        return '"{" ' + (one_of(firsts) + "?" * may_be_empty if firsts else "") + ' "}"'

    def _fixed(self, text: str) -> str:
        """Match a text, with its quotes as tokens."""
        lark, pieces = self._lark, []
        for number, piece in enumerate(text.split(QUOTE)):
            if number % 2:  # ended as free text is, which another branch of a union may have here
                pieces += [lark.tag(QUOTE), lark.text_through(QUOTE, literal(piece))]
            elif piece:
                pieces.append(literal(piece))
        return " ".join(pieces)


def _pattern(schema: Schema) -> str | None:
    """Return the texts that a schema's pattern finds. None if it has anchors within."""
    if not isinstance(pattern := schema.get("pattern"), str):
        return ""
    outline = _ESCAPE_OR_CLASS.sub("x", pattern)
    begins, ends = outline.startswith("^"), outline.endswith("$")
    if not set(outline[begins : len(outline) - ends]).isdisjoint("^$"):
        return None
    depths = accumulate((each == "(") - (each == ")") for each in outline)
    if (begins or ends) and ("|", 0) in zip(outline, depths, strict=True):
        return None  # an anchor holds for one branch only
    body = regex_to_lark(f"(?:{pattern[begins : len(pattern) - ends]})", "dw")
    return f"({ANY_TEXT * (not begins)} /{body}/ {ANY_TEXT * (not ends)})"


def _counts(schemas: list[Schema], *words: str) -> tuple[int, int | None]:
    """Return the least and the most that all the schemas allow, given the keyword for each."""
    lows, highs = ([each[w] for each in schemas if type(each.get(w)) is int] for w in words)
    return max([0, *lows]), min(highs, default=None)


def _repeats(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


def _is_tuple(schema: Schema) -> bool:
    return "prefixItems" in schema or isinstance(schema.get("items"), list)


def _place(member: Member) -> tuple[bool, str]:
    return member.key is None, (member.key or "").lower()
