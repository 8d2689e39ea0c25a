# ruff: noqa: RUF001
"""Reasoning, text and tool calls come out the same, however a reply is cut into tokens."""

import json
import random
import re
from pathlib import Path

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher

from moesaic.core.errors import InvalidRequestError
from moesaic.router.request.generation_request import Constraint
from moesaic.router.request.grammars import Grammars
from moesaic.text.calls.layout import Tagged
from moesaic.text.calls.reasoning import Thinking
from moesaic.text.calls.reply_parser import ReplyParser
from moesaic.text.chats import ToolCall
from moesaic.text.dialects.choosing import choose_format
from moesaic.text.quoting import TokenQuoter
from moesaic.text.tokenizer import read_grammar_vocabulary
from tests.support.replies import BLOCK_FORMATS, FORMATS, chat_with, decoded, parse, strict_chat
from tests.support.tool_chats import DEEPSEEK_TAGS, TAGS, save_tagged_tokenizer

OSLO = ("weather", {"city": "Oslo"})
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "reply", "text", "calls"),
    [
        ("hermes", f"Yes.\n{HERMES}\n{HERMES}\n", "Yes.", [OSLO, OSLO]),
        ("hermes", '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}', "", [OSLO]),
        ("hermes", '<tool_call>{"name": "clock"}</tool_call>Done', "Done", [("clock", {})]),
        (
            "hermes",
            '<tool_call>{"name":"f","arguments":"{\\"a\\":1}"}</tool_call>',
            "",
            [("f", {"a": 1})],
        ),
        (
            "hermes",
            HERMES.replace("Oslo", '}\\"</tool_call>'),
            "",
            [("weather", {"city": '}"</tool_call>'})],
        ),
        (
            "hermes",
            HERMES.replace("Oslo", "\\d\n\\u12 \\u00e9"),
            "",
            [("weather", {"city": "\\d\n\\u12 é"})],
        ),
        ("llama3_json", '\n{"name": "clock", "parameters": {}}', "", [("clock", {})]),
        ("llama3_json", '{"name": "clock", "age": 3}', '{"name": "clock", "age": 3}', []),
        (
            "qwen3_coder",
            "<tool_call>\n<function=weather>\n<parameter=city>\na</parameter>b\n</function>\n</tool_call>",
            "",
            [("weather", {"city": "a</parameter>b"})],
        ),
        ("hermes", "a <tool_call> is a tag \n", "a <tool_call> is a tag \n", []),
        ("hermes", '<tool_call>{"name": 5}</tool_call>', '<tool_call>{"name": 5}</tool_call>', []),
        (
            "granite",
            '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}, '
            '{"name": "clock", "arguments": {}}]',
            "",
            [OSLO, ("clock", {})],
        ),
        ("granite", '<tool_call>[{"arguments": {"city": "Oslo"}, "name": "weather"}]', "", [OSLO]),
        ("llama3_json", '{"name": "weather", "parameters": {"city": "Oslo"}}', "", [OSLO]),
        (
            "llama3_json",
            '<|python_tag|>{"type": "function", "name": "clock", "parameters": {}}',
            "",
            [("clock", {})],
        ),
        (
            "llama3_json",
            '{"name": "Ann", "parameters": {}}',
            '{"name": "Ann", "parameters": {}}',
            [],
        ),
        (
            "qwen3_coder",
            'So:\n\n<tool_call>\n<function=weather>\n<parameter=city>\n5\n"</b>\n\n</parameter>\n'
            "<parameter=days>\n5\n</parameter>\n<parameter=exact>\nTrue\n</parameter>\n"
            "<parameter=more>\n[1]\n</parameter>\n</function>\n</tool_call>",
            "So:",
            [("weather", {"city": '5\n"</b>\n', "days": 5, "exact": True, "more": [1]})],
        ),
        (
            "qwen3_coder",
            "<tool_call>\n<function=weather>\n<parameter=days>\nNaN\n</parameter></function>",
            "",
            [("weather", {"days": "NaN"})],
        ),
    ],
)
def test_known_replies(name, reply, text, calls):
    reasoning, actual_text, actual_calls, reason = parse(
        f"<think>\nHm {HERMES}\n</think>\n\n{reply}", name
    )
    assert (reasoning, actual_text, decoded(actual_calls)) == (f"Hm {HERMES}", text, calls)
    assert reason == ("tool_calls" if calls else "stop")


def block(*calls):
    inside = "".join(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>\n" for call in calls)
    return f"<｜tool▁calls▁begin｜>{inside}<｜tool▁calls▁end｜>".replace("|", "<｜tool▁sep｜>")


def section(*calls):
    """A ~ stands for the token before the arguments."""
    inside = "".join(f"<|tool_call_begin|>{call}<|tool_call_end|>\n" for call in calls)
    whole = f"<|tool_calls_section_begin|>\n{inside}<|tool_calls_section_end|>"
    return whole.replace("~", "<|tool_call_argument_begin|>")


def dsml(*lines):
    """An @ stands for the token."""
    return "\n".join(["<@function_calls>", *lines, "</@function_calls>"]).replace("@", "｜DSML｜")


def argument(key, value, string):
    return f'<@parameter name="{key}" string="{string}">{value}</@parameter>'


INVOKE, CLOCKED = '<@invoke name="weather">', ("clock", {})


@pytest.mark.parametrize(
    ("name", "reply", "text", "calls"),
    [
        (
            "deepseek_v3",
            "So:" + block('function|weather\n```json\n{"city": "Oslo"}\n```', "function|clock\n{}"),
            "So:",
            [OSLO, CLOCKED],
        ),
        ("deepseek_v3", block("clock|{}"), block("clock|{}"), []),
        (
            "deepseek_v31",
            block('weather|{"city": "Oslo"}}', "clock|") + "So",
            "So",
            [OSLO, CLOCKED],
        ),
        ("deepseek_v31", block("no name|{}"), block("no name|{}"), []),
        ("deepseek_v31", "\n\nAs written", "\n\nAs written", []),
        (
            "deepseek_v32",
            "So:\n\n"
            + dsml(
                INVOKE,
                argument("city", ' 5\n"</b>', "true"),
                argument("days", "5", "false"),
                argument("more", '[{"a": "</@parameter>"}]', "false"),
                argument("bad", "NaN", "false"),
                '<@parameter name="bare">1</@parameter>',
                "</@invoke>",
            ),
            "So:",
            [
                (
                    "weather",
                    {"city": ' 5\n"</b>', "days": 5, "more": [{"a": "</｜DSML｜parameter>"}]}
                    | {"bad": "NaN", "bare": "1"},
                )
            ],
        ),
        (
            "deepseek_v32",
            dsml(INVOKE, argument("city", "Oslo", "true"), '<@invoke name="clock">') + "\nDone",
            "Done",
            [OSLO, CLOCKED],
        ),
        ("deepseek_v32", dsml(INVOKE, '{"city": "Oslo"}', "</@invoke>"), "", [OSLO]),
        ("deepseek_v32", dsml("..."), dsml("..."), []),
        (
            "kimi_k2",
            "So:" + section('\nfunctions.weather:12 ~ {"city": "Oslo"}', "clock:13~"),
            "So:",
            [OSLO, CLOCKED],
        ),
        ("kimi_k2", section("functions.a.b:1:0~{}"), "", [("a.b:1", {})]),
        ("kimi_k2", section("call_5f~{}"), section("call_5f~{}"), []),
        (
            "kimi_k2",
            section("clock:0<|tool_call_end|>{}"),
            section("clock:0<|tool_call_end|>{}"),
            [],
        ),
    ],
)
def test_known_replies_with_a_block_of_calls(name, reply, text, calls):
    reasoning, actual_text, actual_calls, reason = parse(
        f"Hm {reply}</think>{reply}", name, 3, thinking=Thinking.BEGUN
    )
    assert (reasoning, actual_text, decoded(actual_calls)) == (f"Hm {reply}", text, calls)
    assert reason == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_a_string_is_passed_on_before_its_call_ends(name):
    begun = choose_format(name, "").write([ToolCall("", *OSLO)]).partition("slo")[0]
    assert parse(begun, name, 3) == ("", "", [("weather", '{"city": "O')], "stop")


def test_reasoning_follows_the_prompt():
    assert parse("a\n</think>\n\nb", thinking=Thinking.BEGUN)[:2] == ("a", "b")
    assert parse("never ends\n", thinking=Thinking.BEGUN)[:2] == ("never ends", "")
    assert parse("<think>a</think>", thinking=Thinking.NO)[:2] == ("", "<think>a</think>")
    assert parse("<thi")[:2] == ("", "<thi")


def test_stop_strings_spare_the_reasoning():
    assert parse("<think>\na\nb\n</think>\n\nc\nd", stop=("\n",))[:2] == ("a\nb", "c")


def test_a_call_that_is_cut_short_does_not_count_as_made():
    assert parse(HERMES[:52], ends=False) == ("", "", [("weather", '{"city"')], "length")
    assert parse(HERMES, stop=("Oslo",)) == ("", "", [("weather", '{"city": "')], "stop")


def test_tool_choice_none_leaves_calls_as_text():
    assert parse(HERMES, mode="none") == ("", HERMES, [], "stop")


def random_call(rng):
    city = "".join(
        rng.choices(['"', "\\", "\n", "{", "}", "<", "é", "😀", " ", "</para", "7"], k=6)
    )
    arguments = {"city": city, "days": rng.randrange(9), "exact": rng.choice([True, None])}
    weather = ToolCall("", "weather", dict(list(arguments.items())[: rng.randint(1, 3)]))
    return rng.choice([weather, weather, ToolCall("", "clock", {})])


@pytest.mark.parametrize("name", FORMATS)
def test_calls_that_are_written_are_read_back(name):
    rng = random.Random(name)
    for _ in range(25):
        calls = [random_call(rng) for _ in range(rng.randint(1, 3))]
        text, expected = (
            choose_format(name, "").write(calls),
            [(c.name, c.arguments) for c in calls],
        )
        _, rest, actual, reason = parse(text, name, 3)
        assert (rest, decoded(actual), reason) == ("", expected, "tool_calls")
        assert decoded(parse(text, name, 3, parallel=False)[2]) == expected[:1]


SCRAPS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>"),
    *("<function=weather>", "</function>", "<parameter=city>", "<parameter=days>", "</parameter>"),
    *('{"name": "clock", "arguments": {', '{"name": "clock"}', '"name"', "STOP", "ST", "é😀"),
    *'{}[]",;\\<> \n\n1',
]


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_any_split_of_a_damaged_block_gives_the_same_result(name):
    rng, with_calls = random.Random(name.replace("v4", "v32")), 0  # the same damage for both
    for _ in range(60):
        written = choose_format(name, "").write([random_call(rng), random_call(rng)])
        pieces = re.split(r"(?=[<{\n])|(?<=>)", written)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(pieces))
            pieces[at : at + rng.randint(0, 2)] = [rng.choice([*pieces, *SCRAPS])]
        with_calls += bool(parse("".join(pieces), name, 2, parallel=rng.random() < 0.7)[2])
    assert 20 < with_calls < 60


@pytest.mark.parametrize("name", FORMATS)
def test_any_split_of_any_reply_gives_the_same_result(name):
    rng, with_calls = random.Random(name), 0
    for _ in range(250):
        scraps = [*SCRAPS, *[choose_format(name, "").write([random_call(rng)])] * 4]
        text = "".join(rng.choices(scraps, k=rng.randint(1, 12)))
        options = {"thinking": rng.choice(list(Thinking)), "parallel": rng.random() < 0.7}
        with_calls += bool(parse(text, name, 3, stop=("STOP", "T1"), **options)[2])
    assert with_calls > 10


@pytest.mark.parametrize("name", FORMATS)
def test_the_grammar_allows_just_the_calls_that_were_asked_for(accepts, name):
    write, rng = choose_format(name, "").write, random.Random(0)
    oslo, clock = ToolCall("", *OSLO), ToolCall("", "clock", {})
    required, strict = chat_with(mode="required"), chat_with(strict=True)
    for _ in range(10):
        assert accepts(write([random_call(rng), random_call(rng)]), name, required)
    for wrong in ({}, {"city": "Oslo", "days": "two"}):
        assert not accepts(write([ToolCall("", "weather", wrong)]), name, required)
        assert not accepts(write([ToolCall("", "weather", wrong)]), name, strict)
    assert not accepts(write([ToolCall("", "other", {})]), name, required)
    assert (accepts("Hello", name, required), accepts("Hello", name, strict)) == (False, True)
    assert accepts(write([oslo]), name, strict)
    assert not accepts(write([oslo, clock]), name, chat_with(mode="required", parallel=False))
    named = chat_with(mode="required", name="clock")
    assert (accepts(write([clock]), name, named), accepts(write([oslo]), name, named)) == (
        True,
        False,
    )
    answer = Constraint("f", choices=("yes",))
    assert [accepts(text, name, chat_with(), answer) for text in ("yes", "no", write([oslo]))] == [
        1,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        (Constraint("f", regex="<think>a</think>"), "<think>a</think>"),
        (Constraint("f", choices=("use <tool_call> tags",)), "use <tool_call> tags"),
        (Constraint("f", schema={"const": "<think>"}), '"<think>"'),
        (Constraint("f", choices=("a ｜DSML｜ mark",)), "a ｜DSML｜ mark"),
        (Constraint("f", choices=("a [INST] b",)), "a [INST] b"),
        (Constraint("f", regex=r"a \[(INST)\] b"), "a [INST] b"),
        (Constraint("f", schema={"type": "string", "pattern": r"^\x3cthink>$"}), '"<think>"'),
    ],
)
def test_masks_lead_through_fixed_text_that_spells_a_tag(tmp_path, constraint, text):
    specials = "<start>", "<end>", "[INST]"
    tokenizer = save_tagged_tokenizer(tmp_path, specials=specials, tags=TAGS + DEEPSEEK_TAGS)
    grammars = Grammars(Tagged(None), TokenQuoter(tokenizer).tag_ids, lambda _: None)
    grammar = grammars.build(constraint, None, Thinking.NO)
    matcher = LLMatcher(read_grammar_vocabulary(tmp_path).build(), grammar, log_level=0)
    for byte in text.encode():
        assert matcher.compute_bitmask()[byte // 8] >> byte % 8 & 1
        assert matcher.consume_token(byte)
    assert matcher.is_accepting()


def test_reasoning_is_free_and_the_answer_is_not(accepts):
    def check(text, thinking):
        return accepts(text, "hermes", None, Constraint("f", regex="[0-9]+"), thinking)

    assert check("any {thing\n</think>\n\n42", Thinking.BEGUN)
    assert not check("any</think>\n\nthing", Thinking.BEGUN)
    assert check("<think>any</think>\n\n42", Thinking.MAY_BEGIN)
    assert check("42", Thinking.MAY_BEGIN)
    assert not check("<think>any</think>\n\n42", Thinking.NO)


@pytest.mark.parametrize(
    ("name", "gap"),
    [("deepseek_v3", "\n\n"), ("deepseek_v31", ""), ("deepseek_v32", ""), ("kimi_k2", "")],
)
def test_what_follows_reasoning_and_text_before_a_block(accepts, name, gap):
    tool_format, digits = choose_format(name, ""), Constraint("f", regex="[0-9]+")
    good, bad = (
        tool_format.after_text + tool_format.write([ToolCall("", each, {})])
        for each in ("clock", "other")
    )
    assert accepts(f"Hm</think>{gap}42", name, None, digits, Thinking.BEGUN)
    assert not accepts(f"Hm</think>{gap}\n42", name, None, digits, Thinking.BEGUN)
    required = chat_with(mode="required")
    assert accepts(f"Hm</think>{gap}{good}", name, required, thinking=Thinking.BEGUN)
    assert accepts(f"If 1 < 2:{good.replace(':0', ':417')}", name, chat_with(strict=True))
    assert not accepts(f"If 1 < 2:{bad}", name, chat_with(strict=True))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string"}, [("</", "true"), ("", "true")], [("5", "false"), ("a@", "true")]),
        ({"type": ["string", "null"]}, [("a", "true"), ("null", "false")], [("5", "false")]),
        ({"enum": ["a", 1]}, [("a", "true"), ("1", "false")], [("1", "true"), ("b", "true")]),
        (True, [("a", "true"), ("[1]", "false")], [("a", "false")]),
        ({"type": "array"}, [('["a"]', "false")], [('["a"]', "true")]),
        ({"type": "string", "maxLength": 1}, [('"a"', "false")], [("ab", "true")]),
    ],
)
def test_dsml_says_truly_whether_a_value_is_a_string(accepts, schema, good, bad):
    for root in ({"properties": {"a": schema}}, {"additionalProperties": schema}):
        for value in good + bad:
            call = dsml('<@invoke name="f">', argument("a", *value), "</@invoke>")
            assert accepts(call, "deepseek_v32", strict_chat(root)) == (value in good), value


class Node(pydantic.BaseModel):
    code: str = pydantic.Field(pattern="^[A-Z]{3}$")
    path: Path | None = None
    count: int = pydantic.Field(0, le=2**63 - 1)
    children: list["Node"] = []


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            Node.model_json_schema(),
            {"code": '"ABC"', "children": [{"code": "DEF"}]},
            {"code": '"abc"'},
        ),
        (
            Node.model_json_schema(),
            {"code": '"ABC"', "count": 5},
            {"code": '"ABC"', "children": [{}]},
        ),
        ({"additionalProperties": {"type": "integer"}}, {"a": 1, "b": 2}, {"a": "one"}),
        (
            {"properties": {"a": {"type": "integer"}, "b": {"$ref": "#/properties/a"}}},
            {"b": 1},
            {"b": "x"},
        ),
        (
            {"properties": {"a": {"type": "array", "items": {"$ref": "#"}}}, "type": "object"},
            {"a": [{"a": []}]},
            {"a": [[]]},
        ),
    ],
)
def test_references_and_rules_for_strings_hold_in_tags_too(accepts, schema, good, bad):
    tags, chat = choose_format("qwen3_coder", ""), strict_chat(schema)
    written, wrong = (tags.write([ToolCall("", "f", each)]) for each in (good, bad))
    assert (accepts(written, "qwen3_coder", chat), accepts(wrong, "qwen3_coder", chat)) == (
        True,
        False,
    )
    parser = ReplyParser(chat, Thinking.NO, tags)
    parser.feed(written, last=True)
    jsonschema.validate(json.loads(parser.out.take()[0].text), schema)


def test_no_other_opener_gets_round_a_strict_tool(accepts):
    unknown = '[{"name": "other", "arguments": {}}]'
    for opener in ("<tool_call>", "<|tool_call|>"):
        assert not accepts(f"So: {opener}{unknown}", "granite", chat_with(strict=True))
        assert accepts(
            f"So: {opener}{unknown.replace('other', 'clock')}", "granite", chat_with(strict=True)
        )


@pytest.mark.parametrize("name", FORMATS)
def test_only_a_strict_tool_is_refused_for_its_schema(accepts, name):
    schema = {
        "properties": {"a": {"type": "array", "items": {"type": "string", "pattern": "(?=a)"}}}
    }
    for value in (["b"], 1):
        call = choose_format(name, "").write([ToolCall("", "f", {"a": value})])
        assert accepts(call, name, strict_chat(schema, False)) == (value == ["b"])
    with pytest.raises(InvalidRequestError, match=r"tools: cannot be enforced: f: .*look-around"):
        accepts("", name, strict_chat(schema))
