"""Through the router, in float32, every model gives transformers' greedy tokens."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.clients import grpc_client, openai_client
from tests.support.served_models import GRANITE, SMOL, STEP_TOKENS, TIGHT_FLAGS
from tests.support.server import Server, serve

TEXT = """The lighthouse stood on a spit of rock at the mouth of the river, and for ninety years
its keepers wrote down every ship that passed. Most entries are short: a name, a flag, a cargo of
timber or salt. In winter, when fog closed the channel for days, the keepers filled the pages with
other things. One drew the birds that rested on the rail. Another copied out recipes for fish soup,
and noted which of them his children refused to eat. The last keeper, a retired teacher of
mathematics, used the margins to predict the tides, and was seldom wrong by more than a minute.
When the lamp was automated, the books went to the town library, where they lay in a cellar until a
student of weather found them. She saw that they held the longest daily record of wind and rain on
that coast, and spent three summers typing them into a computer. Her tables showed that storms now
come earlier in the autumn than they once did, and that the river freezes less often."""


@dataclass
class Served:
    server: Server
    reference: Any
    corpus: list[int]

    def prompt(self, start, length):
        """Each test has starts of its own, so that it meets no other's cached pages."""
        assert start + length <= len(self.corpus)
        return self.corpus[start : start + length]

    def expected(self, prompts, count):
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        output = self.reference.generate(
            ids, attention_mask=mask, do_sample=False, max_new_tokens=count, pad_token_id=0
        )
        return output[:, width:].tolist()

    def complete(self, prompt, count):
        with openai_client(self.server) as client:
            return client.completions.create(
                model="test",
                prompt=prompt,
                max_tokens=count,
                temperature=0,
                extra_body={"ignore_eos": True, "return_token_ids": True},
            )

    def over_http(self, prompt, count):
        return self.complete(prompt, count).choices[0].token_ids

    def over_grpc(self, prompt, count):
        request = pb.GenerateRequest(
            token_ids={"ids": prompt},
            sampling={"temperature": 0},
            max_tokens=count,
            ignore_eos=True,
        )
        with grpc_client(self.server) as stub:
            replies = list(stub.GenerateStream(request))
        return [id_ for reply in replies for choice in reply.choices for id_ in choice.token_ids]

    def steps(self):
        return self.server.metric("moesaic_steps_total")


@pytest.fixture(scope="module", params=[SMOL, GRANITE, "qwen2", "qwen3", "qwen3_moe"])
def served(request, tmp_path_factory):
    model = request.param
    if model in (SMOL, GRANITE):
        corpus = AutoTokenizer.from_pretrained(model).encode(" ".join(TEXT.split()))
    else:
        model = save_tiny_checkpoint(model, tmp_path_factory.mktemp(model))
        corpus = random.Random(0).choices(range(512), k=256)
    with ExitStack() as stack:
        if model == SMOL:
            server = request.getfixturevalue("smol")
        else:
            server = stack.enter_context(serve(model, *TIGHT_FLAGS, timeout_s=550))
        reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        reference.generation_config.eos_token_id = None
        served = Served(server, reference, corpus)
        del reference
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


def test_nothing_was_built_after_readiness(served):
    served.complete([served.prompt(1, 5), served.prompt(2, 70)], 3)
    assert served.server.metric("moesaic_steps_total", mode="piecewise") > 0
    assert served.server.metric("moesaic_steps_total", mode="decode_graph") > 0
    assert served.server.metric("moesaic_late_captures_total") == 0
    assert served.server.metric("moesaic_late_compiles_total") == 0
