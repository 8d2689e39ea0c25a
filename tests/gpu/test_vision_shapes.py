"""Vision towers at full size, in bfloat16 with random weights. Run with -s to see the errors."""

import pytest
import torch

from moesaic.runner.budget import used_gpu_bytes
from tests.support.engines import never_waiting, run_all
from tests.support.real_shapes import loaded, vision_folder, vision_twin
from tests.support.steps import relative_error
from tests.support.vision import (
    TEXT_ONLY,
    picture,
    request_for,
    transformers_forward,
    transformers_inputs,
)

pytestmark = pytest.mark.gpu

# In a graph, eagerly, and over several steps.
CHATS = [
    [["What is this?", picture(448, 448)]],
    [[picture(300, 90), "and", picture(1100, 900)], ["I see."], [picture(30, 30), "And this?"]],
    [[picture(2000, 1300), "Read it."]],
]


@pytest.mark.parametrize(
    "name", ["qwen2.5-vl-7b", "qwen3.5-0.8b", "qwen3-vl-30b-a3b", "gemma-3", "gemma-4-26b-a4b"]
)
def test_images_of_every_size_are_within_bf16_error_and_the_memory_plan(tmp_path, name):
    folder = vision_folder(name, tmp_path)
    requests = [request_for(folder, chat, str(n), 8, TEXT_ONLY) for n, chat in enumerate(CHATS)]
    with loaded(folder, kv_cache_tokens=32768) as model:
        with never_waiting(model.engine):
            model.engine.add([request_for(folder, [[picture(4200, 4200)]], "the largest")])
            while model.engine.has_work:
                model.engine.step()
        results = run_all(model.engine, requests)
        stats, plan = model.engine.stats(), model.engine.rank.memory
        used, planned = used_gpu_bytes(torch.device("cuda")), sum(plan.parts.values())
        twin = vision_twin(folder, model.engine.rank.runner.model)
    print(f"\n{used / 2**30:.2f} GiB used of {planned / 2**30:.2f}. Planned: {plan}")
    ours = torch.stack([row for result in results for row in result.logits])
    inputs = [transformers_inputs(folder, chat) for chat in CHATS]

    def transformers_logits():
        pairs = zip(inputs, results, strict=True)
        rows = [transformers_forward(twin, each, out.token_ids).logits[0] for each, out in pairs]
        return torch.cat(rows)[:, : ours.shape[1]]

    theirs = transformers_logits()
    twin.float()
    exact = transformers_logits()
    errors = relative_error(ours, exact), relative_error(theirs, exact)
    print(f"error against float32: ours {errors[0]:.4f}, transformers in bfloat16 {errors[1]:.4f}")
    assert errors[0] <= 2 * errors[1] < 0.2
    assert stats.late_compiles == 0
    assert used <= planned
