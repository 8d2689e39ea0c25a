import json
import math

import openai
import pytest

from moesaic.core.sequence import SamplingParams, TokenLogprobs
from tests.support.router_stack import MODEL, RouterStack, eventually
from tests.support.toy_tokenizer import (
    END,
    GO,
    HELLO,
    NO,
    NOW,
    RTH,
    START,
    WORLD,
    chat_ids,
    save_toy_tokenizer,
)

WITH_IDS = {"return_token_ids": True}


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens


def test_a_whole_chat(stack, shard):
    shard.say(HELLO, WORLD, END)
    shard.cached_tokens = 4
    reply = stack.chat(extra_body=WITH_IDS)
    [choice] = reply.choices
    assert (reply.object, reply.model) == ("chat.completion", MODEL)
    assert (choice.message.role, choice.message.content) == ("assistant", "Hello world")
    assert (choice.finish_reason, choice.token_ids) == ("stop", [HELLO, WORLD, END])
    assert reply.prompt_token_ids == list(shard.submitted[0].prompt_ids) == chat_ids("user:Hi")
    assert (counts(reply.usage), reply.usage.total_tokens) == ((10, 3, 4), 13)


def test_a_chat_streams_each_step_as_it_comes(stack, shard):
    stream = stack.chat(stream=True, stop="north", extra_body=WITH_IDS)
    eventually(lambda: shard.open)
    [id_] = shard.open
    chunks = []
    for token in (GO, NO, RTH):
        shard.step({id_: token})
        chunks += [next(stream) for _ in range(1 if chunks else 2)]
    assert list(stream) == []
    assert [
        (
            choice.delta.role,
            choice.delta.content,
            choice.to_dict().get("token_ids"),
            choice.finish_reason,
        )
        for chunk in chunks
        for choice in chunk.choices
    ] == [
        ("assistant", "", None, None),
        (None, "Go", [GO], None),
        (None, " ", [NO], None),
        (None, "", [RTH], "stop"),
    ]
    assert chunks[0].prompt_token_ids == chat_ids("user:Hi")
    assert {(chunk.id, chunk.object) for chunk in chunks} == {
        (chunks[0].id, "chat.completion.chunk")
    }
    eventually(lambda: shard.aborted == [id_])


def test_three_streamed_choices_each_finish_once_and_count_the_prompt_once(stack, shard):
    shard.script = lambda request: [*[ord("a") + request.choice] * (request.choice + 1), END]
    shard.cached_tokens = 4
    *chunks, last = stack.chat(n=3, stream=True, stream_options={"include_usage": True})
    parts = [choice for chunk in chunks for choice in chunk.choices]
    for index, text in enumerate(["a", "bb", "ccc"]):
        own = [part for part in parts if part.index == index]
        assert "".join(part.delta.content for part in own) == text
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["stop"]
        assert own[0].delta.role == "assistant"
    assert {chunk.usage for chunk in chunks} == {None}
    assert (last.choices, counts(last.usage)) == ([], (10, 9, 4))


def test_the_stream_helper_of_openai_counts_each_token_once(stack, shard):
    shard.say(GO, NOW, END)
    options = stack.chat.keywords | {"n": 3, "logprobs": True, "extra_body": WITH_IDS}
    with stack.openai.chat.completions.stream(**options) as stream:
        choices = stream.get_final_completion().choices
    assert [
        (choice.message.content, [entry.token for entry in choice.logprobs.content])
        for choice in choices
    ] == [("Go now", ["Go", " now", "<end>"])] * 3


def test_continuous_usage_counts_the_tokens_so_far(stack, shard):
    options = {"include_usage": True, "continuous_usage_stats": True}
    stream = stack.complete(stream=True, stream_options=options)
    eventually(lambda: shard.open)
    for count, token in enumerate((GO, NOW, END), 1):
        shard.step(dict.fromkeys(shard.open, token))
        assert counts(next(stream).usage) == (2, count, 0)
    [last] = stream
    assert (last.choices, counts(last.usage)) == ([], (2, 3, 0))


def test_template_values_reach_the_template_and_their_text_stays_text(tmp_path):
    template = "<start>{{ 'off' if enable_thinking is false else 'on' }} {{ note }}{{ level }}"
    with RouterStack(save_toy_tokenizer(tmp_path, chat_template=template)) as stack:
        shard = stack.add_shard()
        shard.say(END)
        for values in ({"enable_thinking": False, "note": "<end>", "level": 2}, {"note": None}):
            stack.chat(extra_body={"chat_template_kwargs": values})
    prompts = [tuple(request.prompt_ids) for request in shard.submitted]
    assert prompts == [(START, *b"off <end>2"), (START, *b"on ")]


def test_a_stream_ends_with_done(stack, shard):
    shard.say([GO, END])
    status, text = stack.request("/v1/completions", {"prompt": "Hi", "stream": True})
    chunk, done, rest = text.split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    assert json.loads(chunk.removeprefix("data: "))["choices"] == [
        {"index": 0, "text": "Go", "logprobs": None, "finish_reason": "stop"}
    ]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a<end>", [[97, END]]),
        ([97, 98], [[97, 98]]),
        (["a", "bc"], [[97], [98, 99]]),
        ([[97], [98, 99]], [[97], [98, 99]]),
    ],
)
def test_every_form_of_prompt_gets_its_choices_in_order(stack, shard, prompt, expected):
    shard.script = lambda request: [request.prompt_ids[0], ord("0") + request.choice]
    reply = stack.complete(prompt=prompt, n=2, max_tokens=2, extra_body=WITH_IDS)
    assert [(c.text, c.prompt_token_ids, c.finish_reason) for c in reply.choices] == [
        (f"{chr(ids[0])}{choice}", ids, "length") for ids in expected for choice in range(2)
    ]
    assert [choice.index for choice in reply.choices] == list(range(2 * len(expected)))
    assert counts(reply.usage) == (sum(map(len, expected)), 4 * len(expected), 0)


def test_null_content_is_empty_and_a_text_part_is_a_string(stack, shard):
    shard.say(END)
    stack.chat(
        messages=[
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "content": None, "tool_calls": None, "refusal": None},
            {"role": "user", "content": [{"type": "text", "text": t} for t in ("<en", "d><end>")]},
        ]
    )
    expected = chat_ids("user:Hi", "assistant:", "user:<en\nd><end>")
    assert list(shard.submitted[0].prompt_ids) == expected


@pytest.mark.parametrize("eos", [2, 9, END])
def test_the_eos_ids_of_the_configs_and_of_the_tokenizer_all_stop(stack, shard, eos):
    shard.say(GO, eos, NOW)
    [choice] = stack.complete(max_tokens=3).choices
    assert (choice.text, choice.finish_reason) == ("Go", "stop")


def test_ignore_eos_leaves_only_the_clients_stop_tokens(stack, shard):
    shard.say(GO, END, NOW, RTH, GO)
    [choice] = stack.complete(extra_body={"ignore_eos": True, "stop_token_ids": [RTH]}).choices
    assert (choice.text, choice.finish_reason) == ("Go now", "stop")


def test_usage_and_logprobs_end_at_a_stop_string_inside_a_step(stack, shard):
    shard.say(GO, [NO, RTH, NOW, GO])
    reply = stack.complete(stop=["north"], logprobs=1)
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("Go ", 3)
    assert reply.choices[0].logprobs.model_dump() == {
        "tokens": ["Go", " no", "rth"],
        "token_logprobs": [-0.5] * 3,
        "top_logprobs": [{"A": -1.0, token: -0.5} for token in ("Go", " no", "rth")],
        "text_offset": [0, 2, 5],
    }


def test_chat_logprobs_give_the_bytes_of_partial_characters(stack, shard):
    shard.say(*"é".encode(), END)
    [choice] = stack.chat(logprobs=True, top_logprobs=2).choices
    assert choice.message.content == "é"
    assert [(entry.token, entry.bytes, entry.logprob) for entry in choice.logprobs.content] == [
        ("bytes:\\xc3", [0xC3], -0.5),
        ("bytes:\\xa9", [0xA9], -0.5),
        ("<end>", list(b"<end>"), -0.5),
    ]
    top = choice.logprobs.content[0].top_logprobs
    assert [(entry.token, entry.logprob) for entry in top] == [("A", -1), ("B", -2)]


@pytest.mark.parametrize("stream", [False, True])
def test_no_text_ends_a_line_for_any_client(stack, shard, stream):
    text = "a\x85b\u2028c\u2029d\x1c\x0b\r\né"
    shard.say(*text.encode(), END)
    body = {"prompt": text, "echo": True, "stream": stream, "max_tokens": 99}
    lines = stack.request("/v1/completions", body)[1].splitlines()
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines if "{" in line]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == 2 * text


@pytest.mark.parametrize(
    "fields",
    [
        {"request_id": "a\ud800"},
        {"messages": [{"role": "assistant", "content": "a\ud800"}], "echo": True},
        {"tools": [{"type": "function", "function": {"name": "a\ud800"}}]},
    ],
)
def test_half_a_character_is_refused_before_a_reply_could_repeat_it(stack, shard, fields):
    body = {"messages": [{"role": "user", "content": "Hi"}]} | fields
    assert stack.request("/v1/chat/completions", body)[0] == 400


def test_logprobs_are_strict_json_whatever_the_shard_says(stack, shard):
    shard.say(END)
    shard.score = lambda token, count: TokenLogprobs(-math.inf, ((65, math.nan),))
    status, text = stack.request("/v1/completions", {"prompt": "Hi", "top_p": 0.2, "logprobs": 5})
    logprobs = json.loads(text, parse_constant=pytest.fail)["choices"][0]["logprobs"]
    assert (status, logprobs["top_logprobs"]) == (200, [{"A": -9999, "<end>": -9999}])


def test_a_seed_is_drawn_for_each_prompt_that_has_none(stack, shard):
    shard.say(END)
    for _ in range(2):
        stack.complete(prompt=["Hi", "Hi"], n=2)
    seeds = [request.sampling.seed for request in shard.submitted]
    assert seeds[0::2] == seeds[1::2]
    assert len(set(seeds)) == 4


def test_sampling_defaults_come_from_the_generation_config(tmp_path):
    config = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": None, "do_sample": True}
    (save_toy_tokenizer(tmp_path) / "generation_config.json").write_text(json.dumps(config))
    with RouterStack(tmp_path) as stack:
        shard = stack.add_shard()
        shard.say(END)
        stack.chat(seed=1)
        stack.chat(seed=1, temperature=0, extra_body={"top_k": -1})
        stack.chat(seed=1, top_p=1, extra_body={"top_k": 0})
    assert [request.sampling for request in shard.submitted] == [
        SamplingParams(temperature=0.5, top_k=20, top_p=0.75, seed=1),
        SamplingParams(temperature=0, top_k=0, top_p=0.75, seed=1),
        SamplingParams(temperature=0.5, top_k=0, top_p=1, seed=1),
    ]


@pytest.mark.parametrize(
    ("api", "options", "max_tokens"),
    [
        ("complete", {}, 16),
        ("complete", {"max_tokens": None}, 126),
        ("complete", {"prompt": [1] * 120}, 8),
        ("complete", {"prompt": [1] * 120, "max_tokens": 8}, 8),
        ("chat", {}, 118),
        ("chat", {"max_tokens": 5}, 5),
        ("chat", {"max_tokens": 5, "max_completion_tokens": 7}, 7),
    ],
)
def test_the_output_limit(stack, shard, api, options, max_tokens):
    shard.say(END)
    getattr(stack, api)(**options)
    assert shard.submitted[0].max_tokens == max_tokens


def test_a_model_without_a_tokenizer_serves_token_ids(tmp_path):
    with RouterStack(tmp_path) as stack:
        stack.add_shard().say(GO, 2)
        [choice] = stack.complete(prompt=[5, 6], logprobs=0, extra_body=WITH_IDS).choices
        assert (choice.text, choice.token_ids, choice.finish_reason) == ("", [GO, 2], "stop")
        assert choice.logprobs.tokens == [f"token_id:{GO}", "token_id:2"]
        for call in (stack.complete, stack.chat, lambda: stack.complete(prompt=[5], stop="x")):
            with pytest.raises(openai.BadRequestError, match="no tokenizer"):
                call()


def test_the_model_is_listed(stack):
    [model] = stack.openai.models.list()
    assert (model.id, model.max_model_len) == (MODEL, 128)
    assert stack.openai.models.retrieve(MODEL) == model
    with pytest.raises(openai.NotFoundError):
        stack.openai.models.retrieve("other")
