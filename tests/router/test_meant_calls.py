"""What the model meant as a call is one, and what it only drafted or mentioned is none."""

import json

import pytest

from moesaic.router.request.prompts import PromptEncoder
from moesaic.text.calls.reasoning import Thinking
from moesaic.text.chats import Chat, Message, Tool, ToolCall
from moesaic.text.dialects.choosing import choose_format
from tests.support.real_shapes import shared_file
from tests.support.replies import BLOCK_FORMATS, FORMATS, chat_with, decoded, parse
from tests.support.router_stack import MODEL
from tests.support.tool_chats import TEMPLATE, TOOLS, WEATHER, save_tagged_tokenizer

OSLO, CLOCK = ("weather", {"city": "Oslo"}), ("clock", {})
TAGGED = "hermes", "qwen3_coder"
every_format = pytest.mark.parametrize("name", FORMATS)


def written(name, *calls):
    tool_format = choose_format(name, "")
    opener = tool_format.openers[0] * (not tool_format.needs_opener)
    return opener + tool_format.write([ToolCall("", *each) for each in calls])


def bare(name, *calls):
    return written(name, *calls).removeprefix(choose_format(name, "").openers[0]).lstrip()


def read(text, name, **options):
    reasoning, answer, calls, reason = parse(text, name, 3, **options)
    return reasoning, answer, decoded(calls), reason


def thought(text, name, **options):
    return read(text, name, thinking=Thinking.BEGUN, **options)


@every_format
def test_calls_end_reasoning_that_was_never_closed(name):
    both, made = written(name, OSLO, CLOCK), ("I need it.", "", [OSLO, CLOCK], "tool_calls")
    assert thought(f"I need it.{both}", name) == made
    assert read(f"<think>\nI need it.\n\n{both}\n", name) == made
    assert thought(f"I need it.{both}\n</think>\n\n", name) == made
    assert thought(f"Hm{both}\nWait.", name) == ("Hm", "Wait.", [OSLO, CLOCK], "tool_calls")
    assert thought(f"Hm{both}", name, parallel=False) == ("Hm", "", [OSLO], "tool_calls")


@every_format
def test_a_draft_stays_in_the_reasoning(name):
    draft, real = f"Maybe {written(name, CLOCK)}", written(name, OSLO)
    assert thought(f"{draft}</think>No.", name) == (draft, "No.", [], "stop")
    assert thought(f"{draft} No.</think>", name) == (f"{draft} No.", "", [], "stop")
    assert thought(f"{draft}</think>{real}", name) == (draft, "", [OSLO], "tool_calls")
    assert thought(f"{draft} Or", name, ends=False) == (f"{draft} Or", "", [], "length")
    assert thought(draft, name, mode="none") == (draft, "", [], "stop")
    long = draft + " No." * 130
    assert thought(long + real, name) == (long, "", [OSLO], "tool_calls")
    for other in (written(name, ("example", {})), real.partition("slo")[0]):
        assert thought(other, name) == (other, "", [], "stop")


@every_format
def test_a_tag_that_is_only_named_stays_text(name):
    tool_format, real = choose_format(name, ""), written(name, OSLO)
    for tag in (tool_format.openers[0], tool_format.bare_opener, tool_format.closer):
        text = f"I write {tag} first."
        assert thought(text, name) == (text, "", [], "stop")
        assert thought(text + real, name) == (text, "", [OSLO], "tool_calls")
        if tool_format.needs_opener or tag not in tool_format.openers:
            assert read(text + real, name) == ("", text, [OSLO], "tool_calls")


@pytest.mark.parametrize("name", [*TAGGED, *BLOCK_FORMATS])
def test_the_texts_around_a_call_stay_apart(name):
    for call in (written(name, OSLO, CLOCK), bare(name, OSLO, CLOCK)):
        assert read(f"I look\n{call}\nDone.", name)[1] == "I look\nDone."


@pytest.mark.parametrize("name", [each for each in FORMATS if choose_format(each, "").bare_opener])
def test_a_call_without_its_opener(name):
    call = bare(name, OSLO, CLOCK)
    assert thought(f"I need it.\n{call}", name) == ("I need it.", "", [OSLO, CLOCK], "tool_calls")
    assert read(call, name) == ("", "", [OSLO, CLOCK], "tool_calls")
    assert read(f"So:\n\n{call}\n", name) == ("", "So:", [OSLO, CLOCK], "tool_calls")
    assert read(f"So:\n{call}", name, parallel=False) == ("", "So:", [OSLO], "tool_calls")
    for text in (f"So:\n{bare(name, ('other', {}))}", f"```\n{bare(name, OSLO)}\n```"):
        assert read(text, name) == ("", text, [], "stop")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '{"name": "clock", "arguments": {}}'),
        ("granite", '[{"name": "clock", "arguments": {}}] would do.'),
        ("granite", '[{"name": "clock", "price": 3}]'),
        ("llama3_json", 'Such as {"name": "clock", "parameters": {}}'),
        ("qwen3_coder", "Write <function=clock></function> to call it."),
        ("qwen3_coder", "A call begins <tool_call><function=clock> and so on."),
    ],
)
def test_an_example_is_no_call(name, text):
    assert read(text, name) == ("", text, [], "stop")


@pytest.mark.parametrize("name", [*TAGGED, *BLOCK_FORMATS, "gemma4"])
def test_doubled_and_missing_tags(name):
    tool_format, good = choose_format(name, ""), written(name, OSLO, CLOCK)
    opener, closer = tool_format.openers[0], tool_format.closer
    damaged = [good.replace(tag, f"{tag}\n{tag}") for tag in (opener, closer)]
    damaged += [good.replace(closer, ""), good.replace(f"{closer}\n{opener}", "")]
    if name in BLOCK_FORMATS:
        first, last = tool_format.call_opener, tool_format.call_closer
        damaged += [good.replace(last, ""), good.replace(last, last * 2)]
        damaged += [good.replace(first, first * 2), written(name, OSLO) + written(name, CLOCK)]
    for text in damaged:
        assert read(text, name) == ("", "", [OSLO, CLOCK], "tool_calls"), text
        assert read(f"{text}\nDone.", name)[1:3] == ("Done.", [OSLO, CLOCK]), text


DAYS = "<parameter=days>\n2\n</parameter>\n"
END = "</function>\n</tool_call>"
JSON = '{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(
            ("qwen3_coder", f"<tool_call>\n<function=weather>\n{rest}")
            for rest in (
                f"<parameter=city>\nOslo\n{DAYS}{END}",
                f"<parameter=city>Oslo</parameter>\n  <parameter=days>2</parameter> {END}",
                f"<parameter=city>\nOslo\n</parameter/>\n{DAYS}{END}",
                f"<parameter=city>\nOslo\n</parameter\n{DAYS}{END}",
                f"<parameter=city>\nOslo\n</parameter>\n</parameter>\n{DAYS}</function>\n{END}",
                f'<parameter="city"\nOslo\n</parameter>\n{DAYS}</tool_call>',
                f"{DAYS}<parameter=city>\nOslo\n</function>",
                f"{DAYS}<parameter=city>\nOslo\n</tool_call>",
                f"{DAYS}<parameter=city>\nOslo\n</parameter>",
                f'{{"city": "Oslo", "days": 2}}\n{END}',
            )
        ),
        ("qwen3_coder", f"<tool_call>\n{JSON}\n</tool_call>"),
        ("hermes", f"<tool_call>\n{{{JSON}}}\n</tool_call>"),
        ("hermes", f"<tool_call>\n[{JSON}]\n</tool_call>"),
        ("hermes", f"<tool_call>\n{JSON[:-2]}\n</tool_call>"),
        ("hermes", f"<tool_call>\n{JSON[:-2]},}}}}\n</tool_call>"),
        (
            "deepseek_v32",
            written("deepseek_v32", ("weather", json.loads(JSON)["arguments"])).replace(
                "</\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}parameter>", ""
            ),
        ),
    ],
)
def test_slips_within_a_call(name, text):
    assert read(text, name) == ("", "", [("weather", {"city": "Oslo", "days": 2})], "tool_calls")


@pytest.mark.parametrize(
    "value", ["<a>\n</parameters>", "a\n<parameter=b>\nc", "a\n</function>\nb", "\n</tool_call>\nb"]
)
def test_a_value_may_hold_tags(value):
    call = "weather", {"city": value}
    assert read(written("qwen3_coder", call), "qwen3_coder")[2] == [call]


def test_doubled_and_indented_tags_of_reasoning():
    assert thought("<think>\na\n</think>\n</think>\n\nb", "hermes")[:2] == ("a", "b")
    assert read("\n<think><think>a</think>b", "hermes")[:2] == ("a", "b")
    assert read("\n b <think>", "hermes")[:2] == ("", "\n b <think>")


@pytest.mark.parametrize("name", [*TAGGED, *BLOCK_FORMATS])
def test_a_strict_tool_cannot_be_called_wrongly_without_the_opener(accepts, name):
    strict = chat_with(strict=True)
    assert not accepts("So:\n" + bare(name, ("weather", {})), name, strict)
    assert accepts("So:\n" + bare(name, OSLO), name, strict) == (name == "qwen3_coder")


def continued(text):
    messages = Message("user", "<think>"), Message("assistant", text)
    return Chat(messages, {}, (Tool(**WEATHER),), ending="open")


@pytest.mark.parametrize("template", [None, "qwen3", "qwen3_5_think", "qwen3_5_nothink"])
def test_a_continued_message_may_leave_its_reasoning_open(tmp_path, template):
    source = shared_file(f"chat-templates/{template}.jinja").read_text() if template else TEMPLATE
    save_tagged_tokenizer(tmp_path, source)
    encoder = PromptEncoder.load(tmp_path)
    for text in ("<think>", "<think>\nFirst, <end>" + " more" * 50, "Well. <think>Hm\n"):
        assert encoder.encode(continued(text)).thinking is Thinking.BEGUN
    for text in ("It is", "<think>a</think>\n\nIt is", "The tag `<think>` is"):
        assert encoder.encode(continued(text)).thinking is Thinking.NO


def test_a_template_may_open_the_reasoning_of_a_continued_message(tmp_path):
    template = "{% for m in messages %}<think>\n{{ m.content }}<end>{% endfor %}{# </think> #}"
    save_tagged_tokenizer(tmp_path, template)
    encoder = PromptEncoder.load(tmp_path)
    assert encoder.encode(continued("Hm")).thinking is Thinking.BEGUN
    assert encoder.encode(continued("Hm</think>So")).thinking is Thinking.NO


@every_format
def test_a_continued_message_may_leave_a_call_open(name):
    whole, opener = written(name, OSLO), choose_format(name, "").openers[0]
    for cut in (len(opener), whole.index("slo")):
        options = {"chat": continued("So:" + whole[:cut]), "thinking": Thinking.NO}
        assert read(whole[cut:], name, **options) == ("", "", [OSLO], "tool_calls")
    for begun in (whole, f"The {opener} tag"):
        options = {"chat": continued(begun), "thinking": Thinking.NO}
        assert read(" is it.", name, **options) == ("", " is it.", [], "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_package_gets_the_call_of_continued_reasoning(model, stream):
    model.say(f"\nI need it.{written('hermes', OSLO)}<end>")
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>Hm."}]
    options = {"model": MODEL, "messages": messages, "tools": TOOLS}
    options["extra_body"] = {"continue_final_message": True}
    if stream:
        with model.stack.openai.chat.completions.stream(**options) as events:
            [choice] = events.get_final_completion().choices
    else:
        [choice] = model.stack.openai.chat.completions.create(**options).choices
    assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", "\nI need it.")
    assert [call.function.arguments for call in choice.message.tool_calls] == ['{"city": "Oslo"}']
