"""gRPC keeps HTTP's rules for prompts."""

import grpc
import pytest

from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.toy_tokenizer import END, GO, chat_ids


@pytest.mark.parametrize(
    ("ids", "problem"),
    [([], "prompt: "), ([2**32 - 1], "prompt: "), ([1] * 130, "prompt: .*130 tokens.* 128")],
    ids=["empty", "minus one, unsigned", "beyond the context"],
)
def test_bad_ids_are_refused_and_the_longest_request_is_served(stack, shard, ids, problem):
    with pytest.raises(grpc.RpcError, match=problem) as failure:
        stack.grpc.Generate(pb.GenerateRequest(token_ids={"ids": ids}))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    shard.say(*[GO] * 8)
    reply = stack.grpc.Generate(pb.GenerateRequest(token_ids={"ids": [1] * 120}, max_tokens=8))
    assert reply.usage == pb.Usage(prompt_tokens=120, completion_tokens=8)


def test_no_content_is_empty_and_a_text_part_is_a_string(stack, shard):
    shard.say(END)
    messages = [{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "assistant"}]
    stack.grpc.Generate(pb.GenerateRequest(chat={"messages": messages}))
    assert list(shard.submitted[0].prompt_ids) == chat_ids("user:Hi", "assistant:")
