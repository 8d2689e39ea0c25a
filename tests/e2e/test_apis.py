"""What can go wrong between a client and the router: Serve, HAProxy and their gRPC."""

import json
import re
import subprocess

import grpc
import openai
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.clients import grpc_channel
from tests.support.served_models import CACHE_TOKENS, SMOL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_chat_gives_transformers_text_on_both_apis(client, stub):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    inputs = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    prompt_ids = inputs["input_ids"][0].tolist()
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=40)[0, len(prompt_ids) :]
    assert ids[-1] == tokenizer.eos_token_id
    expected = tokenizer.decode(ids, skip_special_tokens=True)

    options = {"model": "test", "messages": QUESTION, "temperature": 0}
    whole = client.chat.completions.create(**options)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt_ids), len(ids))
    chunks = client.chat.completions.create(**options, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected

    chat = pb.Chat(messages=QUESTION)
    [choice] = stub.Generate(pb.GenerateRequest(chat=chat, sampling={"temperature": 0})).choices
    assert (choice.text, choice.finish_reason) == (expected, pb.FINISH_REASON_STOP)
    assert list(stub.Tokenize(pb.TokenizeRequest(chat=chat)).token_ids) == prompt_ids


def test_both_apis_describe_the_model(client, stub):
    assert [model.id for model in client.models.list()] == ["test"]
    info = stub.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.model, info.dtype, info.max_model_len) == ("test", "float32", CACHE_TOKENS)


@pytest.mark.parametrize("method", ["Generate", "GenerateStream", "Tokenize", "GetModelInfo"])
def test_a_malformed_message_is_an_invalid_argument(smol, method):
    with grpc.insecure_channel(smol.grpc_address) as channel:
        call = channel.unary_stream(f"/moesaic.v1.InferenceService/{method}")
        with pytest.raises(grpc.RpcError, match="request: is not a valid protobuf") as failure:
            list(call(b"\xff\xff\xff"))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_printed_request_can_be_pasted(smol):
    command = re.search(r"curl .*\\\n.*", smol.log)[0]
    reply = subprocess.run(command, shell=True, capture_output=True, check=True).stdout
    assert json.loads(reply)["choices"][0]["message"]["content"]


def test_the_terminal_shows_progress_and_none_of_rays_output(smol):
    assert re.search(r"Starting Ray.*Memory plan.*Loading.*ready in", smol.log, re.DOTALL)
    assert not re.search(r"INFO|WARNING|pid=|Traceback", smol.log)


@pytest.fixture(params=["completions", "chat", "grpc"])
def sample(request, client, stub):
    """Map a seed and a number of choices to texts."""
    options = {"model": "test", "temperature": 1, "max_tokens": 8}
    story = "Invent a name for a pet:"

    def completions(seed, n):
        reply = client.completions.create(prompt=story, seed=seed, n=n, **options)
        return [choice.text for choice in reply.choices]

    def chat(seed, n):
        messages = [{"role": "user", "content": story}]
        reply = client.chat.completions.create(messages=messages, seed=seed, n=n, **options)
        return [choice.message.content for choice in reply.choices]

    def over_grpc(seed, n):
        sampling = {"temperature": 1, "seed": seed}
        reply = stub.Generate(pb.GenerateRequest(text=story, sampling=sampling, n=n, max_tokens=8))
        return [choice.text for choice in reply.choices]

    return {"completions": completions, "chat": chat, "grpc": over_grpc}[request.param]


def test_seeds_repeat(sample):
    assert sample(7, 1) == sample(7, 1)
    assert len({sample(seed, 1)[0] for seed in range(1, 9)}) > 1
    choices = sample(7, 3)
    assert len(set(choices)) == 3
    assert sample(7, 3) == choices


def test_an_invalid_http_request_gets_400_and_disturbs_no_other(client):
    options = {"model": "test", "prompt": "Once upon a time", "temperature": 0}
    expected = client.completions.create(**options).choices[0].text
    stream = client.completions.create(**options, stream=True)
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(**options, max_tokens=CACHE_TOKENS)
    assert caught.value.param == "max_tokens"
    assert "".join(chunk.choices[0].text for chunk in stream) == expected


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"text": "Hi", "sampling": {"top_p": 2}}, grpc.StatusCode.INVALID_ARGUMENT, "top_p"),
        ({"token_ids": {"ids": [49152]}}, grpc.StatusCode.INVALID_ARGUMENT, "49152"),
        ({"text": "Hi", "model": "other"}, grpc.StatusCode.NOT_FOUND, "other"),
    ],
)
def test_grpc_status_codes(stub, streamed, fields, code, named):
    request = pb.GenerateRequest(**fields)
    with pytest.raises(grpc.RpcError) as caught:
        list(stub.GenerateStream(request)) if streamed else stub.Generate(request)
    assert caught.value.code() == code
    assert named in caught.value.details()
    assert stub.Generate(pb.GenerateRequest(text="Hi", max_tokens=1)).usage.completion_tokens == 1


def test_an_oversized_request_is_refused_on_both_apis(smol, stub):
    text = "a" * (17 << 20)
    assert smol.request("POST", "/v1/completions", {"prompt": text})[0] == 413
    with pytest.raises(grpc.RpcError) as caught:
        stub.Generate(pb.GenerateRequest(text=text))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_grpc_health(smol):
    with grpc_channel(smol) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        for service in ("", "moesaic.v1.InferenceService"):
            reply = check(health_pb2.HealthCheckRequest(service=service))
            assert reply.status == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError) as caught:
            check(health_pb2.HealthCheckRequest(service="other"))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_grpc_reflection_describes_the_public_api_only(smol):
    with grpc_channel(smol) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        services = set(database.get_services())
        [service] = database.FindFileContainingSymbol("moesaic.v1.InferenceService").service
    ours = {name for name in services if "moesaic" in name}
    assert ours == {"moesaic.v1.InferenceService", "moesaic.v1.AdminService"}
    assert "grpc.health.v1.Health" in services
    assert "GenerateStream" in [method.name for method in service.method]
