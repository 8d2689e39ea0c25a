"""An `LLM` whose engine is in this process, and a check of its outputs."""

from contextlib import contextmanager

import pytest
import torch

from moesaic import LLM, SamplingParams
from moesaic.engine.loop import EngineLoop
from tests.support.engines import tiny_engine
from tests.support.offline import groups_of

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0)


@contextmanager
def llm_of(folder, **settings):
    with pytest.MonkeyPatch.context() as monkeypatch:
        groups_of(EngineLoop(tiny_engine(folder, "cpu", **settings)), monkeypatch)
        with LLM(folder, **settings) as llm:
            yield llm


@torch.no_grad()
def assert_greedy(model, output):
    [choice], start = output.outputs, len(output.prompt_token_ids) - 1
    ids = torch.tensor(output.prompt_token_ids + choice.token_ids)
    expected = model(ids[None, :-1]).logits[0].log_softmax(-1)
    assert choice.token_ids == expected[start:].argmax(-1).tolist()
    entries = zip(ids[1:].tolist(), output.prompt_logprobs[1:] + choice.logprobs, strict=True)
    ours = torch.tensor([entry[id_].logprob for id_, entry in entries])
    torch.testing.assert_close(ours, expected.gather(1, ids[1:, None])[:, 0], atol=1e-4, rtol=0)
