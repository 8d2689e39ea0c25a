"""A tiny hybrid never fills a card, so it streams its matrices only if told to."""

import pytest
import torch

from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import generate, random_prompts, reference_logits, tiny_engine

pytestmark = pytest.mark.gpu


def test_logits_match_transformers_as_the_batch_grows_and_shrinks(tmp_path, monkeypatch):
    streamed = []

    def from_three_sequences(heads, _device):
        streamed.append(heads >= 12)
        return streamed[-1]

    monkeypatch.setattr(
        "moesaic.kernels.triton.delta_decode.streams_matrices", from_three_sequences
    )
    limits = {"max_num_batched_tokens": 48, "max_num_seqs": 12}
    engine = tiny_engine(save_tiny_checkpoint("qwen3_5", tmp_path), "cuda", **limits)
    reference, prompts = tiny_model("qwen3_5"), random_prompts([40, 41, 2, 130, 47, 17, 3, 97])
    streamed.clear()
    first = generate(engine, prompts, 70)
    turns = [[*prompt, *each.token_ids, 5] for prompt, each in zip(prompts, first, strict=True)]
    second = generate(engine, turns, 8)

    assert set(streamed) == {False, True}
    for prompt, result in zip(prompts, second, strict=True):
        assert result.cached_tokens > len(prompt), "no snapshot was taken in the output"
    for prompt, result in zip(prompts + turns, first + second, strict=True):
        expected = reference_logits(reference, prompt, result.token_ids)
        torch.testing.assert_close(torch.stack(result.logits).cpu(), expected, atol=5e-4, rtol=0)
