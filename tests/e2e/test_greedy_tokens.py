"""Through the router, in float32, every model gives transformers' greedy tokens."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.served import Served
from tests.support.served_models import GRANITE, SMOL, STEP_TOKENS, TIGHT_FLAGS
from tests.support.server import serve

SLOW = [pytest.param(model, marks=pytest.mark.slow) for model in (GRANITE, "qwen2", "qwen3")]


@pytest.fixture(scope="module", params=[SMOL, "qwen3_moe", *SLOW])
def served(request, tmp_path_factory):
    model = request.param
    if model not in (SMOL, GRANITE):
        model = save_tiny_checkpoint(model, tmp_path_factory.mktemp(model))
    with ExitStack() as stack:
        if model == SMOL:
            server = request.getfixturevalue("smol")
        else:  # random weights repeat themselves, and drafts would end a reply before it is crowded
            flags = *TIGHT_FLAGS, *["--speculative-tokens=0"] * (model != GRANITE)
            server = stack.enter_context(serve(model, *flags, timeout_s=550))
        served = Served.of(server, model)
        yield served
        served.reference = None  # pytest would keep its gigabytes until the module ends


def test_alone(served):
    prompt = served.prompt(0, 12)
    [expected] = served.expected([prompt], 16)
    assert served.over_http(prompt, 16) == expected
    assert served.over_grpc(prompt, 16) == expected


def test_among_16_concurrent_requests(served):
    prompts = [served.prompt(10 + i, 1 + i) for i in range(16)]
    apis = [served.over_http, served.over_grpc] * 8
    count = 16
    steps = served.steps()
    with ThreadPoolExecutor(16) as pool:
        actual = list(pool.map(lambda api, prompt: api(prompt, count), apis, prompts))
    assert actual == served.expected(prompts, count)
    assert served.steps() - steps < 16 * count, "no step held two requests"


def test_with_chunked_prefill(served):
    prompt = served.prompt(30, 2 * STEP_TOKENS + 1)
    steps = served.steps()
    reply = served.complete(prompt, 8)
    assert [reply.choices[0].token_ids] == served.expected([prompt], 8)
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    assert served.steps() - steps >= 3 + 7  # the chunks, then a step for each later token


def test_after_a_prefix_hit(served):
    shared = served.prompt(40, 40)
    first, second = shared + served.prompt(80, 5), shared + served.prompt(100, 9)
    cached = served.server.metric("moesaic_cached_tokens_total")
    replies = [served.complete(prompt, 8) for prompt in (first, second)]
    assert [r.choices[0].token_ids for r in replies] == served.expected([first, second], 8)
    assert [r.usage.prompt_tokens_details.cached_tokens for r in replies] == [0, 32]
    assert served.server.metric("moesaic_cached_tokens_total") == cached + 32


def test_after_preemption(served):
    # They arrive together and fit the cache at first, but grow to 64 pages of its 48.
    prompts = [served.prompt(50 + 5 * i, 30) for i in range(16)]
    preemptions = served.server.metric("moesaic_preemptions_total")
    reply = served.complete(prompts, 24)
    assert [choice.token_ids for choice in reply.choices] == served.expected(prompts, 24)
    assert served.server.metric("moesaic_preemptions_total") > preemptions


def test_prompts_and_decodes_run_in_graphs(served):
    served.complete([served.prompt(1, 5), served.prompt(2, 70)], 3)
    assert served.server.metric("moesaic_steps_total", mode="piecewise") > 0
    assert served.server.metric("moesaic_steps_total", mode="decode_graph") > 0
