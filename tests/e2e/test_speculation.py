"""Speculation through `moesaic serve`, and on a trained model."""

import pytest
import transformers

from tests.support.checkpoints import save_hybrid
from tests.support.clients import openai_client
from tests.support.engines import generate, reference_logits, tiny_engine
from tests.support.served_models import SMOL, TIGHT_FLAGS
from tests.support.server import serve
from tests.support.toy_tokenizer import toy_tokenizer
from tests.support.trained import sentences, trained


def test_ngram_drafts_give_smollm2_the_same_greedy_text():
    options = {"speculative_tokens": 3, "speculative_method": "ngram", "max_num_seqs": 2}
    engine = tiny_engine(SMOL, max_num_batched_tokens=64, adaptive_speculation=False, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    code = "def area(width, height):\n    return width * height\n\ndef perimeter("
    prompts = tokenizer([code, "Red, green, blue. Red, green, yellow. Red,"])["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    results = generate(engine, prompts, 48)
    for prompt, result in zip(prompts, results, strict=True):
        assert (
            result.token_ids == reference_logits(model, prompt, result.token_ids).argmax(1).tolist()
        )
    assert {size for result in results for size in result.step_sizes} == {1, 2, 3, 4}


def test_a_server_drafts_unasked_and_says_so(tmp_path):
    model, head = trained("qwen3_5_moe")
    toy_tokenizer().save(str(save_hybrid(model, head, tmp_path) / "tokenizer.json"))
    with serve(tmp_path, *TIGHT_FLAGS) as server, openai_client(server) as client:
        [prompt] = sentences([20])
        reply = client.completions.create(model="test", prompt=prompt, temperature=0, max_tokens=99)
        ids = list(reply.choices[0].text.encode())
        assert ids == reference_logits(model, prompt, ids).argmax(1).tolist()
        assert server.metric("moesaic_accepted_draft_tokens_total") > 0
        assert "Drafting up to 3 tokens from the MTP head." in server.log


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_hybrid(*trained("qwen3_5_moe"), tmp_path_factory.mktemp("model"))
    toy_tokenizer().save(str(folder / "tokenizer.json"))
    with serve(
        folder, *TIGHT_FLAGS, "--speculative-tokens=3", "--no-adaptive-speculation"
    ) as server:
        yield server


def test_a_stop_string_inside_accepted_tokens_ends_text_logprobs_and_usage(server):
    [prompt], model = sentences([60]), trained("qwen3_5_moe")[0]
    with openai_client(server) as client:
        options = {"model": "test", "prompt": prompt, "temperature": 0, "max_tokens": 16}
        text = client.completions.create(**options).choices[0].text
        ids = list(text.encode())
        assert ids == reference_logits(model, prompt, ids).argmax(1).tolist()
        for end in range(2, 16):  # so wherever the steps fall, some stops end inside one
            stop = text[end - 2 : end]
            reply = client.completions.create(**options, stop=stop, logprobs=1, n=2)
            kept = text.index(stop)
            assert [choice.text for choice in reply.choices] == [text[:kept]] * 2
            assert len(reply.choices[1].logprobs.tokens) == kept + 2
            assert reply.usage.completion_tokens == 2 * (kept + 2)
            assert reply.usage.prompt_tokens_details.cached_tokens == 48
    for position in "123":
        accepted = server.metric("moesaic_accepted_draft_tokens_total", position=position)
        assert 0 < accepted <= server.metric("moesaic_draft_tokens_total", position=position)
    assert 0 < server.metric("moesaic_state_snapshots") < server.metric("moesaic_state_slots")
