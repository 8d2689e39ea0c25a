import grpc
import openai
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from moesaic.core.shard import ShardKey
from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.router_stack import eventually
from tests.support.toy_tokenizer import END, GO, NOW


@pytest.fixture
def stack(empty_stack):
    return empty_stack


def health(stack):
    status = HealthStub(stack.channel).Check(HealthCheckRequest()).status
    return stack.request("/health")[0], HealthCheckResponse.ServingStatus.Name(status)


def test_without_a_shard_the_router_is_unavailable(stack):
    assert health(stack) == (503, "NOT_SERVING")
    assert stack.request("/v1/completions", {"prompt": "Hi", "stream": True})[0] == 503
    reply = stack.grpc.Generate.future(pb.GenerateRequest(text="Hi"))
    assert reply.code() == grpc.StatusCode.UNAVAILABLE
    assert stack.metric("moesaic_requests_total", outcome="unavailable") == 2
    stack.add_shard()
    assert health(stack) == (200, "SERVING")


def test_the_least_loaded_shard_is_picked(stack):
    first, second = stack.add_shard("a"), stack.add_shard("b")
    streams = [stack.complete(stream=True, n=n) for n in (3, 1, 1, 2, 1)]
    eventually(lambda: len(first.open) + len(second.open) == 8)
    assert [request.choice for request in first.submitted] == [0, 1, 2, 0]
    assert [request.choice for request in second.submitted] == [0, 0, 0, 1]
    for stream in streams:
        stream.close()


def test_idle_shards_take_turns(stack):
    shards = [stack.add_shard(key) for key in "ab"]
    for shard, token in zip(shards, b"ab", strict=True):
        shard.say(token, END)
    assert [stack.complete().choices[0].text for _ in range(4)] == list("abab")


@pytest.mark.parametrize("who", ["router", "shard"])
def test_a_leaving_shard_finishes_its_streams_and_gets_no_more(stack, who):
    leaving = stack.add_shard("leaving")
    stream = stack.complete(stream=True)
    eventually(lambda: leaving.open)
    stack.add_shard("staying").say(NOW, END)
    if who == "router":
        stack.call(stack.router.remove_shard, ShardKey("leaving"))
    else:
        stopping = stack.spawn(stack.servers["leaving"].stop(600))
    eventually(lambda: stack.call(lambda: stack.router.shard_keys) == {ShardKey("staying")})

    assert [stack.complete().choices[0].text for _ in range(2)] == [" now"] * 2
    leaving.step({leaving.submitted[0].id: [GO, END]})
    assert [(c.choices[0].text, c.choices[0].finish_reason) for c in stream] == [("Go", "stop")]
    if who == "shard":
        eventually(stopping.done)


@pytest.mark.parametrize("empty_stack", [{"max_retries": 0}], indirect=True)
def test_without_retries_a_failed_shard_ends_open_requests_with_errors(stack):
    shard = stack.add_shard()
    shard.say(GO)
    http_stream = stack.chat(stream=True)
    grpc_stream = stack.grpc.GenerateStream(pb.GenerateRequest(text="Hi"))
    grpc_whole = stack.grpc.Generate.future(pb.GenerateRequest(text="Hi"))
    http_whole = stack.post_without_reading("/v1/completions", {"prompt": "Hi"})
    eventually(lambda: len(shard.open) == 4)
    assert [next(http_stream).choices[0].finish_reason for _ in range(2)] == [None, None]
    assert next(grpc_stream).choices[0].finish_reason == pb.FINISH_REASON_UNSPECIFIED

    shard.fail(RuntimeError("out of memory"))

    with pytest.raises(openai.APIError, match="shard is gone"):
        next(http_stream)
    with http_whole, http_whole.makefile() as response:
        assert response.readline().startswith("HTTP/1.1 503")
    assert grpc_stream.code() == grpc_whole.code() == grpc.StatusCode.UNAVAILABLE
    assert health(stack) == (503, "NOT_SERVING")
    stack.add_shard("new").say(GO, END)
    assert stack.complete().choices[0].text == "Go"
