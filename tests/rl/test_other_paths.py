"""Updates beside what else holds results of the old weights: vectors and lent pages."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from moesaic.core.sequence import SequenceRequest
from moesaic.engine.loop import EngineLoop
from moesaic.router.control.updates import load_folder
from moesaic.router.reply import vectors
from moesaic.rpc.v1 import inference_pb2 as pb
from tests.rl.conftest import LIMITS
from tests.support.adapters import ATTENTION, save_adapter
from tests.support.admin import AdminStack
from tests.support.engines import GREEDY, random_prompts, tiny_engine
from tests.support.roles import THRESHOLD, around_loans, shard_here
from tests.support.trainer import assert_logprobs_of, change, saved, stepped

PROMPT, OTHER = random_prompts([100, 100])


def check_a_split_request(stack, engine, change, new, **fields):
    """Make a change between a request's two inputs. Both vectors must be the new model's."""
    inputs, on_update, changes = random_prompts([9, 12]), vectors.Vectors.on_update, []
    control = engine.rank.control

    def change_after_the_first(self, choice, update):
        on_update(self, choice, update)
        if not changes:
            changes.append(stack.router.control._start(change()))

    def hold_back_the_second(requests, *guides, add=engine.add):
        if requests and requests[0].prompt_ids[0] == inputs[1][0] and not control.state.serial:
            engine._held |= {each.id: (each, None) for each in requests}
        else:
            add(requests, *guides)

    with (
        mock.patch.object(vectors, "_BATCH_INPUTS", 1),
        mock.patch.object(vectors.Vectors, "on_update", change_after_the_first),
        mock.patch.object(engine, "add", hold_back_the_second),
    ):
        stack.add_shard(shard=EngineLoop(engine))
        reply = stack.do("/v1/embeddings", {"input": inputs, **fields})
    for ids, entry in zip(inputs, reply["data"], strict=True):
        last = new(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0, -1].detach()
        np.testing.assert_allclose(entry["embedding"], last / last.norm(), atol=2e-4)
    return reply


@pytest.mark.parametrize("version", ["new", "default"])  # a name may come twice
def test_a_replys_vectors_are_all_of_the_version_that_it_names(llama, tmp_path, version):
    model, folder = llama
    path = saved(new := stepped(model, 1), tmp_path)
    engine = tiny_engine(folder, runner="pooling", **LIMITS)
    with AdminStack(folder, runner="pooling") as stack:
        load = partial(load_folder, stack.router.control, str(path), version)
        reply = check_a_split_request(stack, engine, load, new)
        asked = pb.EmbedRequest(inputs=[{"token_ids": {"ids": PROMPT}}])
        assert reply["weight_version"] == stack.grpc.Embed(asked).weight_version == version


def test_a_replys_vectors_are_all_of_one_adapter(llama, tmp_path):
    model, folder = llama
    _, new = (save_adapter(model, tmp_path / str(n), n, target_modules=ATTENTION) for n in (0, 1))
    settings = {"runner": "pooling", "enable_lora": True, "lora_modules": [f"a={tmp_path / '0'}"]}
    engine = tiny_engine(folder, **settings, **LIMITS)
    with AdminStack(folder, **settings) as stack:
        load = partial(stack.router.adapters.load, "a", str(tmp_path / "1"), replace=True)
        check_a_split_request(stack, engine, load, new, model="a")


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
