"""The openai package's chats with tools, reasoning and formats, and its responses."""

import gc
import json
import weakref

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from moesaic.text.calls import layout
from tests.support.router_stack import MODEL, PATIENCE_S, eventually
from tests.support.tool_chats import CLOCK, TOOLS, TWO_CALLS, WEATHER

HI = [{"role": "user", "content": "Hi"}]
CALLS = [("weather", '{"city": "Köln"}'), ("clock", "{}")]
FLAT_TOOLS = [
    {"type": "function", "strict": False, "parameters": None} | each for each in (WEATHER, CLOCK)
]


class Place(pydantic.BaseModel):
    city: str


def chat(model, stream, **options):
    completions = model.stack.openai.chat.completions
    if not stream:
        return completions.create(model=MODEL, **options)
    with completions.stream(
        model=MODEL, stream_options={"include_usage": True}, **options
    ) as events:
        return events.get_final_completion()


def respond(model, stream, **options):
    responses = model.stack.openai.responses
    if not stream:
        return responses.create(model=MODEL, **options)
    with responses.stream(model=MODEL, **options) as events:
        return events.get_final_response()


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_calls_two_tools_and_is_sent_back_as_it_came(model, stream):
    model.say(TWO_CALLS)
    reply = chat(model, stream, messages=HI, tools=TOOLS)
    message, calls = reply.choices[0].message, reply.choices[0].message.tool_calls
    assert (message.reasoning, message.reasoning_content, message.content) == (
        "Hm.",
        "Hm.",
        "Let me see.",
    )
    assert [(call.function.name, call.function.arguments) for call in calls] == CALLS
    assert (reply.choices[0].finish_reason, len({call.id for call in calls})) == ("tool_calls", 2)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 6
    assert not model.shard.submitted[0].grammar

    model.say("Wet.<end>")
    result = {"role": "tool", "tool_call_id": calls[0].id, "content": "rain"}
    assert (
        chat(model, stream, messages=[*HI, message, result], tools=TOOLS).choices[0].message.content
        == "Wet."
    )
    assert model.prompt == (
        "[weather][clock]<start>user:Hi<end><start>assistant:<think>Hm.</think>Let me see."
        '<tool_call>{"name": "weather", "arguments": {"city": "Köln"}}</tool_call>'
        '<tool_call>{"name": "clock", "arguments": {}}</tool_call><end><start>tool:rain<end><start>'
    )


def test_arguments_are_streamed_before_the_call_ends(model):
    model.say('<tool_call>{"name": "weather", "arguments": {"city": "K')
    arguments, begun, deadline = "", '{"city": "K', {"timeout": PATIENCE_S}
    with model.stack.chat(tools=TOOLS, stream=True, extra_body=deadline) as chunks:
        while len(arguments) < len(begun):
            calls = next(chunks).choices[0].delta.tool_calls or ()
            arguments += "".join(call.function.arguments for call in calls)
    assert arguments == begun


def test_without_parallel_calls_the_reply_ends_after_the_first(model):
    model.say(TWO_CALLS)
    [choice] = model.stack.chat(tools=TOOLS, parallel_tool_calls=False).choices
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")


def test_parse_reads_a_format_and_a_strict_tool(model):
    parse = model.stack.openai.chat.completions.parse
    model.say('<think>Hm.</think>\n\n{"city": "Oslo"}<end>')
    assert parse(model=MODEL, messages=HI, response_format=Place).choices[
        0
    ].message.parsed == Place(city="Oslo")
    assert '"city"' in model.shard.submitted[0].grammar
    model.say('<tool_call>\n{"name": "Place", "arguments": {"city": "Oslo"}}\n</tool_call><end>')
    message = (
        parse(model=MODEL, messages=HI, tools=[openai.pydantic_function_tool(Place)])
        .choices[0]
        .message
    )
    assert (message.content, message.tool_calls[0].function.parsed_arguments) == (
        None,
        Place(city="Oslo"),
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_the_same_request_as_the_chat_and_its_output_is_valid_input(model, stream):
    model.say(TWO_CALLS)
    response = respond(model, stream, input="Hi", instructions="Be brief.", tools=FLAT_TOOLS)
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text, response.status) == (
        "Hm.",
        "Let me see.",
        "completed",
    )
    assert [(call.name, call.arguments) for call in calls] == CALLS
    assert response.usage.output_tokens_details.reasoning_tokens == 6

    result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "rain"}
    developer = {"role": "developer", "content": [{"type": "input_text", "text": "Now."}]}
    respond(
        model,
        stream,
        input=[developer, *HI, *response.output, result],
        instructions="Be brief.",
        tools=FLAT_TOOLS,
    )
    prompt = model.prompt
    message = model.stack.chat(tools=TOOLS).choices[0].message
    system = {"role": "system", "content": "Be brief.\nNow."}
    model.stack.chat(
        messages=[system, *HI, message, {"role": "tool", "content": "rain"}], tools=TOOLS
    )
    assert prompt == model.prompt


@pytest.mark.parametrize(("tokens", "status"), [(999, "completed"), (70, "incomplete")])
def test_every_event_has_the_shape_that_the_package_declares(model, tokens, status):
    model.say(TWO_CALLS)
    body = {"input": "Hi", "tools": FLAT_TOOLS, "max_output_tokens": tokens}
    whole = Response.model_validate_json(model.stack.request("/v1/responses", body)[1])
    lines = model.stack.request("/v1/responses", body | {"stream": True})[1].splitlines()
    read = pydantic.TypeAdapter(ResponseStreamEvent).validate_json
    events = [read(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{status}")
    assert [event.item for event in events if event.type.endswith("item.done")] == events[
        -1
    ].response.output
    assert (whole.status, whole.output[-1].status) == (status, status)


def test_a_response_is_parsed_and_stored_state_is_refused(model):
    model.say('{"city": "Oslo"}<end>')
    responses = model.stack.openai.responses
    parsed = responses.parse(
        model=MODEL, input="Hi", text_format=Place, reasoning={"effort": "none"}
    )
    assert (parsed.output_parsed, model.prompt[-15:]) == (Place(city="Oslo"), "<think></think>")
    with pytest.raises(openai.BadRequestError, match="previous_response_id: nothing is stored"):
        responses.create(model=MODEL, input="Hi", previous_response_id="resp_1")


def test_tokenize_gives_the_ids_that_a_chat_uses_and_detokenize_their_text(model):
    model.say("<end>")
    model.stack.chat(tools=TOOLS)
    counted = json.loads(model.stack.request("/tokenize", {"messages": HI, "tools": TOOLS})[1])
    assert counted["tokens"] == list(model.shard.submitted[0].prompt_ids)
    assert (counted["count"], counted["max_model_len"]) == (len(counted["tokens"]), 4096)
    assert json.loads(model.stack.request("/detokenize", {"tokens": counted["tokens"]})[1]) == {
        "prompt": model.prompt
    }
    labelled = json.loads(
        model.stack.request("/tokenize", {"prompt": "a<end>", "return_token_strs": True})[1]
    )
    assert labelled["token_strs"] == ["a", "<end>"]
    assert model.stack.request("/detokenize", {"tokens": [10**6]})[0] == 400


def test_stop_strings_wait_for_min_tokens_and_may_be_kept(model):
    model.say("a.b.c.d<start>e<end>")
    assert model.stack.complete(stop=".", extra_body={"min_tokens": 3}).choices[0].text == "a.b"
    kept = {"include_stop_str_in_output": True, "skip_special_tokens": False}
    assert model.stack.complete(stop="e", extra_body=kept).choices[0].text == "a.b.c.d<start>e"


def test_a_call_that_was_cut_short_can_be_sent_back(model):
    model.say(TWO_CALLS)
    message = model.stack.chat(tools=TOOLS, max_tokens=62).choices[0].message
    assert message.tool_calls[0].function.arguments.startswith('{"ci')
    model.stack.chat(messages=[*HI, message], tools=TOOLS)
    assert '"arguments": {"invalid_json": "{\\"ci' in model.prompt


def test_allowed_tools_echo_and_leaving_reasoning_out(model):
    model.say("<think>Hm.</think>\n\nb<end>")
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    begun, extra = (
        [*HI, {"role": "assistant", "content": "a"}],
        {"echo": True, "include_reasoning": False},
    )
    message = (
        model.stack.chat(messages=begun, tools=TOOLS, tool_choice=allowed, extra_body=extra)
        .choices[0]
        .message
    )
    assert message.model_dump(exclude_none=True) == {"role": "assistant", "content": "ab"}
    grammar = model.shard.submitted[0].grammar
    assert ("clock" in grammar, "weather" in grammar, "[weather]" in model.prompt) == (
        True,
        False,
        True,
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_coding_agents_kinds_of_tool(model, stream):
    tools = [
        {"type": "web_search"},
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /a/"},
        },
        {"type": "namespace", "name": "mcp", "description": "More.", "tools": FLAT_TOOLS[1:]},
    ]
    calls = (
        '{"name": "patch", "arguments": {"input": "a\\nb"}}',
        '{"name": "mcp.clock", "arguments": {}}',
    )
    written = "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    model.say(written + "<end>")
    patch, clock = output = respond(model, stream, input="Hi", tools=tools).output
    assert (patch.type, patch.input, clock.namespace, clock.name) == (
        "custom_tool_call",
        "a\nb",
        "mcp",
        "clock",
    )
    result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "ok"}
    respond(model, stream, input=[*HI, *output, result], tools=tools)
    assert (
        model.prompt == "[patch][mcp.clock]<start>user:Hi<end>"
        f"<start>assistant:{written}<end><start>tool:ok<end><start>"
    )


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"stop": "Let"}])
def test_a_request_is_freed_without_the_garbage_collector(model, monkeypatch, options):
    parsers, make = weakref.WeakSet(), layout.ReplyParser
    monkeypatch.setattr(layout, "ReplyParser", lambda *a: parsers.add(new := make(*a)) or new)
    model.say(TWO_CALLS)
    gc.disable()
    try:
        body = {"messages": HI, "tools": TOOLS, **options}
        assert '"reasoning"' in model.stack.request("/v1/chat/completions", body)[1]
        eventually(lambda: model.shard.submitted and not parsers)
    finally:
        gc.enable()
