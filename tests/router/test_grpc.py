import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from moesaic.core.sequence import SamplingParams
from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.router_stack import MODEL, eventually
from tests.support.toy_tokenizer import END, GO, NO, NOW, RTH, VOCAB_SIZE, chat_ids

HI = {"messages": [{"role": "user", "content": "Hi"}]}


def status_of(call):
    with pytest.raises(grpc.RpcError) as failure:
        call()
    return failure.value.code().name, failure.value.details()


@pytest.mark.parametrize(
    ("prompt", "ids"),
    [
        ({"text": "a<end>"}, [97, END]),
        ({"chat": HI}, chat_ids("user:Hi")),
        ({"token_ids": {"ids": [0, 7]}}, [0, 7]),
    ],
)
def test_every_kind_of_prompt(stack, shard, prompt, ids):
    shard.say(GO, NOW, END)
    shard.cached_tokens = 1
    reply = stack.grpc.Generate(pb.GenerateRequest(model=MODEL, **prompt))
    assert list(reply.choices) == [
        pb.Choice(text="Go now", token_ids=[GO, NOW, END], finish_reason=pb.FINISH_REASON_STOP)
    ]
    assert reply.usage == pb.Usage(prompt_tokens=len(ids), completion_tokens=3, cached_tokens=1)
    [request] = shard.submitted
    assert (list(request.prompt_ids), request.max_tokens) == (ids, 128 - len(ids))


def test_a_stream_sends_each_step_and_ends_with_the_usage(stack, shard):
    stream = stack.grpc.GenerateStream(pb.GenerateRequest(text="Hi", n=3, max_tokens=2))
    eventually(lambda: shard.open)
    shard.step(dict.fromkeys(shard.open, GO))
    first = next(stream)
    shard.step(dict.fromkeys(shard.open, NOW))
    [last] = stream
    assert list(first.choices) == [pb.Choice(index=i, text="Go", token_ids=[GO]) for i in range(3)]
    assert list(last.choices) == [
        pb.Choice(index=i, text=" now", token_ids=[NOW], finish_reason=pb.FINISH_REASON_LENGTH)
        for i in range(3)
    ]
    assert not first.HasField("usage")
    assert last.usage == pb.Usage(prompt_tokens=2, completion_tokens=6)


def test_logprobs_end_at_the_stop_string(stack, shard):
    shard.say([NO, RTH, NOW])
    [choice] = stack.grpc.Generate(
        pb.GenerateRequest(text="Hi", stop=["north", ""], logprobs=1)
    ).choices
    top = [pb.TokenLogprob(token_id=65, logprob=-1, token_bytes=b"A")]
    assert choice.text == " "
    assert list(choice.logprobs) == [
        pb.PositionLogprobs(
            sampled={"token_id": id_, "logprob": -0.5, "token_bytes": data}, top=top
        )
        for id_, data in ((NO, b" no"), (RTH, b"rth"))
    ]


def test_all_three_apis_ask_the_same_of_the_shard(stack, shard):
    shard.say(5)
    sampling = {"temperature": 0.7, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 7}
    sampling |= {"presence_penalty": 0.2, "frequency_penalty": -0.3, "repetition_penalty": 1.1}
    limits = {"n": 3, "max_tokens": 4, "ignore_eos": True, "stop_token_ids": [5]}
    body = sampling | limits | {"logit_bias": {"9": -1.5, "4": 100}}

    stack.chat(logprobs=True, extra_body=body)
    stack.complete(prompt=chat_ids("user:Hi"), logprobs=0, extra_body=body)
    message = pb.Sampling(logit_bias={9: -1.5, 4: 100}, **sampling)
    stack.grpc.Generate(pb.GenerateRequest(chat=HI, sampling=message, logprobs=0, **limits))

    expected = SamplingParams(logit_bias=((4, 100), (9, -1.5)), logprobs=0, **sampling)
    assert [
        (list(r.prompt_ids), r.sampling, r.choice, r.max_tokens, r.stop_token_ids)
        for r in shard.submitted
    ] == [(chat_ids("user:Hi"), expected, choice, 4, {5}) for choice in range(3)] * 3


def test_zero_is_not_unset(stack, shard):
    shard.say(END)
    for sampling in ({"temperature": 0, "seed": 0}, {"seed": -1}):
        stack.grpc.Generate(pb.GenerateRequest(text="Hi", sampling=sampling))
    assert [request.sampling for request in shard.submitted] == [
        SamplingParams(temperature=0, seed=0),
        SamplingParams(temperature=1, seed=2**64 - 1),
    ]


@pytest.mark.parametrize(
    ("fields", "code", "name"),
    [
        ({}, "INVALID_ARGUMENT", "prompt"),
        ({"text": ""}, "INVALID_ARGUMENT", "prompt"),
        ({"token_ids": {"ids": [VOCAB_SIZE]}}, "INVALID_ARGUMENT", "prompt"),
        ({"token_ids": {"ids": [1] * 120}, "max_tokens": 9}, "INVALID_ARGUMENT", "max_tokens"),
        ({"text": "Hi", "max_tokens": 0}, "INVALID_ARGUMENT", "max_tokens"),
        ({"text": "Hi", "n": 0}, "INVALID_ARGUMENT", "n"),
        ({"text": "Hi", "sampling": {"top_p": float("nan")}}, "INVALID_ARGUMENT", "top_p"),
        ({"chat": {}}, "INVALID_ARGUMENT", "messages"),
        ({"chat": {"messages": [{"content": "Hi"}]}}, "INVALID_ARGUMENT", "messages[0].role"),
        ({"text": "Hi", "model": "other"}, "NOT_FOUND", "model"),
        ({"text": "x" * 17 * 2**20}, "RESOURCE_EXHAUSTED", "request"),
    ],
)
def test_a_bad_request_gets_a_status_that_names_the_field(stack, shard, fields, code, name):
    request = pb.GenerateRequest(**fields)
    for call in (stack.grpc.Generate, lambda request: list(stack.grpc.GenerateStream(request))):
        actual, details = status_of(lambda call=call: call(request))
        assert (actual, details.partition(":")[0]) == (code, name)
    shard.say(GO, END)
    assert stack.grpc.Generate(pb.GenerateRequest(text="Hi")).choices[0].text == "Go"
    assert len(shard.submitted) == 1


def test_a_deadline_aborts_the_sequence(stack, shard):
    for seconds in (1, 10):  # on a stalled machine, the first may pass before there is a sequence
        call = stack.grpc.Generate.future(pb.GenerateRequest(text="Hi"), timeout=seconds)
        assert call.code().name == "DEADLINE_EXCEEDED"
        if shard.submitted:
            break
    eventually(lambda: len(shard.aborted) == len(shard.submitted) > 0)


def test_tokenize_gives_the_ids_that_generate_would_use(stack):
    assert stack.grpc.Tokenize(pb.TokenizeRequest(chat=HI)).token_ids == chat_ids("user:Hi")
    assert stack.grpc.Tokenize(pb.TokenizeRequest(text="ab" * 999)).token_ids == [97, 98] * 999


def test_model_info(stack):
    assert stack.grpc.GetModelInfo(pb.GetModelInfoRequest()) == pb.GetModelInfoResponse(
        model=MODEL,
        architecture="ToyForCausalLM",
        vocab_size=VOCAB_SIZE,
        max_model_len=128,
        eos_token_ids=[2, 9, END],
        dtype="float32",
    )


def test_health_knows_its_services(stack):
    health = HealthStub(stack.channel)
    reply = health.Check(HealthCheckRequest(service="moesaic.v1.InferenceService"))
    assert reply.status == reply.SERVING
    assert status_of(lambda: health.Check(HealthCheckRequest(service="other")))[0] == "NOT_FOUND"
    assert status_of(lambda: next(health.Watch(HealthCheckRequest())))[0] == "UNIMPLEMENTED"


def test_a_fault_is_logged_and_not_shown(stack, monkeypatch, caplog):
    monkeypatch.setattr(stack.router, "check_model", lambda name: 1 / 0)
    status = status_of(lambda: stack.grpc.Generate(pb.GenerateRequest(text="Hi")))
    assert status == ("INTERNAL", "Internal error. See the server's log.")
    [record] = [record for record in caplog.records if record.name.startswith("moesaic.")]
    assert record.exc_info[0] is ZeroDivisionError
