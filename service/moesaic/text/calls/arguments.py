"""Argument types and grammars, for the tool formats that give each argument a tag."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from moesaic.core.errors import InvalidRequestError
from moesaic.text.calls.cursor import Cursor, Emit, Reading, tee
from moesaic.text.calls.shapes import Shape
from moesaic.text.calls.values import LEFT_OUT, fitted, from_text, spelt, to_json, written
from moesaic.text.chats import Tool
from moesaic.text.grammar.lark import ANY_TEXT, Lark, literal, one_of
from moesaic.text.grammar.schemas import listed, named, simplified, standing_alone

STRING_RULES = frozenset(("pattern", "format", "minLength", "maxLength", "not"))
# A row of tags has no place for rules on the arguments as a whole.
RULES_OF_THE_WHOLE = frozenset(
    (
        *("not", "if", "dependencies", "dependentRequired", "dependentSchemas"),
        *("propertyNames", "minProperties", "maxProperties"),
    )
)


class Untyped(NamedTuple):
    """A value whose type only the schema tells."""

    text: str
    tool: Tool


class Member(NamedTuple):
    """What a grammar lets an object hold."""

    key: str | None  # None for any number of members with any key
    shape: Shape
    is_required: bool = False


class ArgumentWriter:
    """Writes one call's arguments as a JSON object."""

    def __init__(self, emit: Emit, shape: Shape) -> None:
        self._emit, self._whole, self._shape = emit, shape, shape
        self._known: dict[str, Any] = {}
        self._waiting: dict[str, Any] = {}  # whose type a later argument may decide
        self._separator = ""
        emit("{")

    def shape_of(self, key: str) -> Shape:
        return self._shape.part(key)

    def awaits(self, key: str) -> bool:
        declared = (named(each, "properties") for way in self._whole.ways for each in way)
        return key not in self._known and any(key in each for each in declared)

    def stream(self, key: str, read: Callable[[Emit], Reading[bool]]) -> Reading[bool]:
        """Pass a string on as it comes, since it may be a whole file. Return whether it ended."""
        emit, pieces = self._emit, list[str]()

        def escape(text: str) -> None:
            emit(to_json(text)[1:-1])

        self._begin(key, '"')
        may_decide = self._shape.has_choices
        if ended := (yield from read(tee(escape, pieces.append) if may_decide else escape)):
            emit('"')
        self._note(key, "".join(pieces) if may_decide else ...)
        return ended

    def read_untyped(
        self, key: str, tool: Tool, read: Callable[[Emit], Reading[bool]]
    ) -> Reading[bool]:
        """Add a value whose type only the schema tells. Return whether it ended."""
        shape = self.shape_of(key)
        if shape.types == {"string"} and shape.takes_any_text and not is_quoted(tool, shape):
            return (yield from self.stream(key, read))
        pieces: list[str] = []
        has_ended = yield from read(pieces.append)
        self.add(key, Untyped("".join(pieces), tool))
        return has_ended

    def add(self, key: str, given: Any) -> None:
        value = _value(given, self._shape, key)
        if len(self._shape.schemas_of(key)) > 1 and self.shape_of(key).values is None:
            self._waiting[key] = given
        elif value is not LEFT_OUT:
            self._begin(key, written(value))
        if value is not LEFT_OUT:
            self._note(key, value)

    def close(self, cursor: Cursor, next_tag: str | None) -> bool:
        """End the object, unless the reply was cut before any tag. Return whether it did."""
        if next_tag is None and not cursor.turn_ended:
            return False
        cursor.put_back(next_tag or "")
        shape = self._whole.given(self._known, complete=True)
        for key, given in self._waiting.items():
            if (value := _value(given, shape, key)) is not LEFT_OUT:
                self._begin(key, written(value))
        self._emit("}")
        return True

    def _begin(self, key: str, text: str) -> None:
        self._emit(f"{self._separator}{to_json(key)}: {text}")
        self._separator = ", "

    def _note(self, key: str, value: object) -> None:
        self._known[key] = value
        self._shape = self._shape.given(self._known)


class ValueEnd(NamedTuple):
    """The tag that ends a value. A value may hold it too, so what follows it decides."""

    tag: str
    followers: tuple[str, ...]
    last: str  # ends a value whose tag was forgotten, if the turn ends there
    gap: str = ""  # which a grammar demands after the tag

    def read(self, cursor: Cursor, emit: Emit) -> Reading[bool]:
        """Read a value, and return whether it ended."""
        while end := (yield from cursor.until((self.tag, self.last), emit)):
            follows = yield from cursor.next_of(*self.followers * (end == self.tag))
            if follows or (follows == "" and (end == self.tag or cursor.turn_ended)):
                return True
            emit(end)
        return False

    def read_argument(
        self, cursor: Cursor, arguments: ArgumentWriter, key: str, tool: Tool
    ) -> Reading[bool]:
        shape = arguments.shape_of(key)
        is_json = shape.values is None and (not shape.takes_any_text or is_quoted(tool, shape))
        read = self._read_json if is_json else self.read
        return arguments.read_untyped(key, tool, partial(read, cursor))

    def grammar(self, lark: Lark, tool: Tool, shape: Shape) -> str:
        """Return the grammar of a value and its end."""
        end = rf"{literal(self.tag)} /\s*/ {one_of(map(literal, self.followers))}"
        return untyped_grammar(lark, tool, shape, self.tag + self.gap, lark.text_lacking(end))

    def _read_json(self, cursor: Cursor, emit: Emit) -> Reading[bool]:
        if (yield from cursor.next_of('"', "[", "{")):
            yield from cursor.json_value(emit)  # in whose strings a tag ends nothing
        return (yield from self.read(cursor, emit))


def _value(given: Any, parent: Shape, key: str) -> Any:
    if isinstance(given, Untyped):
        shape = parent.part(key)
        given = from_text(given.text, shape, quoted=is_quoted(given.tool, shape))
    return fitted(given, parent, key)


def is_quoted(tool: Tool, shape: Shape) -> bool:
    """Whether the grammar has the model quote a value, as a string's rules need JSON."""
    if not tool.strict or shape.values is not None:
        return False
    schemas = (each for way in shape.ways for each in way)
    return not shape.is_complete or any(not STRING_RULES.isdisjoint(each) for each in schemas)


def untyped_grammar(lark: Lark, tool: Tool, shape: Shape, end: str, text: str = ANY_TEXT) -> str:
    """Return the grammar of a value whose strings have no quotes, and of the `end` after it."""
    if shape.values:
        return lark.choice_through(end, [spelt(each) for each in shape.values])
    if shape.takes_any_text and not is_quoted(tool, shape):
        return lark.text_through(end, text)
    alone = standing_alone(shape.schema, tool.parameters or {})
    return f"{lark.json(alone, strict=tool.strict)} {lark.tag(end)}"


def arguments_grammar(tool: Tool, argument: Callable[[str | None, Shape], str]) -> str:
    """Return the grammar of a tool's arguments.

    `argument` makes a rule from a name, or None for any name, and the value's shape.
    """
    whole = Shape.of(tool.parameters)
    ways = [way for way in whole.each_way() if "object" in way.types] or [Shape.of({})]
    if tool.strict:
        _refuse_unless_enforced(tool, whole)
    return one_of(_way_grammar(tool, way, argument) or literal("") for way in ways)


def _way_grammar(tool: Tool, shape: Shape, argument: Callable[[str | None, Shape], str]) -> str:
    return " ".join(
        argument(key, part) + ("*" if key is None else "?" * (not is_required))
        for key, part, is_required in members_of(shape, may_be_open=bool(tool.parameters))
    )


def members_of(shape: Shape, *, may_be_open: bool) -> list[Member]:
    """Return the members of an object with one way. Only if it declares none may it have any."""
    [schemas] = shape.ways
    declared = [key for each in schemas for key in named(each, "properties")]
    required = [key for each in schemas for key in listed(each, "required") if isinstance(key, str)]
    members = [
        Member(key, shape.part(key), key in required)
        for key in dict.fromkeys(declared + required)
        if shape.part(key).types or key in required
    ]
    by_default = may_be_open and not any("properties" in each for each in schemas)
    others = [each["additionalProperties"] for each in schemas if "additionalProperties" in each]
    has_patterns = any(named(each, "patternProperties") for each in schemas)
    if not declared and (has_patterns or (False not in others if others else by_default)):
        members.append(Member(None, Shape.of({}) if has_patterns else shape.part("")))
    return members


def _refuse_unless_enforced(tool: Tool, whole: Shape) -> None:
    rules = {word for way in whole.ways for each in way for word in simplified(each, deep=False)}
    if "patternProperties" in rules and "properties" not in rules:
        found = "patternProperties"
    else:
        found = min(rules & RULES_OF_THE_WHOLE, default="" if whole.is_complete else "a vast union")
    if found:
        cause = f"this model's format has no place for {found} at the top of the arguments"
        raise InvalidRequestError("tools", f"cannot be enforced: {tool.name}: {cause}")
