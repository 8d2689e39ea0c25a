# ruff: noqa: RUF001
"""Chats with DeepSeek's models: the published templates, and V3.2 and V4, which have none."""

import hashlib
import json
import random

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from moesaic.core.errors import InvalidRequestError
from moesaic.router.api.openai.chats import ChatPrompt
from moesaic.router.request.prompts import PromptEncoder
from moesaic.text.calls.reply_parser import Thinking
from tests.support.dialects import OUR_V4
from tests.support.real_shapes import shared_file
from tests.support.router_stack import RouterStack
from tests.support.tool_chats import (
    DEEPSEEK_TAGS,
    TOOLS,
    Talking,
    call,
    encode,
    said,
    save_deepseek_tokenizer,
    text_of,
)
from tests.support.toy_tokenizer import START, chat_ids, save_toy_tokenizer

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
KOELN = {"city": "Köln", "days": 2}
DSML_CALLS = (
    '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="weather">\n'
    '<｜DSML｜parameter name="city" string="true">Köln</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="clock">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>'
)
DSML_RESULTS = (
    "\n\n<function_results>\n<result>Wet.</result>\n<result>Noon.</result>\n</function_results>\n\n"
)
# Like V3.1's, it lists no tools, joins arguments as text and reads `thinking`.
LIKE_V31 = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls %}"
    "{{ '<｜tool▁calls▁begin｜>' if loop.first }}<｜tool▁call▁begin｜>"
    "{{ call.function.name + '<｜tool▁sep｜>' + call.function.arguments }}<｜tool▁call▁end｜>"
    "{{ '<｜tool▁calls▁end｜>' if loop.last }}{% endfor %}{% endfor %}"
    "{{ '<think>' if thinking else '</think>' }}"
)


SYSTEM, USER = said("system", "Be brief."), said("user", "Rain?")
CALLING = said(
    "assistant", None, reasoning="Hm.", tool_calls=[call("weather", KOELN), call("clock", {})]
)
ROUND = [CALLING, said("tool", "Wet."), said("tool", "Noon.")]


def load(folder, template=None):
    save_deepseek_tokenizer(folder, template)
    return PromptEncoder.load(folder)


def published(name):
    return shared_file(f"chat-templates/{name}.jinja").read_text()


@pytest.fixture(scope="module")
def v32(tmp_path_factory):
    return load(tmp_path_factory.mktemp("v32"))


@pytest.mark.parametrize(
    ("name", "kind", "rounds", "thinking"),
    [
        pytest.param("deepseekv3", "DeepSeekV3", 1, Thinking.BEGUN, id="R1"),
        pytest.param("deepseekv3_v2", "DeepSeekV3", 2, Thinking.MAY_BEGIN, id="R1-0528"),
        pytest.param("deepseekv3_v3", "DeepSeekV3", 1, Thinking.NO, id="V3"),
        pytest.param("deepseekv3_v4", "DeepSeekV3", 2, Thinking.NO, id="V3-0324"),
        pytest.param("deepseekv3_v5", "DeepSeekV31", 2, Thinking.BEGUN, id="V3.1"),
        pytest.param("deepseekv3_v6", "DeepSeekV31", 2, Thinking.BEGUN, id="V3.2-Exp"),
    ],
)
def test_the_published_templates(tmp_path, name, kind, rounds, thinking):
    """`rounds` is how many rounds of calls the template can render by itself."""
    tokenizer = save_deepseek_tokenizer(tmp_path, published(name))
    encoder = PromptEncoder.load(tmp_path)
    # apply_chat_template drops a content of None, which the first V3 needs beside calls.
    reference = _compile_jinja_template(published(name))
    calling = CALLING | {"content": None if rounds == 1 else "So:"}
    history = [SYSTEM, USER, *[calling, *ROUND[1:]] * rounds, said("assistant", "Yes."), USER]
    expected = reference.render(
        messages=history, add_generation_prompt=True, thinking=True, bos_token=BOS
    )
    encoded = encode(encoder, history, reasoning_effort="high")
    assert (list(encoded.ids), encoded.thinking) == (tokenizer.encode(expected).ids, thinking)
    assert type(encoder.tool_format).__name__ == kind
    calls = ChatPrompt.read({"messages": [CALLING]}).chat().messages[0].tool_calls
    text = text_of(encoder, [USER, *ROUND * 3], tools=TOOLS)
    assert text.count(encoder.tool_format.write(calls) + EOS) == 3
    assert "The weather in a city." in text.partition("<｜User｜>")[0]


def test_v31_gets_its_tools_as_its_model_card_says(tmp_path):
    encoder = load(tmp_path, LIKE_V31)
    system, _, rest = text_of(encoder, [SYSTEM, USER, *ROUND], tools=TOOLS[1:]).partition("[user]")
    assert system.startswith(
        "[system]Be brief.\n\n## Tools\nYou have access to the following tools:\n\n"
        "### clock\nDescription: \n\nParameters: {}\n\nIMPORTANT: ALWAYS adhere"
    )
    assert '<｜tool▁sep｜>{"city": "Köln", "days": 2}<｜tool▁call▁end｜>' in rest
    assert rest.endswith("<｜tool▁calls▁end｜>[tool]Wet.[tool]Noon.</think>")
    assert encode(encoder, [USER], reasoning_effort="low").thinking is Thinking.BEGUN


def test_v32s_words_about_tools_stay_those_of_the_published_example(v32):
    """The next test compares them with it, where it is at hand."""
    text = text_of(v32, [SYSTEM, USER], tools=[{"type": "function", "function": {"name": "clock"}}])
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "130118f4e81c69f2"


def test_v32_gives_the_published_example(v32):
    example = json.loads(shared_file("deepseek-v3.2/test_input.json").read_text())
    expected = shared_file("deepseek-v3.2/test_output.txt").read_text().rstrip("\n")
    fields = {"reasoning_effort": "high", "add_generation_prompt": False}
    assert text_of(v32, **example, **fields) == expected


@pytest.mark.parametrize("asked", [False, True])
def test_a_plain_text_begins_as_tokenizer_config_says(tmp_path, asked):
    encoder = PromptEncoder.load(
        save_toy_tokenizer(tmp_path, bos_token="<start>", add_bos_token=asked)
    )
    assert encoder.encode("Hi").ids == (*[START] * asked, *b"Hi")
    assert encoder.encode("Hi", add_special_tokens=False).ids == tuple(b"Hi")
    assert list(encode(encoder, [USER]).ids) == chat_ids("user:Rain?")


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "low"}, True),
        ({"chat_template_kwargs": {"thinking": True}}, True),
        ({"chat_template_kwargs": {"thinking": False}, "reasoning_effort": "low"}, False),
    ],
)
def test_v32_keeps_reasoning_only_since_the_last_user_message(v32, fields, thinks):
    history = [SYSTEM, USER, *ROUND, said("assistant", "Yes.", reasoning="So."), USER, *ROUND]
    asked, answered = "<｜User｜>Rain?<｜Assistant｜>", DSML_CALLS + EOS + DSML_RESULTS
    earlier = f"{BOS}Be brief.{asked}</think>{answered}</think>Yes.{EOS}{asked}"
    last = f"<think>Hm.</think>{answered}<think>" if thinks else f"</think>{answered}</think>"
    assert text_of(v32, history, **fields) == earlier + last
    assert encode(v32, history, **fields).thinking is (Thinking.BEGUN if thinks else Thinking.NO)


def test_how_a_chat_with_v32_may_end(v32):
    asked, begun = f"{BOS}<｜User｜>Rain?", [USER, said("assistant", "It is")]
    assert text_of(v32, [USER], add_generation_prompt=False) == asked
    assert (
        text_of(v32, begun, continue_final_message=True) == f"{asked}<｜Assistant｜></think>It is"
    )
    assert text_of(v32, begun).endswith(f"It is{EOS}<｜Assistant｜></think>")
    assert text_of(v32, [SYSTEM, SYSTEM]) == f"{BOS}Be brief.\n\nBe brief.<｜Assistant｜></think>"
    assert text_of(v32, [USER, SYSTEM]) == text_of(v32, [USER, said("user", "Be brief.")])


@pytest.mark.parametrize(
    ("messages", "values", "reason"),
    [
        ([ROUND[1]], {}, "1 results follow 0 calls"),
        ([USER, *ROUND[:2]], {}, "1 results follow 2 calls"),
        ([USER, *ROUND, ROUND[1]], {}, "3 results follow 2 calls"),
        ([USER, CALLING, USER, *ROUND[1:]], {}, "2 results follow 0 calls"),
        ([USER], {"thinking": "false"}, "thinking must be true or false"),
    ],
)
def test_v32_refuses_what_it_cannot_encode(v32, messages, values, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        encode(v32, messages, chat_template_kwargs=values)


def test_any_other_template_comes_before_ours(tmp_path):
    assert text_of(load(tmp_path, "{{ 'its own' }}"), [USER]) == "its own"
    save_deepseek_tokenizer(tmp_path)
    assert text_of(PromptEncoder.load(tmp_path, None, "{{ 'given' }}"), [USER]) == "given"
    (tmp_path / "config.json").write_text('{"architectures": ["DeepseekV3ForCausalLM"]}')
    with pytest.raises(InvalidRequestError, match="no chat template"):
        encode(PromptEncoder.load(tmp_path), [USER])


def test_another_dialect_of_dsml_is_not_taken_for_a_known_one(tmp_path):
    with pytest.raises(InvalidRequestError, match="--tool-call-parser"):
        encode(load(tmp_path, "{{ tools }}<｜DSML｜ calls>"), [USER], tools=TOOLS)


@pytest.mark.parametrize("model", ["V4", "V3.2", "V3.1", "R1"])
def test_no_field_can_carry_a_control_token(tmp_path, model):
    known = {"V4": OUR_V4, "V3.1": LIKE_V31}
    encoder = load(tmp_path, published("deepseekv3") if model == "R1" else known.get(model))

    def encoded(text, tags):
        """The application and the model may write the tags of reasoning, and others may not."""
        both = text + tags
        calls = [call(both, {both: both, "list": [{both: both}]})]
        calling = said("assistant", text, reasoning=text, tool_calls=calls)
        messages = [said("system", text), said("user", both), calling, said("tool", both)]
        tool = {"function": {"name": "f", "description": text, "parameters": {text: text}}}
        return encode(encoder, messages, tools=[tool], reasoning_effort="high").ids

    controls = BOS + EOS + "".join(tag for tag in DEEPSEEK_TAGS if "think" not in tag)
    typed, plain = encoded(controls, "<think></think>"), encoded("TEXT", "TAGS")
    assert [id_ for id_ in typed if id_ > 255] == [id_ for id_ in plain if id_ > 255]
    expected = encoder.vocabulary.decode(plain).replace("TEXT", controls)
    assert encoder.vocabulary.decode(typed) == expected.replace("TAGS", "<think></think>")


@pytest.mark.parametrize("token", ["｜DSML｜", "<｜User｜>"])
def test_two_messages_cannot_join_into_a_token(v32, token):
    for cut in range(1, len(token)):
        halves = [said("system", "a < " + token[:cut]), said("assistant", token[cut:])]
        assert token in text_of(v32, halves)
        assert v32.tag_ids[token] not in encode(v32, halves).ids


@pytest.mark.parametrize("special_tags", [False, True])
def test_v32_thinks_and_calls_through_the_api(tmp_path, special_tags):
    tokenizer = save_deepseek_tokenizer(tmp_path, special_tags=special_tags)
    with RouterStack(tmp_path) as stack:
        model = Talking(stack, tokenizer)
        model.say(f"Hm.</think>So:{DSML_CALLS}{EOS}")
        [choice] = stack.chat(
            messages=[USER], tools=TOOLS, reasoning_effort="high", max_tokens=999
        ).choices
        message = choice.message
        assert (message.reasoning, message.content) == ("Hm.", "So:")
        calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]
        assert (calls, choice.finish_reason) == ([("weather", KOELN), ("clock", {})], "tool_calls")
        first = model.prompt
        assert first.startswith(f"{BOS}\n\n## Tools\n\n")

        model.say(EOS)
        history = [USER, message.model_dump(exclude_none=True), *ROUND[1:]]
        stack.chat(messages=history, tools=TOOLS, reasoning_effort="high")
        assert model.prompt == f"{first}Hm.</think>So:{DSML_CALLS}{EOS}{DSML_RESULTS}<think>"


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return load(tmp_path_factory.mktemp("v4"), OUR_V4)


def test_v4s_prompts_are_those_of_an_independent_template(v4):
    """llama.cpp's. Without tools it keeps reasoning beside results, which DeepSeek's code drops."""
    reference, rng = _compile_jinja_template(published("deepseek_v4_flash_0731")), random.Random(0)
    calls = [
        {"id": "a", "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in [("weather", KOELN | {"at": [{"x": None}]}), ("clock", {})]
    ]
    for _ in range(60):
        tools = rng.choice([TOOLS, None])
        turns = [[USER], [USER], [said("assistant", "Yes.", reasoning_content="So.")]]
        calling = said("assistant", rng.choice(["", "So:"]), reasoning_content="Hm.")
        turns += [[calling | {"tool_calls": calls}, *ROUND[1:]]] * bool(tools)
        chat = [SYSTEM, *(each for _ in range(rng.randint(1, 6)) for each in rng.choice(turns))]
        values = {"thinking": rng.random() < 0.7, "drop_thinking": rng.random() < 0.7}
        values["reasoning_effort"] = rng.choice(["low", "high", "max"])
        expected = reference.render(
            messages=chat, tools=tools, add_generation_prompt=True, bos_token=BOS, **values
        )
        assert text_of(v4, chat, tools=tools, chat_template_kwargs=values) == expected


@pytest.mark.parametrize(
    ("fields", "opening", "thinks"),
    [
        ({}, "Be brief.", False),
        ({"reasoning_effort": "none"}, "Be brief.", False),
        ({"reasoning_effort": "minimal"}, "Be brief.", True),
        ({"chat_template_kwargs": {"thinking": True}}, "Be brief.", True),
        ({"enable_thinking": True}, "Be brief.", True),
        ({"reasoning_effort": "high"}, "Reasoning Effort: Absolute maximum", True),
        ({"reasoning_effort": "xhigh"}, "Reasoning Effort: Beyond maximum", True),
        ({"reasoning_effort": "max", "chat_template_kwargs": {"thinking": False}}, "Be", False),
    ],
)
def test_v4s_modes_and_efforts(v4, fields, opening, thinks):
    assert text_of(v4, [SYSTEM, USER], **fields).startswith(BOS + opening)
    assert encode(v4, [USER], **fields).thinking is (Thinking.BEGUN if thinks else Thinking.NO)


@pytest.mark.parametrize(
    ("keys", "openings"),
    [
        ({}, ["Be brief.", "Be brief.", "Absolute maximum"]),
        ({"dspark_block_size": 5}, ["Be brief.", "Absolute maximum", "Beyond maximum"]),
    ],
    ids=["first", "0731"],
)
def test_each_release_of_v4_gets_its_own_efforts(tmp_path, keys, openings):
    save_deepseek_tokenizer(tmp_path)
    config = {"architectures": ["DeepseekV4ForCausalLM"], **keys}
    (tmp_path / "config.json").write_text(json.dumps(config))
    encoder = PromptEncoder.load(tmp_path)
    for effort, opening in zip(("low", "high", "max"), openings, strict=True):
        text = text_of(encoder, [SYSTEM, USER], reasoning_effort=effort)
        assert text.replace("Reasoning Effort: ", "").startswith(BOS + opening)
        assert text.endswith("<think>")


def test_v4_gets_results_in_the_users_turn_in_the_order_of_the_calls(v4):
    calls = [each | {"id": id_} for each, id_ in zip(CALLING["tool_calls"], "xy", strict=True)]
    results = [said("tool", "Noon.", tool_call_id="y"), said("tool", "Wet.", tool_call_id="x")]
    chat = [USER, CALLING | {"tool_calls": calls}, *results, SYSTEM]
    assert text_of(v4, chat, tools=TOOLS, reasoning_effort="low").partition("Rain?")[2] == (
        f"<｜Assistant｜><think>Hm.</think>{DSML_CALLS.replace('function_', 'tool_')}{EOS}"
        "<｜User｜><tool_result>Wet.</tool_result>\n\n<tool_result>Noon.</tool_result>"
        "\n\nBe brief.<｜Assistant｜><think>"
    )
    assert "Hm." not in text_of(v4, chat, reasoning_effort="low")
    begun = text_of(v4, [USER, said("assistant", "It is")], continue_final_message=True)
    assert begun == f"{BOS}<｜User｜>Rain?<｜Assistant｜></think>It is"


@pytest.mark.parametrize("name", ["thinking", "drop_thinking", "reasoning_effort"])
def test_v4_refuses_a_value_that_it_does_not_know(v4, name):
    with pytest.raises(InvalidRequestError, match=f"{name} must be"):
        encode(v4, [USER], chat_template_kwargs={name: "false"})
