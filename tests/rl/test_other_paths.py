"""Updates beside what else holds results of the old weights: vectors and lent pages."""

from unittest import mock

import numpy as np
import torch

from moesaic.core.sequence import SequenceRequest
from moesaic.engine.loop import EngineLoop
from moesaic.router.control.updates import load_folder
from moesaic.router.reply import vectors
from moesaic.rpc.v1 import inference_pb2 as pb
from tests.rl.conftest import LIMITS
from tests.support.admin import AdminStack
from tests.support.engines import GREEDY, random_prompts, tiny_engine
from tests.support.roles import THRESHOLD, around_loans, shard_here
from tests.support.trainer import assert_logprobs_of, change, saved, stepped

PROMPT, OTHER = random_prompts([100, 100])


def test_a_replys_vectors_are_all_of_the_version_that_it_names(llama, tmp_path):
    (model, folder), inputs = llama, random_prompts([9, 12])
    path, on_update = saved(new := stepped(model, 1), tmp_path), vectors.Vectors.on_update
    engine, updates = tiny_engine(folder, runner="pooling", **LIMITS), []

    def update_after_the_first(self, choice, update):
        on_update(self, choice, update)
        if not updates:
            updates.append(
                stack.router.control._start(load_folder(stack.router.control, str(path)))
            )

    def hold_back_the_second(requests, *guides, add=engine.add):
        if requests and requests[0].prompt_ids[0] == inputs[1][0] and not state().weights.number:
            engine._held |= {each.id: (each, None) for each in requests}
        else:
            add(requests, *guides)

    def state():
        return engine.rank.control.state

    with (
        AdminStack(folder, runner="pooling") as stack,
        mock.patch.object(vectors, "_BATCH_INPUTS", 1),
        mock.patch.object(vectors.Vectors, "on_update", update_after_the_first),
        mock.patch.object(engine, "add", hold_back_the_second),
    ):
        stack.add_shard(shard=EngineLoop(engine))
        reply = stack.do("/v1/embeddings", {"input": inputs})
        asked = pb.EmbedRequest(inputs=[{"token_ids": {"ids": inputs[0]}}])
        assert reply["weight_version"] == stack.grpc.Embed(asked).weight_version == "1"
    for ids, entry in zip(inputs, reply["data"], strict=True):
        last = new.model(torch.tensor([ids])).last_hidden_state[0, -1].detach()
        np.testing.assert_allclose(entry["embedding"], last / last.norm(), atol=2e-4)


def test_pages_that_are_lent_during_an_update_are_not_used(llama, tmp_path):
    model, folder = llama
    path = saved(new := stepped(model, 1), tmp_path)
    prefill, decode = (shard_here(folder, role) for role in ("prefill", "decode"))
    with AdminStack(folder, prefill_threshold=THRESHOLD) as stack:
        for each in (prefill, decode):
            each.join(stack)
        with around_loans(after=lambda: stack.load(path)):
            [choice] = stack.sample(PROMPT, 6)["choices"]
        spans = [tuple(each.values()) for each in choice["weight_versions"]]
        assert spans == [("default", 0, 1), ("1", 1, 6)]
        assert_logprobs_of(new, PROMPT, choice, start=1)
        assert_logprobs_of(new, OTHER, stack.sample(OTHER, 6)["choices"][0])
        assert decode.count(stack, "transfers") == 2
    for each in (prefill, decode):
        each.vanish()


def test_no_copy_to_the_host_is_left_to_start_during_a_sleep(llama):
    settings = {"enable_sleep_mode": True, "kv_offloading_size": 0.01}
    engine = tiny_engine(llama[1], **LIMITS, **settings)
    copier = engine.rank.copies.copier
    copier.memory.wait()
    engine.add([SequenceRequest("lent", PROMPT, 2, GREEDY, hands_over=True)])
    while not (updates := engine.step()):
        pass
    assert updates[0].lent_tokens
    change(engine, asleep=frozenset({"weights", "kv_cache"}), sleep_level=1, cache_key="new")
    with mock.patch.object(copier, "start") as start:
        engine.step()
    start.assert_not_called()
