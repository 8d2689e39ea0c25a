# ruff: noqa: RUF001
"""The later dialects through each API's real client, and on a shard that fails."""

import json
import re

import anthropic
import pytest

from moesaic.client import Client, messages
from moesaic.engine.loop import EngineLoop
from moesaic.text.tokenizer import read_tokenizer
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.dialects import LIKE_OPENAIS, OUR_V4, save_dialect
from tests.support.engines import tiny_engine
from tests.support.router_stack import MODEL, PATIENCE_S, RouterStack, eventually
from tests.support.tool_chats import TOOLS, WEATHER, Talking, said

USER, KOELN = said("user", "Rain?"), {"city": "Köln"}
NEXT = "<|end|><|start|>assistant"
# A turn with reasoning, text and a call, and then one that answers.
TURNS = {
    "gptoss": (
        f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>So:{NEXT}"
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Köln"}'
        "<|call|>",
        "<|channel|>final<|message|>Yes.<|return|>",
    ),
    "gemma4_v10": (
        '<|channel>thought\nHm.\n<channel|>So:<|tool_call>call:weather{city:<|"|>Köln<|"|>}'
        "<tool_call|><|tool_response>",
        "<channel|>Yes.<turn|>",
    ),
    "glm5_3": (
        "Hm.</think>So:<tool_call>weather<arg_key>city</arg_key><arg_value>Köln</arg_value>"
        "</tool_call><|observation|>",
        "</think>Yes.<|user|>",
    ),
    "deepseek_v4": (
        'Hm.</think>So:\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n'
        '<｜DSML｜parameter name="city" string="true">Köln</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls><｜end▁of▁sentence｜>",
        "</think>Yes.<｜end▁of▁sentence｜>",
    ),
    "minimax_m2": (
        'Hm.\n</think>\n\nSo:\n<minimax:tool_call>\n<invoke name="weather">\n'
        '<parameter name="city">Köln</parameter>\n</invoke>\n</minimax:tool_call>[e~[',
        "</think>\n\nYes.[e~[",
    ),
    "mistral_medium_3_5_v2": (
        '[THINK]Hm.[/THINK]So:[TOOL_CALLS]weather[ARGS]{"city": "Köln"}</s>',
        "Yes.</s>",
    ),
}
only_harmony = pytest.mark.parametrize("model", ["gptoss"], indirect=True)


def saved(folder, name):
    return save_dialect(folder, name, {"gptoss": LIKE_OPENAIS, "deepseek_v4": OUR_V4}.get(name))


@pytest.fixture(scope="module", params=TURNS)
def model(request, tmp_path_factory):
    folder = saved(tmp_path_factory.mktemp("model"), request.param)
    with RouterStack(folder) as stack:
        model = Talking(stack, read_tokenizer(folder).tokenizer)
        model.name, (model.calling, model.answering) = request.param, TURNS[request.param]
        options = {"api_key": "none", "max_retries": 0, "timeout": PATIENCE_S}
        with anthropic.Anthropic(base_url=stack.url, **options) as model.anthropic:
            yield model


def assert_the_round_is_in_the_prompt(model, first):
    if model.name == "gptoss":  # whose prompts have a call's recipient before its channel
        assert model.prompt == (
            f"{first}{model.calling.partition('<|channel|>commentary to')[0]} to=functions.weather"
            '<|channel|>commentary json<|message|>{"city": "Köln"}<|call|>'
            f"<|start|>functions.weather to=assistant<|channel|>commentary<|message|>Wet.{NEXT}"
        )
    else:  # so the prefix cache holds all that the model wrote
        assert model.prompt.startswith(first + model.calling)
        assert "Wet." in model.prompt


def test_chat_completions(model):
    fields = {"model": MODEL, "tools": TOOLS, "reasoning_effort": "high"}
    model.say(model.calling)
    with model.stack.openai.chat.completions.stream(
        messages=[USER],
        **fields | {"tools": [{"type": "function", "function": WEATHER | {"strict": True}}]},
    ) as stream:
        [choice] = stream.get_final_completion().choices
    assert model.shard.submitted[-1].grammar
    assert choice.message.tool_calls[0].function.parsed_arguments == KOELN

    model.say(model.calling)
    reply = model.stack.chat(messages=[USER], **fields)
    [choice], first = reply.choices, model.prompt
    message, [made] = choice.message, choice.message.tool_calls
    assert (message.reasoning, message.content, choice.finish_reason) == (
        "Hm.",
        "So:",
        "tool_calls",
    )
    assert (made.function.name, json.loads(made.function.arguments)) == ("weather", KOELN)
    assert 4 <= reply.usage.completion_tokens_details.reasoning_tokens <= 13

    model.say(model.answering)
    result = said("tool", [{"type": "text", "text": "Wet."}], tool_call_id=made.id)
    [choice] = model.stack.chat(messages=[USER, message.model_dump(), result], **fields).choices
    assert (choice.message.content, choice.finish_reason) == ("Yes.", "stop")
    assert_the_round_is_in_the_prompt(model, first)


def test_responses(model):
    responses = model.stack.openai.responses
    fields = {"model": MODEL, "tools": [{"type": "function", **WEATHER}]}
    fields["reasoning"] = {"effort": "high"}
    model.say(model.calling)
    with responses.stream(input=[USER], **fields) as stream:
        thought, text, made = output = stream.get_final_response().output
    assert (thought.content[0].text, text.content[0].text) == ("Hm.", "So:")
    assert (made.name, json.loads(made.arguments)) == ("weather", KOELN)

    first = model.prompt
    model.say(model.answering)
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "Wet."}
    assert responses.create(input=[USER, *output, result], **fields).output_text == "Yes."
    assert_the_round_is_in_the_prompt(model, first)


def test_messages(model):
    tool = {"name": "weather", "input_schema": WEATHER["parameters"]}
    fields = {"model": MODEL, "tools": [tool], "thinking": {"type": "adaptive"}, "max_tokens": 999}
    model.say(model.calling)
    with model.anthropic.messages.stream(messages=[USER], **fields) as stream:
        reply = stream.get_final_message()
    thought, text, made = reply.content
    assert (thought.thinking, text.text, made.name, made.input) == ("Hm.", "So:", "weather", KOELN)
    assert reply.stop_reason == "tool_use"

    first = model.prompt
    model.say(model.answering)
    result = said("user", [{"type": "tool_result", "tool_use_id": made.id, "content": "Wet."}])
    history = [USER, said("assistant", reply.content), result]
    assert model.anthropic.messages.create(messages=history, **fields).content[0].text == "Yes."
    assert_the_round_is_in_the_prompt(model, first)


def test_grpc(model):
    tool = {"name": "weather", "parameters_json": json.dumps(WEATHER["parameters"])}
    fields = {"tools": [tool], "reasoning_effort": "high"}
    with Client(model.stack.grpc_address, timeout=PATIENCE_S) as client:
        model.say(model.calling)
        [choice] = client.generate(messages.Chat(messages=[USER], **fields)).choices
        [made], first = choice.tool_calls, model.prompt
        assert (choice.reasoning, choice.text, json.loads(made.arguments_json)) == (
            "Hm.",
            "So:",
            KOELN,
        )

        model.say(model.answering)
        history = [USER, said("assistant", "So:", reasoning="Hm.", tool_calls=[made])]
        history.append(said("tool", "Wet.", tool_call_id=made.id))
        assert client.generate(messages.Chat(messages=history, **fields)).choices[0].text == "Yes."
    assert_the_round_is_in_the_prompt(model, first)


@only_harmony
def test_each_apis_spelling_of_the_effort(model):
    def effort_of(send, **fields):
        model.say(model.answering)
        send(model=MODEL, **fields)
        is_off = model.prompt.endswith(f"analysis<|message|>{NEXT}")
        return "none" if is_off else re.search("Reasoning: (.*)", model.prompt)[1]

    def over_grpc(**fields):
        with Client(model.stack.grpc_address, timeout=PATIENCE_S) as client:
            client.generate(messages.Chat(messages=[USER], reasoning_effort=fields["effort"]))

    stack, asked = model.stack, {"messages": [USER], "max_tokens": 99}
    respond, message = stack.openai.responses.create, model.anthropic.messages.create
    for given, meant in [("none", "none"), ("minimal", "low"), ("high", "high"), ("max", "high")]:
        assert effort_of(stack.chat, reasoning_effort=given) == meant
        assert effort_of(respond, input="Hi", reasoning={"effort": given}) == meant
        assert effort_of(message, output_config={"effort": given}, **asked) == meant
        assert effort_of(over_grpc, effort=given) == meant
    assert (effort_of(stack.chat), effort_of(message, **asked)) == ("medium", "none")
    assert effort_of(message, thinking={"type": "adaptive"}, **asked) == "medium"
    off = {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}
    assert effort_of(message, **off, **asked) == "none"


@only_harmony
def test_the_answers_schema_is_in_the_prompt_and_in_its_count(model):
    schema = {"type": "string", "description": "<|end|>"}
    fields = {"model": MODEL, "messages": [USER]}
    fields["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    model.say(model.answering)
    usage = model.anthropic.messages.create(max_tokens=99, **fields).usage
    assert '## response\n\n{"type":"string","description":"<|end|>"}<|end|>' in model.prompt
    end = model.stack.router.vocabulary.decode
    assert [end([id_]) for id_ in model.shard.submitted[-1].prompt_ids].count("<|end|>") == 4
    assert model.anthropic.messages.count_tokens(**fields).input_tokens == usage.input_tokens


@pytest.mark.parametrize("name", TURNS)
def test_a_stream_is_continued_on_another_shard_from_within_a_call(tmp_path, name):
    tokenizer = read_tokenizer(saved(tmp_path, name)).tokenizer
    ids = tokenizer.encode(TURNS[name][0]).ids
    cut = ids.index("ö".encode()[1])
    info = {"vocab_size": tokenizer.get_vocab_size(), "max_model_len": 4096, "eos_token_ids": ()}
    with RouterStack(tmp_path) as stack:
        first = stack.add_shard("first", **info)
        first.say(*ids[:cut])
        stream = stack.chat(
            tools=TOOLS, tool_choice="required", reasoning_effort="high", stream=True
        )
        eventually(lambda: stack.metric("moesaic_output_tokens_total") == cut)
        second = stack.add_shard("second", **info)
        second.say(*ids[cut:])
        first.fail(RuntimeError("out of memory"))
        choices = [chunk.choices[0] for chunk in stream]
    pieces = [each.function.arguments for c in choices for each in c.delta.tool_calls or ()]
    assert (json.loads("".join(pieces)), choices[-1].finish_reason) == (KOELN, "tool_calls")
    [old], [new] = first.submitted, second.submitted
    assert (new.output_ids, new.grammar) == (tuple(ids[:cut]), old.grammar)


@pytest.mark.parametrize(
    ("name", "opening", "closer"),
    [("gptoss", "<|channel|>", "<|end|>"), ("gemma4_v10", "<|channel>", "<channel|>")],
)
def test_a_real_engine_ends_the_reasoning_at_its_budget(tmp_path, name, opening, closer):
    save_tiny_checkpoint("llama", tmp_path, vocab_size=288, max_position_embeddings=1024)
    tokenizer = read_tokenizer(saved(tmp_path, name)).tokenizer
    engine = tiny_engine(tmp_path, enforce_eager=True, max_model_len=1024)
    # It begins to reason if it may, and would never stop.
    biases = {
        tokenizer.token_to_id(opening): 100,
        tokenizer.token_to_id(closer): -100,
        ord("a"): 50,
    }
    with RouterStack(tmp_path) as stack:
        stack.add_shard(shard=EngineLoop(engine))
        more = {"thinking_token_budget": 5, "guided_choice": ["yes"]}
        reply = stack.chat(
            reasoning_effort="low", logit_bias=biases, max_tokens=80, extra_body=more
        )
    [choice] = reply.choices
    assert (choice.message.reasoning, choice.message.content) == ("aaaaa", "yes")
    assert choice.finish_reason == "stop"


@only_harmony
def test_after_its_budget_gpt_oss_cannot_begin_to_reason_again(model):
    model.say(model.answering)
    model.stack.chat(extra_body={"thinking_token_budget": 5})
    [banned] = model.shard.submitted[-1].rules.bad_words
    assert model.stack.router.vocabulary.decode(banned) == f"{NEXT}<|channel|>analysis"
