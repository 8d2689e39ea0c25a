"""Other people's clients, and our examples, against a real server and a trained model."""

import json
import sys
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
import torch
import transformers
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc

from tests.support.clients import grpc_channel
from tests.support.served_models import SMOL
from tests.support.tools import ROOT, run, tool

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "test", "temperature": 0}


class Capital(pydantic.BaseModel):
    city: Literal["Oslo", "Paris", "Rome"]


def test_parse_and_a_demanded_call(client):
    parsed = client.chat.completions.parse(messages=QUESTION, response_format=Capital, **GREEDY)
    assert parsed.choices[0].message.parsed == Capital(city="Paris")
    assert client.responses.parse(
        input=QUESTION, text_format=Capital, **GREEDY
    ).output_parsed == Capital(city="Paris")
    options = {
        "tools": [openai.pydantic_function_tool(Capital)],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    with client.chat.completions.stream(messages=QUESTION, **options, **GREEDY) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital)


def test_every_api_gives_the_same_answer(smol, client):
    reply = client.chat.completions.create(
        messages=QUESTION, max_tokens=8, extra_body={"return_token_ids": True}, **GREEDY
    )
    expected = reply.choices[0].message.content
    assert "Paris" in expected
    assert (
        client.responses.create(input=QUESTION, max_output_tokens=8, **GREEDY).output_text
        == expected
    )

    with (
        anthropic.Anthropic(base_url=smol.url, api_key="unused", max_retries=0) as other,
        other.messages.stream(
            model="test", messages=QUESTION, max_tokens=8, extra_body={"temperature": 0}
        ) as stream,
    ):
        assert stream.get_final_text() == expected

    request = {"chat": {"messages": QUESTION}, "max_tokens": 8, "sampling": {"temperature": 0}}
    method = "moesaic.v1.InferenceService/Generate"
    printed = run(
        tool("grpcurl"), "-plaintext", "-d", json.dumps(request), smol.grpc_address, method
    )
    assert json.loads(printed)["choices"][0]["text"] == expected

    request = vllm_engine_pb2.GenerateRequest(
        tokenized={"input_ids": reply.prompt_token_ids},
        sampling_params={"temperature": 0, "max_tokens": 8},
        stream=True,
    )
    with grpc_channel(smol) as channel:
        stub = vllm_engine_pb2_grpc.VllmEngineStub(channel)
        *_, last = stub.Generate(request)
        assert last.complete.output_ids == reply.choices[0].token_ids
        assert stub.GetModelInfo(vllm_engine_pb2.GetModelInfoRequest()).model_type == "llama"


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_a_text_as_transformers_does(client, stream):
    text = "The café is in Paris, the capital of France."
    ids = transformers.AutoTokenizer.from_pretrained(SMOL)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")(
            ids
        ).logits
    expected = logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].tolist()
    reply = client.completions.create(
        model="test", prompt=text, max_tokens=0, echo=True, logprobs=1, stream=stream
    )
    [choice] = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    scored = choice.logprobs
    assert (choice.text, choice.finish_reason, scored.token_logprobs[0]) == (text, "length", None)
    assert scored.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
    assert all(
        text.startswith(*pair) for pair in zip(scored.tokens, scored.text_offset, strict=True)
    )


@pytest.mark.parametrize(
    ("name", "printed"),
    [("stream", "Paris"), ("json", "Paris"), ("tool_call", 'forecast({"city": "Oslo"}) = rain')],
)
def test_the_examples(smol, name, printed):
    assert printed in run(sys.executable, ROOT / f"examples/grpc_{name}.py", smol.grpc_address)
