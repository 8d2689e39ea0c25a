"""Full-size models in bfloat16, with random weights. Run with -s to see the errors."""

import json
from unittest import mock

import pytest
import torch

from moesaic import cli
from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.core.step import GraphMode, StepShape
from moesaic.runner.budget import used_gpu_bytes
from moesaic.runner.footprint import GIB
from tests.support.bf16_error import errors_against_float32
from tests.support.engines import (
    eager_shape,
    edge_steps,
    generate,
    never_waiting,
    outputs_of,
    random_prompts,
)
from tests.support.real_shapes import (
    config_folder,
    cut_down,
    has_fp8_inputs,
    loaded,
    transformers_twin,
)
from tests.support.steps import relative_error

pytestmark = pytest.mark.gpu

EVERY_OPTION = SamplingParams(
    top_k=20, top_p=0.9, min_p=0.01, repetition_penalty=1.1, logit_bias=((5, 1),), logprobs=20
)


WHOLE = ["llama-3.1-8b", "qwen3-30b-a3b", "qwen3.5-0.8b", "deepseek-v2-lite"]
_FEW_LAYERS = {"num_hidden_layers": 3, "first_k_dense_replace": 2}
CUT_DOWN = {
    "deepseek-v3-fp8": ("deepseek-v3", _FEW_LAYERS),
    "deepseek-v3.2-fp8": ("deepseek-v3.2", _FEW_LAYERS),
    "deepseek-v3.2-bf16": ("deepseek-v3.2", _FEW_LAYERS | {"quantization_config": None}),
}


@pytest.fixture(scope="module", params=[*WHOLE, *CUT_DOWN])
def folder(request, tmp_path_factory):
    if request.param in WHOLE:
        return config_folder(request.param)
    name, changes = CUT_DOWN[request.param]
    return cut_down(name, tmp_path_factory.mktemp(name), **changes)


@pytest.fixture(scope="class")
def model(folder):
    with loaded(folder, kv_cache_tokens=16384, max_num_batched_tokens=2560) as holder:
        yield holder


@pytest.fixture(scope="class")
def errors(model):
    """Ours and transformers' own in bfloat16, each against transformers in float32.

    With FP8 weights, transformers in bfloat16 rounds their inputs to FP8 too.
    """
    engine = model.engine
    prompts = random_prompts([3000, 300, 5], engine.info.vocab_size)
    prompts.append([*prompts[1][:200], 1, 2, 3])
    results = generate(engine, prompts, 24)
    assert results[-1].cached_tokens == (0 if engine.rank.runner.caches.recurrent else 192)
    twin = transformers_twin(model.folder, engine.rank.runner.model)
    fp8 = has_fp8_inputs(engine.rank.runner.model)
    return errors_against_float32(twin, prompts, results, fp8_inputs=fp8)


class TestBesideTransformers:
    def test_logits_are_within_bf16_error(self, model, errors):
        ours, theirs = errors
        print(f"\nerror against float32: ours {ours:.4f}, transformers in bfloat16 {theirs:.4f}")
        print(f"with {model.engine.rank.runner.caches.backend_names} attention")
        fp8 = has_fp8_inputs(model.engine.rank.runner.model)
        assert theirs < (0.2 if fp8 else 0.1), "the reference is too noisy to judge by"
        assert ours <= (1.5 if fp8 else 2) * theirs

    def test_replay_agrees_with_eager_on_both_sides_of_every_edge(self, model, errors):
        engine, worst, shapes = model.engine, 0, set()
        for plan, shape in edge_steps(engine):
            replayed = outputs_of(engine, plan, shape)
            for pair in zip(replayed, outputs_of(engine, plan, eager_shape(plan)), strict=True):
                assert relative_error(*pair) <= 2 * errors[1], shape
                worst = max(worst, relative_error(*pair))
            # At the same size, both ways launch the same kernels.
            if shape.mode is GraphMode.PIECEWISE or plan.num_tokens == shape.num_tokens:
                with mock.patch.object(StepShape, "tokens_run", return_value=shape.num_tokens):
                    padded = outputs_of(engine, plan, eager_shape(plan))
                assert all(map(torch.equal, replayed, padded)), shape
            shapes.add(shape)
        print(f"\nreplay against unpadded eager: at most {worst:.4f}")
        assert shapes > set(engine.buckets.shapes)
        assert engine.stats().late_compiles == 0


@pytest.mark.parametrize("folder", [*WHOLE, "deepseek-v3.2-fp8"], indirect=True)
def test_a_full_card_serves_a_full_batch_within_its_plan_and_never_synchronises(folder):
    with loaded(folder, gpu_memory_utilization=0.98) as model:
        check_full_batch(model.engine)


@pytest.mark.parametrize("name", WHOLE)
def test_the_planning_command_agrees_with_a_real_start(name, capsys):
    folder = config_folder(name)
    gib = torch.cuda.mem_get_info()[1] / GIB
    assert cli.run(["plan", str(folder), "--gpus=1", f"--gpu-memory={gib}", "--json"]) == 0
    [planned] = json.loads(capsys.readouterr().out)["layouts"]
    with loaded(folder) as model:
        used, tokens = used_gpu_bytes(torch.device("cuda")) / GIB, model.engine.info.cache_tokens
    print(f"\nOf {gib:.2f} GiB, {used:.2f} are used, with {tokens} tokens. Planned: {planned}")
    assert (planned["memory_gib"], planned["cache_tokens"]) == pytest.approx((used, tokens), 0.05)


def check_full_batch(engine):
    lengths = [9000] + [1 + 37 * index % 400 for index in range(300)]
    prompts = random_prompts(lengths, engine.info.vocab_size)
    engine.add([SequenceRequest(str(i), ids, 20, EVERY_OPTION) for i, ids in enumerate(prompts)])
    tokens = most_running = 0
    with never_waiting(engine):
        while engine.has_work:
            tokens += len(engine.step())
            most_running = max(most_running, engine.stats().running)
    used, plan = used_gpu_bytes(engine.rank.runner.device), engine.rank.memory
    print(f"\n{used / GIB:.2f} GiB used. Planned: {plan}")
    assert (tokens, most_running) == (301 * 20, 256)
    assert used <= plan.budget
    assert engine.stats().late_compiles == 0
