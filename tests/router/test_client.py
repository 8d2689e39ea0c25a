"""The Python client, and through it the gRPC side of tools and constraints."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest

from moesaic.client import AsyncClient, Client, Options, messages
from tests.support.router_stack import MODEL, eventually
from tests.support.server import free_port
from tests.support.tool_chats import TOOLS, TWO_CALLS, WEATHER

HI = [{"role": "user", "content": "Hi"}]
OWN_TOOLS = [
    {
        "name": "weather",
        "description": WEATHER["description"],
        "parameters_json": json.dumps(WEATHER["parameters"]),
    },
    {"name": "clock"},
]


@pytest.fixture(scope="module")
def client(model):
    with Client(model.stack.grpc_address, timeout=30) as client:
        yield client


def test_the_options_are_all_the_fields_of_a_request():
    fields = {
        *messages.GenerateRequest.DESCRIPTOR.fields_by_name,
        *messages.Sampling.DESCRIPTOR.fields_by_name,
    }
    assert fields - set(Options.__annotations__) == {
        "text",
        "chat",
        "token_ids",
        "sampling",
    }
    assert set(Options.__annotations__) <= fields


def test_constraints_are_neither_split_nor_displaced(model, client):
    def grammar(**options):
        client.generate("Hi", max_tokens=1, **options)
        return model.shard.submitted[-1].grammar

    model.say("a")
    assert grammar(choices="yes") == grammar(choices=["yes"]) != ""
    assert grammar(regex="a+", json_object=False, choices=None) == grammar(regex="a+") != ""
    with pytest.raises(ValueError, match="not json_object and regex"):
        grammar(regex="a+", json_object=True)


def test_a_tool_loop_is_the_same_request_as_over_http(model, client):
    model.say(TWO_CALLS)
    chat = messages.Chat(messages=HI, tools=OWN_TOOLS)
    [choice] = client.generate(chat).choices
    assert (choice.reasoning, choice.text, choice.finish_reason) == (
        "Hm.",
        "Let me see.",
        messages.FINISH_REASON_TOOL_CALLS,
    )
    pieces = [call for each in client.stream(chat) for call in each.choices[0].tool_calls]
    assert [call.name for call in pieces if call.id] == ["weather", "clock"]
    assert (
        "".join(call.arguments_json for call in pieces if call.index == 0)
        == choice.tool_calls[0].arguments_json
    )

    chat.messages.add(
        role="assistant",
        content=choice.text,
        reasoning=choice.reasoning,
        tool_calls=choice.tool_calls,
    )
    chat.messages.add(role="tool", content="rain")
    chat.tool_choice.name, chat.template_kwargs_json = "weather", '{"enable_thinking": false}'
    client.generate(chat, seed=1, priority=3, cache_salt="a", min_tokens=2)
    message = model.stack.chat(tools=TOOLS).choices[0].message
    extra = {
        "chat_template_kwargs": {"enable_thinking": False},
        "priority": 3,
        "cache_salt": "a",
        "min_tokens": 2,
    }
    named = {"type": "function", "function": {"name": "weather"}}
    model.stack.chat(
        messages=[*HI, message, {"role": "tool", "content": "rain"}],
        tools=TOOLS,
        tool_choice=named,
        seed=1,
        extra_body=extra,
    )
    ours, _, theirs = model.shard.submitted[-3:]
    assert replace(ours, id="") == replace(theirs, id="")


@pytest.mark.parametrize(
    ("options", "body"),
    [
        ({"json_object": True}, {"response_format": {"type": "json_object"}}),
        ({"json_schema": '{"type": "integer"}'}, {"guided_json": {"type": "integer"}}),
        ({"regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        ({"choices": ["a", "b"]}, {"structured_outputs": {"choice": ["a", "b"]}}),
    ],
)
def test_both_apis_make_the_same_grammar(model, client, options, body):
    model.say("<end>")
    client.generate("Hi", **options)
    model.stack.complete(extra_body=body)
    ours, theirs = model.shard.submitted
    assert ours.grammar == theirs.grammar != ""


def test_prompts_tokens_and_errors(model, client):
    model.say("a b<end>")
    ids = client.tokenize(HI)
    assert (client.detokenize(ids), client.model_info().model) == (
        "<start>user:Hi<end><start>",
        MODEL,
    )
    [choice] = client.generate(ids, stop=" b", echo=True).choices
    assert (choice.text, choice.prompt_token_ids, choice.prompt_text) == ("a", ids, model.prompt)
    with pytest.raises(grpc.RpcError, match="top_p: must be"):
        client.generate("Hi", top_p=2)


def test_closing_a_stream_ends_its_request(model, client):
    model.say("a")
    next(stream := client.stream("Hi"))
    stream.close()
    eventually(lambda: not model.shard.open)


def test_the_async_client(model):
    model.say("ab<end>")

    async def ask():
        async with AsyncClient(model.stack.grpc_address, timeout=30) as client:
            pieces = [each.choices[0].text async for each in client.stream(HI)]
            return "".join(pieces), (await client.generate("Hi")).choices[0].text

    assert asyncio.run(ask()) == ("ab", "ab")


def test_a_call_that_was_cut_short_can_be_sent_back(model, client):
    model.say(TWO_CALLS)
    chat = messages.Chat(messages=HI, tools=OWN_TOOLS)
    [choice] = client.generate(chat, max_tokens=62).choices
    chat.messages.add(role="assistant", tool_calls=choice.tool_calls)
    client.generate(chat)
    assert '"arguments": {"invalid_json": "{\\"ci' in model.prompt


def test_a_new_client_does_not_inherit_anothers_back_off():
    address = f"127.0.0.1:{free_port()}"
    with Client(address) as early:
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            early.generate("Hi")
        server = grpc.server(ThreadPoolExecutor(1))
        server.add_insecure_port(address)
        server.start()
        with Client(address) as late, pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            late.generate("Hi")
        server.stop(0)
