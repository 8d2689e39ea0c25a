"""Each token's routed experts, against those that transformers' routers choose."""

import base64
import io
import json

import numpy as np
import pytest
import torch

from moesaic.core.errors import StartupError
from moesaic.core.sequence import SequenceRequest
from moesaic.engine.loop import EngineLoop
from moesaic.rpc.v1 import inference_pb2 as pb
from tests.rl.conftest import LIMITS
from tests.support.admin import ADMIN, AdminStack, cached
from tests.support.checkpoints import tiny_model
from tests.support.engines import GREEDY, random_prompts, tiny_engine
from tests.support.family import tiny_families
from tests.support.ranks import start_ranks
from tests.support.trainer import saved

FLAG = {"enable_return_routed_experts": True}


def chosen_by(model, token_ids):
    """Return [tokens, layers, top k], sorted. A router's only integer result is its choice."""
    found = []

    def note(_, __, results):
        found.extend(each for each in results if not each.is_floating_point())

    routers = [each for each in model.modules() if type(each).__name__.endswith("Router")]
    hooks = [router.register_forward_hook(note) for router in routers]
    with torch.no_grad():
        model(torch.tensor([token_ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(found, 1).sort().values.numpy()


def assert_routed(model, tokens, file, start=0):
    experts = np.load(io.BytesIO(base64.b64decode(file) if isinstance(file, str) else file))
    assert experts.dtype == np.uint8
    np.testing.assert_array_equal(np.sort(experts), chosen_by(model, tokens[:-1])[start:])


def check_choices(stack, model, prompt, **fields):
    reply, start = stack.sample(prompt, 5, **fields), fields.get("routed_experts_prompt_start", 0)
    for choice in reply["choices"]:
        assert_routed(model, prompt + choice["token_ids"], choice["routed_experts"], start)
    return reply


def test_both_apis_return_them_also_for_a_cached_prefix(tmp_path):
    model, [prompt] = tiny_model("qwen3_moe"), random_prompts([40])
    with AdminStack(folder := saved(model, tmp_path)) as stack:
        stack.add_shard(shard=EngineLoop(tiny_engine(folder, **LIMITS, **FLAG)))
        check_choices(stack, model, prompt, n=2, temperature=1)
        for start in (7, 40):
            reply = check_choices(stack, model, prompt, routed_experts_prompt_start=start)
            assert cached(reply) == 32
        tokens = prompt + reply["choices"][0]["token_ids"]
        asked = pb.GenerateRequest(max_tokens=5, return_routed_experts=True)
        asked.token_ids.ids[:], asked.sampling.temperature = prompt, 0
        assert_routed(model, tokens, stack.grpc.Generate(asked).choices[0].routed_experts)
        body = {"prompt": prompt, "max_tokens": 5, "temperature": 0, "stream": True}
        assert "routed_experts" not in stack.request("/v1/completions", body, ADMIN)[1]
        events = stack.request("/v1/completions", body | {"return_routed_experts": True})[1]
        [last] = json.loads(events.split("data: ")[-2])["choices"]
        assert_routed(model, tokens, last["routed_experts"])
        [plain] = stack.sample(prompt, return_routed_experts=False)["choices"]
        assert "routed_experts" not in plain
        late = body | {"return_routed_experts": True, "routed_experts_prompt_start": 41}
        assert "must be from 0 to 40" in stack.refusal("/v1/completions", late)


def test_they_need_the_flag_and_a_model_with_experts(served):
    asked = {"prompt": [1], "return_routed_experts": True}
    assert "--enable-return-routed-experts" in served.refusal("/v1/completions", asked)
    with pytest.raises(StartupError, match="has routed experts"):
        tiny_engine(served.folder, **FLAG)


SMALL = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 32}
CASES = {
    "qwen3_moe": {"speculative_method": "ngram", "speculative_tokens": 3, "enforce_eager": True},
    "deepseek_v3": {"speculative_method": "mtp", "speculative_tokens": 2},
    "gpt_oss": {"kv_offloading_size": 0.01},
    "qwen3_next": {},
}


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=[pytest.mark.slow] * (x != "qwen3_moe")) for x in CASES]
)
def test_they_survive_chunks_drafts_and_preemption(tmp_path, family, device_type):
    tiny_families()[family].save(model := tiny_model(family), tmp_path)
    settings = SMALL | FLAG | CASES[family] | {"kv_cache_tokens": 144}
    engine = tiny_engine(tmp_path, device_type, adaptive_speculation=False, **settings)
    prompts = [each * 3 for each in random_prompts([11, 10, 3])]
    outputs, records = [[] for _ in prompts], [b""] * len(prompts)
    engine.add(
        [SequenceRequest(str(n), x, 44, GREEDY, experts_from=0) for n, x in enumerate(prompts)]
    )
    while engine.has_work:
        for update in engine.step():
            outputs[int(update.id)] += update.token_ids
            records[int(update.id)] += update.routed_experts
    assert engine.stats().preemptions
    for prompt, output, own in zip(prompts, outputs, records, strict=True):
        assert_routed(model, prompt + output, engine.info.routed.as_npy(own))


@pytest.mark.slow
def test_they_are_the_checkpoints_ids_after_experts_have_moved(tmp_path):
    model = tiny_model("qwen3_moe")
    options = LIMITS | FLAG | {"enable_eplb": True, "eplb_step_interval": 4}
    folder = saved(model, tmp_path)
    with start_ranks(folder, "tp2+ep", **options) as ranks, AdminStack(folder) as stack:
        stack.add_ranks(ranks)
        for prompt in random_prompts([21, 30, 9, 17]):
            check_choices(stack, model, prompt)
        [stats] = stack.run(stack.router.fetch_stats()).values()
        assert stats.expert_moves
