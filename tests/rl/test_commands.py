"""Commands on real engines: the prefix cache's reset and the profiler."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from moesaic.engine.loop import EngineLoop
from tests.rl.conftest import LIMITS
from tests.support.admin import ADMIN, AdminStack, cached
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import random_prompts, tiny_engine
from tests.support.ranks import start_ranks
from tests.support.router_stack import eventually


def check_resets(stack, shards=1):
    """A reset ends all hits, and changes no token of the requests that it interrupts."""
    prompts = random_prompts([70 + n for n in range(2 * shards)])
    expected = [stack.sample(prompt, 24)["choices"][0]["token_ids"] for prompt in prompts]
    assert any(cached(stack.sample(prompts[0])) for _ in range(shards))
    stack.do("/reset_prefix_cache")
    assert [cached(stack.sample(prompt)) for prompt in prompts] == [0] * len(prompts)
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = [pool.submit(stack.sample, prompt, 24) for prompt in prompts]
        eventually(lambda: stack.router.admission.open)
        for _ in range(3):
            stack.do("/reset_prefix_cache")
    assert [reply.result()["choices"][0]["token_ids"] for reply in replies] == expected


def test_a_reset_forgets_pages_and_snapshots(tmp_path):
    folder = save_tiny_checkpoint("qwen3_next", tmp_path)
    with AdminStack(folder) as stack:
        stack.add_shard(shard=EngineLoop(tiny_engine(folder, **LIMITS)))
        check_resets(stack)
        status, text = stack.request("/start_profile", b"", ADMIN)
        assert status == 400
        assert "--torch-profiler-dir" in text


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp2xdp2+ep", "dp2"])
def test_commands_reach_every_rank_between_the_same_steps(tmp_path, layout):
    folder = save_tiny_checkpoint("qwen3_moe" if "ep" in layout else "llama", tmp_path / "model")
    traces = tmp_path / "traces"
    options = LIMITS | {"torch_profiler_dir": str(traces), "kv_offloading_size": 0.01}
    with start_ranks(folder, layout, **options) as ranks, AdminStack(folder) as stack:
        stack.add_ranks(ranks)
        check_resets(stack, shards=2)
        stack.do("/start_profile")
        for _ in range(2):
            stack.sample([1, 2, 3], 1)
        stack.do("/stop_profile")
    files = sorted(traces.iterdir())
    assert [each.name.split(".")[0] for each in files] == [
        f"rank{n}" for n in range(ranks.layout.size)
    ]
    for each in files:
        assert any("aten::" in x["name"] for x in json.loads(each.read_text())["traceEvents"])
