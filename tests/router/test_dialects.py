"""Each dialect reads back what its published template writes, and its grammars allow that."""

import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from moesaic.commands.launch.line import read_launch, settings_of
from moesaic.router.api.openai.chats import ChatPrompt
from moesaic.router.request.generation_request import Constraint
from moesaic.text.calls.reasoning import Thinking
from moesaic.text.chat_template import ChatTemplate
from moesaic.text.dialects.choosing import choose_format
from moesaic.text.tokenizer import DSML
from tests.support.dialects import Dialect, Reply, published, save_dialect, tokens_of
from tests.support.tool_chats import TOOLS, call, encode, said, text_of

# Each template's format, and vLLM's name for it. Most templates are also in the trl package.
KINDS = {
    "glm4_7": ("Glm47", "glm47"),
    "glm5_3": ("Glm47", "glm45"),
    "glm5_3_flash": ("Glm47", "glm47"),
    "deepseek_v4_flash_0731": ("DsmlV4", "deepseek_v4"),
    "glm4moe": ("Glm45", "glm45"),
    "gemma4_v10": ("Gemma4", "gemma4"),
    "minimax_m2": ("MiniMaxM2", "minimax_m2"),
    "kimi_k25": ("KimiK2", "kimi_k2"),
    "nemotron_3_nano": ("Nemotron3", "qwen3_coder"),
    "nemotron_3_super": ("Nemotron3", "qwen3_coder"),
    "qwen3_coder_next": ("Qwen3Coder", "qwen3_coder"),
    "qwen3_vl": ("Hermes", "hermes"),
    "qwen3_8_v2": ("Qwen3Coder", "qwen3_coder"),
    "mistral_medium_3_5_v2": ("Mistral", "mistral"),
    "mistral_nemo": ("MistralList", "mistral"),
    "mistral_7b_v0_3": ("MistralList", "mistral"),
}
OLD_MISTRALS = "mistral_nemo", "mistral_7b_v0_3"
NEVER_THINK = "qwen3_coder_next", "qwen3_vl", *OLD_MISTRALS
ALWAYS_THINK = "glm5_3", "glm5_3_flash", "minimax_m2"
every_template = pytest.mark.parametrize("name", KINDS)
every_format = pytest.mark.parametrize(
    "name", {KINDS[each][0]: each for each in reversed(KINDS)}.values()
)

USER = said("user", "Rain?")
POINT = {
    "type": "object",
    "properties": {
        "at": {"type": "array", "items": {"type": "number"}},
        "label": {"type": "string"},
    },
    "required": ["at"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": -5},
        "extra": {"type": "object"},
        "flag": {"type": "boolean"},
        "limit": {"type": ["number", "null"]},
        "mode": {"enum": ["a", "a b", 7]},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
        "text": {"type": "string"},
    },
    "required": ["text"],
    "additionalProperties": False,
    "$defs": {"point": POINT},
}


def offered(schema=SCHEMA, **fields):
    function = {"name": "draw.it", "description": "Draws.", "parameters": schema, **fields}
    return [{"type": "function", "function": function}, TOOLS[1]]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return cache(lambda name: Dialect(save_dialect(tmp_path_factory.mktemp("model"), name)))


def rendered(name, messages, **values):
    bos, eos = tokens_of(name).specials[:2]
    template = _compile_jinja_template(published(name))
    return template.render(messages=messages, bos_token=bos, eos_token=eos, **values)


def turn(name, text="", calls=(), reasoning=None):
    """An assistant's message, as transformers takes it."""
    message = said("assistant", text)
    for number, (function, arguments) in enumerate(calls):
        id_ = f"functions.{function}:{number}" if name == "kimi_k25" else f"c{number:08d}"
        made = {
            "id": id_,
            "type": "function",
            "function": {"name": function, "arguments": arguments},
        }
        message.setdefault("tool_calls", []).append(made)
    return message | {"reasoning_content": reasoning} if reasoning else message


def switches(thinks):
    return {"enable_thinking": thinks, "thinking": thinks}


def as_the_model_writes(dialect, name, message, thinks):
    """The ids of a message as its template renders it, from the prompt's end to the turn's."""
    values = switches(thinks) | {"tools": offered()}
    if name.startswith("mistral"):
        values["reasoning_effort"] = "high" if thinks else "none"
    prompt = rendered(name, [USER], add_generation_prompt=True, **values)
    if name.startswith("gemma4"):  # only the prompt has this empty reasoning
        prompt = prompt.removesuffix("<|channel>thought\n<channel|>")
    prompt += " " * (name == "mistral_7b_v0_3" and "tool_calls" not in message)  # of its first word
    whole = rendered(name, [USER, message], add_generation_prompt=False, **values)
    assert whole.startswith(prompt)
    ids, ends = dialect.ids(whole[len(prompt) :]), dialect.encoder.eos_token_ids
    ids += [min(ends)]  # GLM's turns end with the next role
    return ids[: 1 + next(at for at, id_ in enumerate(ids) if id_ in ends)]


def random_calls(rng, scraps):
    def text():
        return "".join(
            rng.choices([*scraps, *'"\\\n{}[],:<> é😀7', "true", "null"], k=rng.randint(0, 6))
        )

    def anything(depth):
        values = [text(), rng.randint(-9, 99), 1.5, True, False, None]
        if depth:
            values += [[anything(depth - 1) for _ in range(rng.randint(0, 2))]] * 2
            values += [{key: anything(depth - 1) for key in "ab"[: rng.randint(0, 2)]}] * 2
        return rng.choice(values)

    def arguments():
        optional = {
            "count": rng.randint(-5, 500),
            "extra": {"k": anything(2)},
            "flag": rng.random() < 0.5,
            "limit": rng.choice([0.25, 3]),
            "mode": rng.choice(["a", "a b", 7]),
            "points": [{"at": [1, -2.5], "label": text()}, {"at": []}][: rng.randint(0, 2)],
        }
        return {key: each for key, each in optional.items() if rng.random() < 0.5} | {
            "text": text()
        }

    return [
        ("draw.it", arguments()) if rng.random() < 0.8 else ("clock", {})
        for _ in range(rng.randint(1, 3))
    ]


def request_for(thinks, **fields):
    return {"messages": [USER], "tools": offered(), "enable_thinking": thinks} | fields


def modes(name):
    return [False] if name in NEVER_THINK else [True] if name in ALWAYS_THINK else [True, False]


@every_template
def test_the_template_or_vllms_name_chooses_the_format(load, name):
    kind, parser = KINDS[name]
    for dialect in (load(name), Dialect(load(name).folder, parser)):
        assert type(dialect.encoder.tool_format).__name__ == kind


@every_template
def test_prompts_are_those_of_the_published_template(load, name):
    dialect, calls = load(name), [("weather", {"city": "Köln", "days": 2}), ("clock", {})]
    calling = turn(name, calls=calls, reasoning="Hm.")
    results = [said("tool", "Wet.", tool_call_id=each["id"]) for each in calling["tool_calls"]]
    history = [said("system", "Be brief."), said("user", "Sun?")]
    history += [turn(name, "No.", reasoning="So."), USER, calling, *results]
    for thinks in modes(name):
        values = switches(thinks) | {"tools": TOOLS, "add_generation_prompt": True}
        if name.startswith("mistral") and thinks:
            values["reasoning_effort"] = "high"
        encoded = encode(dialect.encoder, history, tools=TOOLS, enable_thinking=thinks)
        expected = rendered(name, history, **values)
        if name in OLD_MISTRALS:  # which drop the system message once a result ends the chat
            expected = "Be brief.\n\nRain?".join(expected.rsplit("Rain?", 1))
        assert dialect.encoder.vocabulary.decode(encoded.ids) == expected
        assert (encoded.thinking is not Thinking.NO) == thinks


@every_template
def test_what_the_template_writes_is_read_back(load, name):
    dialect, rng = load(name), random.Random(name)
    # A value may hold the format's own tags, where what follows shows that they end nothing.
    scraps = ["</arg_value>x", "<arg_key>", "</tool_call>x", "<tool_call>", "</parameter>x"]
    scraps += ["</invoke>", '<|"|>x', "<tool_call|>x", "call:f{", "[TOOL_CALLS]", "[ARGS]"]
    for _ in range(12):
        thinks, calls = rng.choice(modes(name)), random_calls(rng, scraps) * (rng.random() < 0.8)
        text = "So: 1 < 2." * (not calls or (rng.random() < 0.5 and name not in OLD_MISTRALS))
        # Kimi's template keeps only the reasoning that led to calls.
        reasoning = "Hm,\n\nwell." * (thinks and (bool(calls) or name != "kimi_k25"))
        ids = as_the_model_writes(dialect, name, turn(name, text, calls, reasoning), thinks)
        expected = Reply(reasoning, text, calls, "tool_calls" if calls else "stop")
        assert dialect.parse(ids, **request_for(thinks)) == expected
        if calls:
            one = dialect.parse(ids, **request_for(thinks, parallel_tool_calls=False))
            assert one.calls == calls[:1]
            assert dialect.parse(ids, **request_for(thinks, tool_choice="none")).calls == []


@every_template
def test_grammars_allow_what_the_template_writes_and_no_wrong_call(load, name):
    dialect, rng = load(name), random.Random(name)
    strict = {"tools": offered(strict=True)}
    named = {"tool_choice": {"type": "function", "function": {"name": "clock"}}}
    for thinks in modes(name):

        def accepts(text, calls, constraint=None, *, thinks=thinks, **fields):
            ids = as_the_model_writes(
                dialect, name, turn(name, text, calls, "Hm." * thinks), thinks
            )
            return dialect.accepts(ids, constraint, **request_for(thinks, **fields))

        for _ in range(3):
            calls = random_calls(rng, [])
            for _, arguments in calls if name.startswith("nemotron") else ():
                arguments.pop("flag", None)  # its template writes Python's True
            assert accepts("", calls, tool_choice="required"), calls
            assert accepts("", calls, **strict), calls
        for wrong in ({}, {"count": -6, "text": ""}, {"points": [{}], "text": ""}):
            assert not accepts("", [("draw.it", wrong)], **strict)
        assert (accepts("Hi", [], **strict), accepts("Hi", [], tool_choice="required")) == (1, 0)
        assert accepts("", [("clock", {})], **named)
        assert not accepts("", [("draw.it", {"text": ""})], **named)
        answer = Constraint("f", schema=POINT)
        assert [accepts(each, [], answer) for each in ('{"at": [1]}', "{}")] == [True, False]


STRINGS = {"type": "string", "maxLength": 3}
HARD_SCHEMAS = [
    SCHEMA,
    {
        "properties": {
            "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
            "either": {"type": "string", "pattern": "^a$|^b$"},
            "found": STRINGS | {"pattern": r"\d/|[$^]"},
            "day": {"type": "string", "format": "date"},
            "xml:lang": STRINGS,
            "ids[]": {"type": "array", "items": STRINGS, "minItems": 2, "maxItems": 3},
            "a b": {"anyOf": [{"const": {"x": ["y"]}}, {"type": "integer", "multipleOf": 5}]},
            "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
        },
        "required": ["code", "either", "found", "day", "xml:lang", "ids[]", "a b"],
        "type": "object",
        "additionalProperties": False,
    },
    {"type": "object", "additionalProperties": {"type": "array", "maxItems": 1}},
]


@every_format
def test_whatever_a_strict_grammar_allows_is_read_as_a_valid_call(load, name):
    dialect, rng = load(name), random.Random(name)
    vocabulary = dialect.encoder.vocabulary
    # These close things, so a walk that favours them comes to an end.
    weights = np.array([0.1] * dialect.tokenizer.get_vocab_size())
    weights[[*b'"]},<\n', *dialect.encoder.tag_ids.values()]] = 8
    ends = [b"</arg_value>", b"</parameter>", b"\n</parameter>\n", b'<|"|>', b"</tool_call>"]
    ends = [[*end] for end in ends]
    if (dsml := dialect.tokenizer.token_to_id(DSML)) is not None:
        ends.append([*b"</", dsml, *b"parameter>"])
    for schema in HARD_SCHEMAS:
        named = {"type": "function", "function": {"name": "draw.it"}}
        request = request_for(
            modes(name)[-1], tools=offered(schema, strict=True), tool_choice=named
        )
        for _ in range(4):
            matcher, ids = dialect.matcher(**request), []
            while not matcher.is_stopped():
                spelt = rng.choice(ends)
                if rng.random() > 0.3 or matcher.validate_tokens(spelt) < len(spelt):
                    mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(weights)]
                    spelt = rng.choices(range(len(weights)), weights * (mask > 0))
                assert matcher.consume_tokens(spelt), matcher.get_error()
                ids += spelt
            reply = dialect.parse([*ids, min(dialect.encoder.eos_token_ids)], **request)
            assert (reply.text, len(reply.calls)) == ("", 1), vocabulary.decode(ids)
            errors = jsonschema.Draft202012Validator(schema).iter_errors(reply.calls[0][1])
            assert not list(errors), vocabulary.decode(ids)


@pytest.mark.parametrize("name", [*KINDS, "gptoss", "gemma3"])
def test_users_text_stays_text(load, name):
    encoder, (specials, tags) = load(name).encoder, tokens_of(name)

    def controls(text, tagged):
        schema = {"type": "object", "properties": {text: {"type": "string", "enum": [text]}}}
        calling = said(
            "assistant", text, reasoning=text, tool_calls=[call(tagged, {tagged: tagged})]
        )
        messages = [said("system", text), said("user", tagged, name=tagged), calling]
        messages.append(said("tool", tagged, tool_call_id="a"))
        ids = encode(encoder, messages, tools=offered(schema, description=text)).ids
        assert encoder.vocabulary.decode(ids).count(tagged) >= 5
        return [id_ for id_ in ids if id_ > 255]

    assert controls("".join(specials), "".join(specials + tags)) == controls("TEXT", "TEXT")


@pytest.mark.parametrize("name", [*KINDS, "gptoss", "gemma3"])
def test_no_message_is_lost(load, name):
    calls = [call("weather", {"city": city}) | {"id": city} for city in ("Bonn", "Graz")]
    parts = [{"type": "text", "text": "Part one"}, {"type": "text", "text": "part two"}]
    messages = [said("developer", "Rule one"), said("system", "Rule two"), said("user", parts)]
    messages += [said("assistant", None, tool_calls=calls)]
    messages += [said("tool", f"In {city}", tool_call_id=city) for city in ("Bonn", "Graz")]
    messages += [said("assistant", "Both"), said("system", "Rule three"), said("user", "Last")]
    text = text_of(load(name).encoder, messages, tools=TOOLS)
    for each in ("Rule one", "Rule two", "Rule three", "Part one\npart two", "Both", "Last"):
        assert text.count(each) == 1, each
    assert [text.count(each) for each in ("Bonn", "Graz", "In Bonn", "In Graz")] == [2, 2, 1, 1]


@pytest.mark.parametrize("name", ["glm4_7", "gemma4_v10", "minimax_m2", "mistral_medium_3_5_v2"])
def test_results_without_ids_in_the_prompt_follow_the_order_of_the_calls(load, name):
    calls = [call("weather", {}) | {"id": "x"}, call("clock", {}) | {"id": "y"}]
    wet, noon = said("tool", "Wet.", tool_call_id="x"), said("tool", "Noon.", tool_call_id="y")

    def text(*results):
        return text_of(
            load(name).encoder, [USER, said("assistant", "", tool_calls=calls), *results]
        )

    assert text(noon, wet) == text(wet, noon) == text(said("tool", "Wet."), said("tool", "Noon."))
    assert text(noon, wet).index("Wet.") < text(noon, wet).index("Noon.")


@pytest.mark.parametrize(
    ("name", "sign", "efforts"),
    [
        ("qwen3_8_v2", "set to xhigh", [None, "high", "xhigh", "max"]),
        ("qwen3_8_v2", "set to low", ["minimal", "low"]),
        ("glm5_3", "Effort: Low", ["none", "minimal", "low"]),
        ("glm5_3", "Effort: High", ["medium", "high"]),
        ("glm5_3", "Effort: Max", [None, "xhigh", "max"]),
        ("mistral_medium_3_5_v2", '"reasoning_effort": "none"', [None, "none"]),
        ("nemotron_3_super", "{reasoning effort: low}", ["minimal", "low"]),
    ],
)
def test_each_effort_becomes_the_nearest_that_the_template_has(load, name, sign, efforts):
    every = [None, "none", "minimal", "low", "medium", "high", "xhigh", "max"]
    encoder = load(name).encoder
    assert [e for e in every if sign in text_of(encoder, [USER], reasoning_effort=e)] == efforts


def test_gemma_3_gets_tools_and_results_in_turns_that_alternate(load):
    dialect = load("gemma3")
    calling = said("assistant", None, tool_calls=[call("clock", {})] * 2)
    messages = [said("system", "Be brief."), USER, calling, *[said("tool", "Noon.")] * 2, USER]
    _, first, calls, results, _ = text_of(dialect.encoder, messages, tools=TOOLS).split(
        "<start_of_turn>"
    )
    assert first.startswith("user\nBe brief.\n\nYou can call these functions")
    assert (
        results
        == "user\n" + "<tool_response>\nNoon.\n</tool_response>\n\n" * 2 + "Rain?<end_of_turn>\n"
    )
    reply = dialect.parse(dialect.ids(calls.removeprefix("model\n")), messages=[USER], tools=TOOLS)
    assert reply.calls == [("clock", {})] * 2


def test_gemma_3_takes_a_chat_that_no_user_opens(load):
    encoder, rules = load("gemma3").encoder, said("system", "Be brief.")
    opening = "<bos><start_of_turn>user\nBe brief.\n\n<end_of_turn>\n<start_of_turn>model\n"
    assert text_of(encoder, [rules]) == opening
    assert text_of(encoder, [rules, said("assistant", "Hi."), USER]).startswith(opening + "Hi.")


def test_gemma_4s_turn_stays_open_after_text_and_calls(load):
    calling = said("assistant", "So:", reasoning="Hm.", tool_calls=[call("clock", {})])
    text = text_of(
        load("gemma4_v10").encoder, [USER, calling, said("tool", "Noon.")], enable_thinking=True
    )
    assert text.endswith(
        "<|turn>model\n<|channel>thought\nHm.\n<channel|>So:<|tool_call>call:clock{}<tool_call|>"
        '<|tool_response>response:clock{value:<|"|>Noon.<|"|>}<tool_response|><|channel>thought\n'
    )
    assert "Noon." in text_of(load("gemma4_v10").encoder, [USER, said("tool", "Noon.")])


def test_gemma_4s_template_reads_each_message_a_few_times(load):
    reads = []

    class Watched(dict):
        def __getitem__(self, key):
            reads.append(key)
            return super().__getitem__(key)

    round_ = [USER, turn("gemma4", calls=[("clock", {})]), said("tool", "Noon.")]
    template = ChatTemplate(published("gemma4_v10"), {"bos_token": "<bos>"})
    text = template.render([Watched(each) for each in round_ * 50], None, True, {})
    assert text == rendered("gemma4_v10", round_ * 50, add_generation_prompt=True)
    assert len(reads) < 20 * 150


def test_images_move_with_their_results(load):
    def result(id_):
        return said("tool", [{"type": "image_url", "image_url": id_}], tool_call_id=id_)

    calling = said("assistant", "", tool_calls=[call("clock", {}) | {"id": id_} for id_ in "xy"])
    chat = ChatPrompt.read({"messages": [USER, calling, result("y"), result("x")]}).chat()
    assert [each.source for each in load("gemma4_v10").encoder.images_of(chat)] == ["x", "y"]


@pytest.mark.parametrize(
    ("tools", "reasoning", "kind"),
    [
        ("openai", "openai_gptoss", "Harmony"),
        ("deepseek_v4", "deepseek_v4", "DsmlV4"),
        ("gemma4", "gemma4", "Gemma4"),
        ("glm45", "glm45", "Glm45"),
        ("glm47", "glm45", "Glm47"),
        ("minimax_m2", "minimax_m2_append_think", "MiniMaxM2"),
        ("mistral", "mistral", "MistralList"),
        ("qwen3_coder", "nemotron_v3", "Qwen3Coder"),
    ],
)
def test_vllms_flags_name_a_format_where_the_template_does_not(tools, reasoning, kind):
    line = ["a/b", "--tool-call-parser", tools, "--reasoning-parser", reasoning]
    chosen = choose_format(settings_of(read_launch(line)).tool_call_parser, "")
    assert type(chosen).__name__ == kind


def made(name, arguments):
    return Reply(calls=[(name, arguments)], finish_reason="tool_calls")


@pytest.mark.parametrize(
    ("name", "pieces", "expected"),
    [
        ("gemma4_v10", ["<|channel>thought\n<channel|>Yes<channel|>"], Reply("", "Yes")),
        ("gemma4_v10", ["A<|channel>thought\nHm\n<channel|> b"], Reply("Hm", "A b")),
        ("gemma4_v10", [b"<|channel>a<|tool_call>"], Reply("", "<|channel>a<|tool_call>")),
        (
            "gemma4_v10",
            ['<|tool_call>call:weather{city:<|"|>', b'<|"|>,days:1}', '<|"|>}<tool_call|>'],
            made("weather", {"city": '<|"|>,days:1}'}),
        ),
        (
            "gemma4_v10",
            ['<|tool_call>call:weather{ "days": "2", city: http://a, x:y:None <tool_call|>'],
            made("weather", {"days": 2, "city": "http://a", "x:y": None}),
        ),
        ("gemma4_v10", ["call:weather{city:4471}"], made("weather", {"city": "4471"})),
        ("gemma4_v10", ["A call: call:clock{} so"], Reply("", "A call: call:clock{} so")),
        ("glm4_7", ["<tool_call>clock"], made("clock", {})),
        ("glm4_7", ["<tool_call><tool_call>clock</tool_call></tool_call>"], made("clock", {})),
        (
            "glm4_7",
            ["<tool_call>weather\n<arg_key>city<arg_value>5</tool_call>"],
            made("weather", {"city": "5"}),
        ),
        ("mistral_medium_3_5_v2", ["[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]"], made("clock", {})),
        ("mistral_medium_3_5_v2", ["[TOOL_CALLS]clock{}"], made("clock", {})),
        ("mistral_medium_3_5_v2", ['[TOOL_CALLS] [{"name": "clock"}]'], made("clock", {})),
        ("mistral_medium_3_5_v2", ["[THINK]Hm[/THINK]", b"[THINK]"], Reply("Hm", "[THINK]")),
        (
            "minimax_m2",
            ["</think><invoke name=weather>\n<parameter name='days'>2</parameter></invoke>"],
            made("weather", {"days": 2}),
        ),
    ],
)
def test_replies_that_stray_from_the_template(load, name, pieces, expected):
    dialect = load(name)
    ids = [*dialect.ids(*pieces), min(dialect.encoder.eos_token_ids)]
    assert dialect.parse(ids, messages=[USER], tools=TOOLS, enable_thinking=False) == expected


def test_kimis_own_tokenizer_lists_tools_as_typescript(tmp_path):
    path = save_dialect(tmp_path, "kimi_k25") / "tokenizer_config.json"
    classes = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": classes}))
    encoder = Dialect(tmp_path).encoder
    text = {"type": "string", "description": "What\n\nto say", "maxLength": 5, "default": "a"}
    tools = offered(SCHEMA | {"properties": SCHEMA["properties"] | {"text": text}})
    assert text_of(encoder, [USER], tools=tools).partition("<|im_end|>")[0].split("\n") == [
        "<|im_system|>tool_declare<|im_middle|># Tools",
        *("", "## functions", "namespace functions {"),
        *(
            "interface point {",
            "  at: Array<number>,",
            "  label?: string,",
            "  [k: string]: never",
            "}",
        ),
        *("// Draws.", "type draw.it = (_: {"),
        *(
            "  // What",
            "",
            "  // to say",
            "  // maxLength: 5",
            '  // Default: "a"',
            "  text: string,",
        ),
        *("  // minimum: -5", "  count?: number,", "  extra?: {},", "  flag?: boolean,"),
        *("  limit?: number | null,", '  mode?: "a" | "a b" | 7,'),
        *("  // maxItems: 2", "  points?: Array<point>,", "  [k: string]: never", "}) => any;"),
        *("type clock = (_: {}) => any;", "}", ""),
    ]
    odd = offered({"properties": {"a": {"oneOf": [{"type": "string"}]}}})
    assert '<|im_middle|>[{"type":"function"' in text_of(encoder, [USER], tools=odd)
