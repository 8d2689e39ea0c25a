"""Arguments have their schema's types, however it is composed, in every format."""

import json
import random

import jsonschema
import pytest

from moesaic.core.errors import InvalidRequestError
from moesaic.text.chats import ToolCall
from moesaic.text.dialects.choosing import choose_format
from tests.support.replies import FORMATS, decoded, parse, strict_chat

TEXT, WHOLE, NULL = ({"type": name} for name in ("string", "integer", "null"))
BY_TAGS = "qwen3_coder", "deepseek_v32"


def having(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def call(name, arguments):
    return choose_format(name, "").write([ToolCall("", "f", arguments)])


def arguments_of(name, schema, given):
    _, text, calls, reason = parse(call(name, given), name, 2, chat=strict_chat(schema, False))
    assert (text, reason) == ("", "tool_calls")
    return decoded(calls)[0][1]


def kinds(word):
    by_kind = {"a": WHOLE, "b": TEXT}
    return {word: [having(["kind"], kind={"const": k}, code=by_kind[k]) for k in by_kind]}


IF_B = {"if": having(["kind"], kind={"const": "b"}), "then": having(code=TEXT)}
# Each says that `code` is a string, at least where `kind` is "b".
SCHEMAS = [
    {"oneOf": [having(["code"], code=TEXT), having(["id"], id=WHOLE)]},
    kinds("oneOf"),
    having(kind=TEXT, code={"description": "Any."}) | kinds("anyOf"),
    {"allOf": [having(kind=TEXT), having(code={"type": ["string", "integer"]}), having(code=TEXT)]},
    {"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": having(code=TEXT)}},
    having(code={"$ref": "#/definitions/x/anyOf/1"})
    | {"definitions": {"x": {"anyOf": [{}, TEXT]}}},
    having(code={"$ref": "#code"}) | {"$defs": {"x": TEXT | {"$anchor": "code"}}},
    having(code={"allOf": [TEXT, {"description": "A code."}]}),
    having(code={"anyOf": [{"not": {}}, TEXT, NULL]}),
    having(code={"anyOf": [{"minLength": 2}, {"maxLength": 0}]} | TEXT),
    having(code={"type": ["string", "null"]}),
    having(code={"enum": ["4471", 12]}),
    having(code={"const": "4471"}),
    having(code={"pattern": "^[0-9]+$"}),
    having(kind=TEXT) | IF_B | {"else": having(code=WHOLE)},
    {"allOf": [IF_B, *({"if": having(kind={"const": n}), "then": {}} for n in range(9))]},
    having(kind=TEXT) | {"dependentSchemas": {"kind": having(code=TEXT)}},
    {"additionalProperties": TEXT},
    {"patternProperties": {"^n_": WHOLE, "^(co|ki)": TEXT}, "additionalProperties": WHOLE},
]


@pytest.mark.parametrize("name", FORMATS)
def test_a_string_stays_one_however_the_schema_says_so(name):
    for schema in SCHEMAS:
        actual = arguments_of(name, schema, {"kind": "b", "code": 4471})
        assert actual == {"kind": "b", "code": "4471"}, schema
        jsonschema.validate(actual, schema)


@pytest.mark.parametrize("name", ["hermes", *BY_TAGS])
def test_nested_values_are_typed_too(name):
    for schema in (each for each in SCHEMAS if "$ref" not in json.dumps(each)):
        outer = having(rows={"type": "array", "prefixItems": [WHOLE], "items": schema})
        actual = arguments_of(name, outer, {"rows": ["7", {"kind": "b", "code": 4471}]})
        assert actual == {"rows": [7, {"kind": "b", "code": "4471"}]}, schema


@pytest.mark.parametrize("schema", [kinds("oneOf"), IF_B | {"else": having(code=WHOLE)}])
def test_a_later_argument_can_decide_a_type(schema):
    for kind, code in (("a", 4471), ("b", "4471")):
        actual = arguments_of("qwen3_coder", schema, {"code": 4471, "kind": kind})
        assert actual == {"kind": kind, "code": code}


@pytest.mark.parametrize("name", ["hermes", "kimi_k2", *BY_TAGS])
@pytest.mark.parametrize(
    ("schema", "given", "expected"),
    [
        (WHOLE, "", []),
        (WHOLE, " \n", []),
        (WHOLE, "None", []),
        (WHOLE, None, []),
        ({"anyOf": [WHOLE, NULL]}, "", []),
        ({"type": "array"}, "", []),
        ({"enum": ["a"]}, "", []),
        (TEXT, "", [""]),
        (TEXT, "null", ["null"]),
        (TEXT, {"a": [1]}, ['{"a": [1]}']),
        ({}, "", [""]),
        (WHOLE, "5", [5]),
        (WHOLE, "07", [7]),
        (WHOLE, "five", ["five"]),
        ({"type": "int"}, "5", [5]),
        (WHOLE | {"nullable": True}, None, [None]),
        (TEXT | {"nullable": True}, None, [None]),
        ({"enum": ["None", None]}, "None", ["None"]),
        ({"enum": ["true", "false"]}, True, ["true"]),
        ({"type": "boolean"}, "TRUE", [True]),
        ({"type": ["string", "null"]}, "1.10", ["1.10"]),
        ({"type": "array", "items": TEXT}, "[1.10, 2]", [["1.10", "2"]]),
        ({"type": "object"}, "{'a': True}", [{"a": True}]),
        ({"$ref": "#/properties/a"}, 5, [5]),
    ],
)
def test_an_optional_argument(name, schema, given, expected):
    """An empty list stands for one that is left out."""
    expected = dict(zip("a", expected, strict=False)) | {"z": 1}
    assert arguments_of(name, having(a=schema), {"a": given, "z": 1}) == expected


@pytest.mark.parametrize("name", ["hermes", *BY_TAGS])
def test_an_integer_has_no_point(name):
    schema = having(a=WHOLE, b=WHOLE, c={"enum": [3]}, d={"type": ["integer", "string"]})
    actual = arguments_of(name, schema, {"a": 3.0, "b": "3.0", "c": 3.0, "d": 1.5})
    assert json.dumps(actual) == '{"a": 3, "b": 3, "c": 3, "d": "1.5"}'


def test_a_required_argument_that_is_empty_is_null_if_it_may_be():
    schema = having("ab", a={"type": ["integer", "null"]}, b=WHOLE)
    assert arguments_of("qwen3_coder", schema, {"a": "", "b": ""}) == {"a": None}


def test_json_of_the_right_types_is_passed_on_as_written():
    text = '{ "a" :[1.50,\n{"b":"\\u00e9"}] ,"c":1e2, "d": "\\u0078"}'
    schema = having(
        a={"items": {"properties": {"b": TEXT}}}, c={"type": "number"}, d={"enum": ["x"]}
    )
    begun = '<tool_call>{"name": "f", "arguments": '
    for end in range(1, len(text) + 1):
        assert parse(begun + text[:end], splits=0, chat=strict_chat(schema))[2] == [
            ("f", text[:end])
        ]


def test_a_bare_word_in_json_becomes_what_the_schema_asks_for():
    text = '<tool_call>{"name": "f", "arguments": {"a": 01234, "b": True, "c": 07}}</tool_call>'
    chat = strict_chat(having(a=TEXT, b={"type": "boolean"}, c=WHOLE), False)
    assert parse(text, chat=chat)[2] == [("f", '{"a": "01234", "b": true, "c": 7}')]


def random_schema(rng, depth=0):
    if depth > 3 or rng.random() < 0.2:
        return rng.choice(
            [TEXT, WHOLE, {}, True, False, None, 3, "#", "x", [], [[]], {"$ref": "#"}]
        )
    inner = [random_schema(rng, depth + 1) for _ in range(2)]
    words = "properties patternProperties $defs dependentSchemas anyOf allOf oneOf items if then"
    words += " else not enum const type required $ref additionalProperties nullable prefixItems"
    forms = inner, inner[0], dict(zip("ab", inner, strict=True))
    return {word: rng.choice(forms) for word in rng.sample(words.split(), 3)}


@pytest.mark.parametrize("name", ["hermes", *BY_TAGS])
def test_no_schema_however_malformed_spoils_a_call(name):
    rng = random.Random(name)
    for _ in range(100):
        schema = {"allOf": [random_schema(rng)], "properties": {"a": random_schema(rng)}}
        given = {"a": rng.choice([1, "x", [1, {"a": 2}], {"b": "3"}]), "b": "y"}
        assert arguments_of(name, schema, given).keys() == given.keys()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("strict", [False, True])
def test_a_forced_call_follows_a_composed_schema(accepts, name, strict):
    both = {"allOf": [having(["kind"], kind=TEXT), having(["code"], code=WHOLE)]}
    for schema in (kinds("oneOf"), both, having(["kind"], kind=TEXT) | both):
        chat = strict_chat(schema, strict)
        assert accepts(call(name, {"kind": "a", "code": 1}), name, chat)
        assert not accepts(call(name, {"kind": "a", "code": "x"}), name, chat)
        assert not accepts(call(name, {"code": 1}), name, chat)


@pytest.mark.parametrize("name", FORMATS)
def test_a_condition_is_refused_only_in_a_strict_tool(accepts, name):
    schema, text = having(["kind"], kind=TEXT) | IF_B, call(name, {"kind": "b", "code": "x"})
    assert accepts(text, name, strict_chat(schema, False))
    with pytest.raises(InvalidRequestError, match=r"cannot be enforced: f: .*\bif\b"):
        accepts(text, name, strict_chat(schema))


@pytest.mark.parametrize("name", FORMATS)
def test_a_strict_strings_negation_is_refused_in_every_format(accepts, name):
    schema, text = having(code=TEXT | {"not": {"pattern": "^a"}}), call(name, {"code": "ab"})
    assert accepts(text, name, strict_chat(schema, False))
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        accepts(text, name, strict_chat(schema))


def test_a_union_too_large_to_open_still_holds_a_strict_tool(accepts):
    chat = strict_chat(having(a={"anyOf": [{"const": f"v{n}"} for n in range(600)]}))
    good, bad = (call("qwen3_coder", {"a": each}) for each in ('"v599"', "other"))
    assert (accepts(good, "qwen3_coder", chat), accepts(bad, "qwen3_coder", chat)) == (True, False)
    assert decoded(parse(good, "qwen3_coder", 0, chat=chat)[2]) == [("f", {"a": "v599"})]


def test_a_value_in_lines_ends_at_its_first_closing_line_in_every_branch(accepts):
    """One branch takes a few texts and then needs `x`. The other takes any, and needs `y`."""
    few = ["a", "a\n", "a\n<b", ""]
    ways = [having(["v", "x"], v={"enum": few}, x=WHOLE), having(["v", "y"], v=TEXT, y=WHOLE)]
    chat, rng = strict_chat({"anyOf": ways}), random.Random(0)
    scraps = ["a", "\n", "\n", "<b", "</parameter>", "</parameter", "é"]
    drawn = ("".join(rng.choices(scraps, k=rng.randrange(6))) for _ in range(60))
    for value in [*few, "</parameter>", "a\n</parameter>", *drawn]:
        x, y = (accepts(call(BY_TAGS[0], {"v": value, k: 1}), BY_TAGS[0], chat) for k in "xy")
        assert (x, y) == (value in few, "\n</parameter>\n" not in value + "\n"), value
