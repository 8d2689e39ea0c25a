"""gpt-oss's prompts, replies and grammars, against openai-harmony and the published template."""

import json
import random
from datetime import datetime

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from moesaic.core.errors import InvalidRequestError
from moesaic.router.request.generation_request import Constraint
from moesaic.router.request.prompts import PromptEncoder
from moesaic.text.calls.reasoning import Thinking
from tests.support.dialects import LIKE_OPENAIS, Dialect, Reply, published, save_dialect
from tests.support.real_shapes import shared_file
from tests.support.tool_chats import TOOLS, WEATHER, call, encode, said, text_of

USER = said("user", "Rain?")
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
OSLO, ARGUMENTS = ("weather", {"city": "Oslo"}), '<|message|>{"city":"Oslo"}<|call|>'
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json{ARGUMENTS}"
HEADERS = [
    "<|channel|>commentary to=functions.weather <|constrain|>json",
    "<|channel|>commentary to=functions.weather<|constrain|>json",
    "<|channel|>commentary to=functions.weather json",
    "<|channel|>commentary to=functions.weather",
    " to=functions.weather<|channel|>commentary <|constrain|>json",
    " to=functions.weather<|channel|>commentary json",
]


@pytest.fixture(scope="module")
def dialect(tmp_path_factory):
    return Dialect(save_dialect(tmp_path_factory.mktemp("harmony"), "gptoss", LIKE_OPENAIS))


@pytest.fixture(scope="module")
def library():
    """openai-harmony and its encoding. It takes no other vocabulary, and would download that."""
    folder = shared_file("o200k_base.tiktoken").parent
    import openai_harmony

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(folder))
        return openai_harmony, openai_harmony.load_harmony_encoding("HarmonyGptOss")


def read(dialect, *pieces, **fields):
    return dialect.parse(dialect.ids(*pieces), **{"messages": [USER], "tools": TOOLS} | fields)


def test_a_whole_chat(dialect):
    calls = [call("weather", {"city": "Köln"}) | {"id": "x"}, call("clock", {}) | {"id": "y"}]
    messages = [said("system", "Be brief."), said("developer", "Be kind."), USER]
    messages += [said("assistant", "No.", reasoning="Dropped."), said("system", "Look."), USER]
    messages += [said("assistant", "I look.", reasoning="Hm.", tool_calls=calls)]
    messages += [said("tool", "Noon.", tool_call_id="y"), said("tool", '"a"\n', tool_call_id="x")]
    assert text_of(dialect.encoder, messages, tools=TOOLS, reasoning_effort="xhigh") == (
        "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
        f"Knowledge cutoff: 2024-06\nCurrent date: {datetime.now():%Y-%m-%d}\n\nReasoning: high\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message."
        "\nCalls to these tools must go to the commentary channel: 'functions'.<|end|>"
        "<|start|>developer<|message|># Instructions\n\nBe brief.\n\nBe kind.\n\n# Tools\n\n"
        "## functions\n\nnamespace functions {\n\n// The weather in a city.\n"
        "type weather = (_: {\ncity: string,\ndays?: number,\nexact?: any,\n}) => any;\n\n"
        "type clock = () => any;\n\n} // namespace functions<|end|>"
        f"<|start|>user<|message|>Rain?{NEXT}{FINAL}No.<|end|>"
        "<|start|>developer<|message|># Instructions\n\nLook.<|end|>"
        f"<|start|>user<|message|>Rain?{NEXT}{THOUGHT}<|channel|>commentary<|message|>I look.{NEXT}"
        ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Köln"}<|call|>'
        f'<|start|>functions.weather to=assistant<|channel|>commentary<|message|>"a"\n{NEXT}'
        " to=functions.clock<|channel|>commentary json<|message|>{}<|call|>"
        f"<|start|>functions.clock to=assistant<|channel|>commentary<|message|>Noon.{NEXT}"
    )


def test_a_reply_may_come_back_as_two_messages(dialect):
    first, calls = said("assistant", "I look.", reasoning="Hm."), {"tool_calls": [call(*OSLO)]}
    apart = text_of(dialect.encoder, [USER, first, said("assistant", None, **calls)])
    assert apart == text_of(dialect.encoder, [USER, first | calls])


def test_the_published_template_gives_the_same_but_for_its_quotes_around_results(tmp_path):
    source, tools = published("gptoss"), TOOLS[:1]
    made = {"id": "a", "function": {"name": "weather", "arguments": OSLO[1]}}
    calling = said("assistant", "", thinking="Hm.", reasoning="Hm.", tool_calls=[made])
    round_ = [USER, calling, said("tool", "Wet.")]
    messages = [said("system", "Be brief."), *round_, said("assistant", "Yes."), *round_]
    values = {"reasoning_effort": "low", "model_identity": "You are Al."}
    expected = _compile_jinja_template(source).render(
        messages=messages, tools=tools, add_generation_prompt=True, **values
    )
    fields = {"tools": tools, "chat_template_kwargs": values}
    dialect = Dialect(save_dialect(tmp_path, "gptoss"))
    assert text_of(dialect.encoder, messages, **fields) == expected.replace('"Wet."', "Wet.")
    assert text_of(PromptEncoder.load(tmp_path, None, source), messages, **fields) == expected
    written = expected.rpartition(f"Rain?{NEXT}")[2]
    assert read(dialect, written) == Reply("Hm.", "", [OSLO], "tool_calls")


def random_schema(rng, depth):
    schema = rng.choice(
        [
            *(
                {"type": kind}
                for kind in ("string", "integer", "number", "boolean", "null", "array")
            ),
            *({"type": "string", "enum": ["a", "b", 1]}, {"type": ["integer", "null"]}, {}),
        ]
    )
    if depth and rng.random() < 0.6:
        parts = [random_schema(rng, depth - 1) for _ in range(rng.randint(0, 3))]
        members = {"properties": dict(zip("cab", parts, strict=False)), "required": ["a"]}
        array = {"type": "array", "items": parts[0] if parts else True}
        unions = {"oneOf": parts}, {"anyOf": parts}
        schema = rng.choice([*[{"type": "object", **members}] * 3, array, *unions])
    notes = {
        "description": rng.choice(["One", "Two\nlines", ""]),
        "title": "Title",
        "default": rng.choice(['"é"', 1, 0.5, None, True, [{"b": 1, "a": "é"}]]),
        "examples": rng.choice([[], ["x", 2]]),
        "nullable": True,
    }
    return schema | {word: each for word, each in notes.items() if rng.random() < 0.3}


def test_prompts_are_those_of_openai_harmony(dialect, library):
    harmony, encoding = library
    rng, message = random.Random(0), harmony.Message.from_role_and_content
    for _ in range(200):
        effort, instructions = rng.choice(["low", "medium", "high"]), rng.choice(["", "Be brief."])
        functions = [
            {"name": f"f{n}", "description": rng.choice(["", "Does.", "A\r\n\nb\n"])}
            | ({"parameters": random_schema(rng, 3)} if rng.random() < 0.9 else {})
            for n in range(rng.randint(0, 3))
        ]
        system = harmony.SystemContent.new().with_reasoning_effort(
            harmony.ReasoningEffort(effort.title())
        )
        theirs = [message("system", system.with_conversation_start_date(f"{datetime.now():%F}"))]
        developer = harmony.DeveloperContent(instructions=instructions or None)
        if functions:
            developer.with_function_tools([harmony.ToolDescription(**each) for each in functions])
        theirs += [message("developer", developer)] * bool(instructions or functions)
        ours = [said("system", instructions)] * bool(instructions)
        rounds = rng.randint(1, 3)
        for number in range(rounds):
            is_last, preamble = number == rounds - 1, rng.choice(["", "I look."])
            ours.append(USER)
            theirs.append(message("user", "Rain?"))
            for _ in range(rng.randint(0, 2)):
                calling = said("assistant", preamble, reasoning="Hm.", tool_calls=[call(*OSLO)])
                ours += [calling, said("tool", '{"a": "é"}\n')]
                theirs += [message("assistant", "Hm.").with_channel("analysis")] * is_last
                theirs += [message("assistant", preamble).with_channel("commentary")] * bool(
                    preamble
                )
                made = message("assistant", json.dumps(OSLO[1])).with_content_type("json")
                author = harmony.Author.new("tool", "functions.weather")
                result = harmony.Message.from_author_and_content(author, '{"a": "é"}\n')
                for each, recipient in ((made, author.name), (result, "assistant")):
                    theirs.append(each.with_channel("commentary").with_recipient(recipient))
            if not is_last:
                ours.append(said("assistant", "Yes.", reasoning="So."))
                theirs.append(message("assistant", "Yes.").with_channel("final"))
        chat = harmony.Conversation.from_messages(theirs)
        ids = encoding.render_conversation_for_completion(chat, harmony.Role.ASSISTANT)
        tools = [{"type": "function", "function": each} for each in functions]
        text = text_of(dialect.encoder, ours, tools=tools, reasoning_effort=effort)
        assert text == encoding.decode(ids)


def test_replies_are_read_as_openai_harmony_reads_them(dialect, library):
    harmony, encoding = library
    rng, scraps = random.Random(0), ["é😀", " to=a", "final", "<|end|>", "<|message|>", "<", " "]
    for _ in range(100):
        texts = ["".join(rng.choices(scraps, k=rng.randint(1, 5))).encode() for _ in range(4)]
        pieces = []
        for channel, text in zip(("analysis", "commentary"), texts, strict=False):
            pieces += [f"<|channel|>{channel}<|message|>", text, NEXT] * rng.randint(0, 2)
        arguments = json.dumps({"city": texts[2].decode()}).encode()
        made = [rng.choice(HEADERS[2:] + HEADERS[:1]) + "<|message|>", arguments, "<|call|>"]
        pieces += rng.choice([made, [FINAL, texts[3], "<|return|>"]])
        ids = []
        for each in pieces:
            spelt = type(each) is bytes
            specials = {"disallowed_special": ()} if spelt else {"allowed_special": "all"}
            ids += encoding.encode(each.decode() if spelt else each, **specials)
        found = {"analysis": [], "shown": [], "calls": []}
        for each in encoding.parse_messages_from_completion_tokens(ids, harmony.Role.ASSISTANT):
            text = each.content[0].text
            if each.recipient:
                found["calls"].append((each.recipient.removeprefix("functions."), json.loads(text)))
            else:
                found["analysis" if each.channel == "analysis" else "shown"].append(text)
        expected = "\n".join(found["analysis"]), "\n".join(found["shown"]), found["calls"]
        assert read(dialect, *pieces)[:3] == expected


@pytest.mark.parametrize(
    "header",
    [
        *HEADERS,
        "<|channel|>analysis to=functions.weather code",
        "<|channel|>commentary to=weather",
        " to=functions.weather<|channel|>commentary<|channel|>commentary to=assistant",
        "<|channel|>commentary to=assistant<|channel|>commentary? to=functions.weather",
    ],
)
def test_a_call_with_any_header(dialect, header):
    assert read(dialect, THOUGHT + header + ARGUMENTS) == Reply("Hm.", "", [OSLO], "tool_calls")
    assert read(dialect, header + ARGUMENTS) == Reply("", "", [OSLO], "tool_calls")


def calling(name, arguments, text=""):
    return Reply("", text, [(name, arguments)], "tool_calls")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{THOUGHT * 2}{FINAL} Yes.\n<|return|>", Reply("Hm.\nHm.", " Yes.\n")),
        (f"<|channel|>commentary<|message|>So:{NEXT}{CALL}", calling(*OSLO, "So:")),
        (f"<|channel|>commentary<|message|>So:{NEXT}{FINAL}No<|return|>", Reply("", "So:\nNo")),
        ("<|channel|>final <|constrain|>json<|message|>{}<|return|>", Reply("", "{}")),
        (" to=functions.clock<|channel|>commentary<|message|><|call|>", calling("clock", {})),
        (" to=python<|channel|>analysis<|message|>f(1)<|call|>", calling("python", "f(1)")),
        (CALL.replace('"Oslo"', "4471"), calling("weather", {"city": "4471"})),
        (CALL.replace("Oslo", "<|end|>"), calling("weather", {"city": "<|end|>"})),
        (CALL.replace("<|call|>", NEXT) + CALL, Reply("", "", [OSLO] * 2, "tool_calls")),
        (CALL.partition("slo")[0], Reply("", "", [("weather", '{"city":"O')], "length")),
        (f"{THOUGHT}<|channel|>fin", Reply("Hm.", "", [], "length")),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}No<|return|>", Reply("Hm.", "No")),
        (f"<|channel|>analysis Hm.{NEXT}<|channel|>final No<|return|>", Reply("Hm.", "No")),
        (f"<|start|>functions.f to=assistant<|message|>1{NEXT}{FINAL}<|return|>", Reply("1")),
        ("No header", Reply("", "No header", [], "length")),
        ("to=" + "o" * 600, Reply("", "to=" + "o" * 600, [], "length")),
    ],
)
def test_known_replies(dialect, reply, expected):
    assert read(dialect, reply) == expected


def test_tags_that_the_model_only_spells_are_text(dialect):
    quoted = NEXT + CALL
    reply = read(
        dialect,
        "<|channel|>analysis<|message|>",
        quoted.encode(),
        NEXT + FINAL,
        quoted.encode(),
        "<|return|>",
    )
    assert reply == Reply(quoted, quoted)


def test_any_split_of_a_damaged_reply_gives_the_same_result(dialect):
    scraps = [THOUGHT, FINAL, NEXT, *HEADERS, "<|start|>", "<|end|>", "<|channel|>", b"<|end|>"]
    scraps += ["<|message|>", '<|message|>{"city":"é"}', "analysis", "to=", *'{}" \n<']
    rng = random.Random(0)
    replies = [
        read(dialect, *rng.choices(scraps, k=rng.randint(1, 9)), rng.choice(["<|call|>", "."]))
        for _ in range(150)
    ]
    assert all(sum(bool(each[field]) for each in replies) > 15 for field in range(3))


def test_stop_strings_apply_only_to_what_is_shown(dialect):
    reply = f"{THOUGHT}<|channel|>commentary<|message|>So, O{NEXT}{CALL}"
    assert read(dialect, reply, stop=("Hm", "comm", "Oslo")).calls == [OSLO]
    assert read(dialect, reply, stop=("Oslo",)).text == "So, O"
    assert read(dialect, reply, stop=(",",)) == Reply("Hm.", "So")


def test_without_a_tool_to_call_a_call_is_text(dialect):
    assert read(dialect, CALL, tool_choice="none") == Reply("", '{"city":"Oslo"}')
    two = CALL.replace("<|call|>", NEXT) + CALL
    assert read(dialect, two, parallel_tool_calls=False).calls == [OSLO]


def test_reasoning_is_turned_off_by_an_empty_message(dialect):
    encoded = encode(dialect.encoder, [USER], reasoning_effort="high", enable_thinking=False)
    text = dialect.encoder.vocabulary.decode(encoded.ids)
    assert ("Reasoning: low" in text, encoded.thinking) == (True, Thinking.NO)
    assert text.endswith(f"Rain?{NEXT}<|channel|>analysis<|message|>{NEXT}")
    assert encode(dialect.encoder, [USER]).thinking is Thinking.MAY_BEGIN
    for values in ({"reasoning_effort": "hard"}, {"builtin_tools": ["python"]}):
        with pytest.raises(InvalidRequestError, match=min(values)):
            encode(dialect.encoder, [USER], chat_template_kwargs=values)


def test_a_message_is_continued_on_the_final_channel(dialect):
    fields = {"messages": [USER, said("assistant", "It")], "continue_final_message": True}
    assert text_of(dialect.encoder, **fields).endswith(f"Rain?{NEXT}{FINAL}It")
    assert read(dialect, " to=rains<|return|>", **fields) == Reply("", " to=rains")
    assert dialect.accepts(dialect.ids("s<|return|>"), Constraint("f", regex="s"), **fields)
    assert dialect.accepts(dialect.ids(NEXT + CALL), tools=TOOLS, tool_choice="required", **fields)


def test_grammars(dialect):
    def accepts(text, constraint=None, **fields):
        request = {"messages": [USER], "tools": TOOLS} | fields
        return dialect.accepts(dialect.ids(text), constraint, **request)

    answer, preamble = f"{FINAL}Yes<|return|>", f"<|channel|>commentary<|message|>So:{NEXT}"
    strict = {"tools": [{"type": "function", "function": WEATHER | {"strict": True}}]}
    named = {"tool_choice": {"type": "function", "function": {"name": "clock"}}}
    for header in HEADERS:
        assert accepts(THOUGHT + header + ARGUMENTS, tool_choice="required")
        assert accepts(header + ARGUMENTS, **strict)
        assert not accepts(header + ARGUMENTS.replace("city", "town"), **strict)
        assert not accepts(header + ARGUMENTS, **named)
        assert not accepts(header + ARGUMENTS, tool_choice="none")
    assert accepts(" to=functions.clock<|channel|>commentary<|message|>{}<|call|>", **named)
    assert not accepts(THOUGHT + answer, tool_choice="required")
    assert accepts(THOUGHT + answer, tool_choice="none")
    assert accepts(THOUGHT + answer, **strict)
    assert accepts(THOUGHT + preamble + CALL, **strict)
    assert not accepts(THOUGHT + CALL, reasoning_effort="none", **strict)
    assert accepts(f"<|start|>assistant{CALL}", add_generation_prompt=False, **strict)
    schema = Constraint("f", schema=WEATHER["parameters"])
    as_json = '<|channel|>final <|constrain|>json<|message|>{"city":"a"}<|return|>'
    verdicts = [accepts(THOUGHT + each, schema) for each in (as_json, CALL, answer, preamble)]
    assert verdicts == [True, True, False, False]
