"""Lost shards, clients that leave, and results that are no numbers."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from moesaic.core.sequence import FinishReason, SequenceUpdate
from tests.support.router_stack import MODEL, RouterStack, eventually
from tests.support.scripted_shard import ScriptedShard

INPUTS = [[id_] for id_ in range(200)]
BODY = {"input": INPUTS, "normalize": False, "dimensions": 1}


class EchoShard(ScriptedShard):
    """When told to, it gives an input its first id as every value."""

    def answer(self, count=None, factor=1.0):
        requests = [self.open.pop(id_) for id_ in list(self.open)[:count]]
        vectors = [np.full(64, each.prompt_ids[0] * factor, np.float32) for each in requests]
        self._on_step(
            [
                SequenceUpdate(
                    each.id, (), finish_reason=FinishReason.STOP, vector=vector.tobytes()
                )
                for each, vector in zip(requests, vectors, strict=True)
            ]
        )


@pytest.fixture
def stack(embedder):
    with RouterStack(embedder.folder) as stack, ThreadPoolExecutor(1) as client:
        stack.send = lambda body: client.submit(stack.request, "/v1/embeddings", body)
        yield stack


def test_a_request_spreads_over_shards_and_a_lost_ones_rest_runs_again(stack):
    first, second = (stack.add_shard(name, EchoShard()) for name in "ab")
    reply = stack.send(BODY)
    eventually(lambda: len(first.open) + len(second.open) == len(INPUTS))
    assert min(len(first.open), len(second.open)) >= 64
    first.answer(10)
    first.fail(RuntimeError("lost"))
    left = len(INPUTS) - 10
    while left:  # batches that had no result yet move one after another
        eventually(lambda: second.open)
        second.answer(count := len(second.open))
        left -= count
    assert [each["embedding"] for each in json.loads(reply.result()[1])["data"]] == INPUTS
    assert len(second.submitted) == len(INPUTS) - 10
    assert stack.metric("moesaic_prompt_tokens_total") == len(INPUTS)


@pytest.mark.parametrize(("count", "header"), [(2, "content-length"), (600, "transfer-encoding")])
def test_only_a_long_reply_is_sent_as_it_is_written(stack, count, header):
    shard, inputs = stack.add_shard(shard=EchoShard()), (INPUTS * 3)[:count]
    create = stack.openai.embeddings.with_raw_response.create
    with ThreadPoolExecutor(1) as client:
        reply = client.submit(create, model=MODEL, input=inputs, extra_body={"normalize": False})
        eventually(lambda: len(shard.open) == count)
        shard.answer()
    assert header in reply.result().headers
    assert [each.embedding for each in reply.result().parse().data] == [ids * 64 for ids in inputs]


def test_a_client_that_leaves_frees_the_shard(stack):
    shard = stack.add_shard(shard=EchoShard())
    with stack.post_without_reading("/v1/embeddings", BODY):
        eventually(lambda: len(shard.open) == len(INPUTS))
    eventually(lambda: not shard.open and not stack.router.admission.open)


def test_a_deadline_frees_the_shard(stack):
    shard = stack.add_shard(shard=EchoShard())
    assert stack.send(BODY | {"timeout": 0.05}).result()[0] == 504
    eventually(lambda: not shard.open and not stack.router.admission.open)


def test_a_result_that_is_not_finite_is_never_sent(stack):
    shard = stack.add_shard(shard=EchoShard())
    reply = stack.send({"input": [1]})
    eventually(lambda: shard.open)
    shard.answer(factor=np.nan)
    assert "is not finite" in reply.result()[1]
