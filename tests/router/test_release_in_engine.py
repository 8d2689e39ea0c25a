"""A client that leaves frees all that a real engine held for it, in any phase."""

from threading import Semaphore

import pytest

from moesaic.engine.loop import EngineLoop
from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import tiny_engine
from tests.support.router_stack import RouterStack, eventually

PROMPT = list(range(20))
GAUGES = "sequences_waiting", "sequences_running", "cache_pages_used", "state_slots_used"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Its engine runs a step only when the test allows one."""
    folder = save_tiny_checkpoint("qwen3_5", tmp_path_factory.mktemp("model"))
    options = {"max_num_batched_tokens": 16, "max_num_seqs": 3, "enable_prefix_caching": False}
    engine = tiny_engine(folder, enforce_eager=True, language_model_only=True, **options)
    step, allowed = engine.step, Semaphore(0)
    engine.step = lambda: step() if allowed.acquire(timeout=0.002) else []
    with RouterStack(folder, language_model_only=True) as stack:
        stack.add_shard(shard=EngineLoop(engine))
        stack.allow_step = allowed.release
        yield stack


def send(stack, client, n):
    """Start a request, and return the function that abandons it."""
    options = {"n": n, "max_tokens": 100}
    if client == "grpc":
        request = pb.GenerateRequest(token_ids={"ids": PROMPT}, **options)
        return stack.grpc.GenerateStream(request).cancel
    body = {"prompt": PROMPT, "stream": client == "http stream", **options}
    return stack.post_without_reading("/v1/completions", body).close


def gauges(stack):
    return [stack.metric(f"moesaic_{name}") for name in (*GAUGES, "requests_open")]


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("client", ["http stream", "http whole", "grpc"])
@pytest.mark.parametrize("steps", [0, 1, 5], ids=["queued", "mid-prefill", "mid-decode"])
def test_pages_states_and_gauges_return_without_another_step(stack, steps, client, n):
    assert gauges(stack) == [0] * 5
    before, running = stack.metric("moesaic_steps_total"), {0: 0, 1: 1, 5: n}[steps]
    leave = send(stack, client, n)
    eventually(lambda: stack.metric("moesaic_sequences_waiting") == n)
    for _ in range(steps):
        stack.allow_step()
    eventually(lambda: stack.metric("moesaic_steps_total") == before + steps)
    assert gauges(stack) == [n - running, running, 2 * running, running, 1]

    leave()

    eventually(lambda: gauges(stack) == [0] * 5)
