import anthropic
import pydantic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent

from tests.support.router_stack import MODEL, PATIENCE_S
from tests.support.tool_chats import TOOLS, TWO_CALLS, WEATHER

HI = [{"role": "user", "content": "Hi"}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
OWN_TOOLS = [
    {
        "name": "weather",
        "description": WEATHER["description"],
        "input_schema": WEATHER["parameters"],
    },
    {"name": "clock", "input_schema": {"type": "object"}, "cache_control": {"type": "ephemeral"}},
]


@pytest.fixture(scope="module")
def client(model):
    with anthropic.Anthropic(
        base_url=model.stack.url, api_key="none", max_retries=0, timeout=PATIENCE_S
    ) as client:
        yield client


@pytest.fixture
def messages(client):
    return client.messages


@pytest.fixture(params=["whole", "streamed"])
def ask(request, messages):
    def ask(**options):
        options = {"model": MODEL, "max_tokens": 32000, "messages": HI} | options
        if request.param == "whole":
            return messages.create(**options)
        with messages.stream(**options) as events:
            return events.get_final_message()

    return ask


def test_a_tool_loop_is_the_same_request_as_openais(model, ask):
    model.say(TWO_CALLS)
    reply = ask(tools=OWN_TOOLS, thinking=THINKING)
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Hm.", "Let me see.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [
        ("weather", {"city": "Köln"}),
        ("clock", {}),
    ]

    result = {
        "type": "tool_result",
        "tool_use_id": calls[0].id,
        "content": [{"type": "text", "text": "rain"}],
    }
    turns = [
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [result, {"type": "text", "text": "So?"}]},
    ]
    ask(
        messages=HI + turns,
        tools=OWN_TOOLS,
        thinking=THINKING,
        system=[{"type": "text", "text": "Be brief."}],
    )
    prompt, message = model.prompt, model.stack.chat(tools=TOOLS).choices[0].message
    later = [message, {"role": "tool", "content": "rain"}, {"role": "user", "content": "So?"}]
    model.stack.chat(
        messages=[{"role": "system", "content": "Be brief."}, *HI, *later], tools=TOOLS
    )
    assert prompt == model.prompt


def test_each_way_of_ending(model, ask):
    model.say("One. Two.<end>")
    model.shard.cached_tokens = 4
    reply = ask()
    assert (reply.content[0].text, reply.stop_reason) == ("One. Two.", "end_turn")
    usage, length = reply.usage, len(model.shard.submitted[0].prompt_ids)
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (
        length - 4,
        4,
        10,
    )
    assert model.prompt.endswith("<think></think>")  # thinking is off unless it is asked for
    reply = ask(stop_sequences=["Tw"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "One. ",
        "stop_sequence",
        "Tw",
    )
    assert ask(max_tokens=2).stop_reason == "max_tokens"
    assert ask(stop_sequences=["O"]).content[0].text == ""


def test_a_last_assistant_turn_is_continued_and_tokens_are_counted(model, ask, messages):
    model.say(" wet.<end>")
    begun = [*HI, {"role": "assistant", "content": "It is"}]
    assert ask(messages=begun).content[0].text == " wet."
    assert model.prompt == "<start>user:Hi<end><start>assistant:It is"
    assert messages.count_tokens(model=MODEL, messages=begun).input_tokens == len(
        model.shard.submitted[0].prompt_ids
    )


@pytest.mark.parametrize(
    "options",
    [
        {"tools": OWN_TOOLS, "tool_choice": {"type": "any"}},
        {"tools": OWN_TOOLS, "tool_choice": {"type": "tool", "name": "weather"}},
        {"output_config": {"format": {"type": "json_schema", "schema": WEATHER["parameters"]}}},
    ],
)
def test_what_is_demanded_becomes_a_grammar(model, ask, options):
    model.say("<end>")
    ask(**options)
    assert '"days"' in model.shard.submitted[0].grammar


def test_every_event_has_the_shape_that_the_package_declares(model):
    model.say(TWO_CALLS)
    body = {"messages": HI, "max_tokens": 999, "tools": OWN_TOOLS, "thinking": THINKING}
    assert (
        len(Message.model_validate_json(model.stack.request("/v1/messages", body)[1]).content) == 4
    )
    lines = model.stack.request("/v1/messages", body | {"stream": True})[1].splitlines()
    read = pydantic.TypeAdapter(RawMessageStreamEvent).validate_json
    kinds = [
        read(line[6:]).type for line in lines if line.startswith("data: ") and "ping" not in line
    ]
    blocks = ["content_block_start", "content_block_stop"] * 4
    assert [kind for kind in kinds if kind != "content_block_delta"] == [
        "message_start",
        *blocks,
        "message_delta",
        "message_stop",
    ]


def test_the_model_is_listed(model, client):
    [listed] = client.models.list()
    [openais] = model.stack.openai.models.list()
    assert client.models.retrieve(MODEL) == listed
    card = ModelInfo.model_validate(listed.to_dict())
    assert (card.id, card.display_name) == (MODEL, MODEL)
    assert card.created_at.timestamp() == openais.created
    assert card.max_input_tokens == openais.max_model_len > 0


def test_errors_have_anthropics_shape(ask):
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(messages=[{"role": "user", "content": [{"type": "video"}]}])
    error = {
        "type": "invalid_request_error",
        "message": "messages[0].content[0].type: must be text, image or document",
    }
    assert caught.value.body == {"type": "error", "error": error}
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(system="x" * 5000)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        ask(model="another")
