"""A tiny DeepSeek-V4 behind the whole service, with drafts and two expert-parallel ranks."""

import json

import pytest
import torch

from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import reference_logits
from tests.support.ranks import layout_flags, sharing_the_first_card
from tests.support.server import serve
from tests.support.tool_chats import said, save_deepseek_tokenizer

CITIES = ["Köln", "Oslo"]
SCHEMA = {"type": "object", "properties": {"city": {"enum": CITIES}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": SCHEMA | {"additionalProperties": False}}
FLAGS = (
    *("--served-model-name=v4", "--dtype=float32", *layout_flags("dp2+ep")),
    *("--speculative-tokens=3", "--no-adaptive-speculation", "--max-num-seqs=2"),
    *("--max-num-batched-tokens=128", "--kv-cache-tokens=4096", "--step-timeout=120"),
)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_it_reasons_calls_a_tool_and_reads_the_result(tmp_path, device):
    """Its weights are random, so a budget ends the reasoning and a grammar shapes the call."""
    tokenizer = save_deepseek_tokenizer(tmp_path)
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 2048}
    save_tiny_checkpoint("deepseek_v4", tmp_path, **sizes)
    flags, env = [*FLAGS, f"--device={device}"], None
    if device == "cuda":
        flags.append("--gpu-memory-utilization=0.1")
        env = sharing_the_first_card(2) if torch.cuda.device_count() < 2 else None
    chat = [said("user", "Rain?")]
    body = {"model": "v4", "tools": [{"type": "function", "function": WEATHER}], "messages": chat}
    body |= {"temperature": 0, "logprobs": True, "return_token_ids": True, "max_tokens": 300}
    body |= {"reasoning_effort": "low", "thinking_token_budget": 12, "logit_bias": {ord("a"): 100}}
    with serve(tmp_path, *flags, timeout_s=1100, env=env) as server:
        calling = body | {"tool_choice": "required", "parallel_tool_calls": False}
        first = server.post("/v1/chat/completions", calling)
        message = first["choices"][0]["message"]
        [call] = message["tool_calls"]
        chat += [message, said("tool", "Wet.", tool_call_id=call["id"])]
        second = server.post("/v1/chat/completions", body | {"max_tokens": 20})
        assert server.metric("moesaic_accepted_draft_tokens_total", position="3") > 0
        assert server.metric("moesaic_late_compiles_total") == 0

    assert (message["reasoning"], first["choices"][0]["finish_reason"]) == ("a" * 12, "tool_calls")
    assert call["function"]["name"] == "weather"
    assert json.loads(call["function"]["arguments"]) in [{"city": city} for city in CITIES]
    assert second["choices"][0]["message"]["content"].startswith("aaa")
    assert "<tool_result>Wet.</tool_result>" in tokenizer.decode(second["prompt_token_ids"])
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > 1000
    model = tiny_model("deepseek_v4", **sizes)
    for reply in (first, second):
        [choice] = reply["choices"]
        ours = torch.tensor([each["logprob"] for each in choice["logprobs"]["content"]])
        ids = choice["token_ids"][: len(ours)]
        expected = reference_logits(model, reply["prompt_token_ids"], ids).log_softmax(1)
        torch.testing.assert_close(ours, expected[range(len(ids)), ids], atol=2e-3, rtol=0)
