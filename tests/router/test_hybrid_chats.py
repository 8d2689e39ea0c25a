"""An OpenAI client, the router and a hybrid engine, under Qwen3.5's own chat templates."""

import random
from itertools import takewhile
from operator import eq
from string import ascii_lowercase

import pytest
import transformers

from moesaic.engine.loop import EngineLoop
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import tiny_engine
from tests.support.real_shapes import shared_file
from tests.support.router_stack import RouterStack
from tests.support.toy_tokenizer import VOCAB_SIZE, save_toy_tokenizer

# So that a reply, sent back, is the very tokens that were generated.
LETTERS = {str(ord(letter)): 100 for letter in ascii_lowercase}
CALL = "\n</think>\n\n<tool_call>\n<function=look>\n</function>\n</tool_call>"


class Client:
    def __init__(self, stack, folder):
        self.stack, self.rng, self._texts = stack, random.Random(0), [[]]
        self._tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def says(self, role, length):
        return {"role": role, "content": "".join(self.rng.choices(ascii_lowercase, k=length))}

    def ask(self, messages, tokens=4, **values):
        """Return the reply, the tokens shared with an earlier text, and those that were cached."""
        options = {"max_tokens": tokens, "logit_bias": LETTERS, "seed": 1}
        body = {"chat_template_kwargs": values}
        reply = self.stack.chat(messages=messages, **options, extra_body=body)
        ids = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, **values)
        message = reply.choices[0].message
        ids, text = ids["input_ids"], message.content or message.reasoning
        assert reply.usage.prompt_tokens == len(ids)
        shared = max(sum(takewhile(bool, map(eq, ids, earlier))) for earlier in self._texts)
        self._texts.append([*ids, *text.encode()])
        return text, shared, reply.usage.prompt_tokens_details.cached_tokens


@pytest.fixture(scope="module", params=[("think", 0), ("nothink", 3)], ids=str)
def client(request, tmp_path_factory):
    name, drafts = request.param
    template = shared_file(f"chat-templates/qwen3_5_{name}.jinja").read_text()
    folder = tmp_path_factory.mktemp("model")
    save_tiny_checkpoint("qwen3_5", folder, vocab_size=VOCAB_SIZE, max_position_embeddings=4096)
    save_toy_tokenizer(folder, ("<|im_start|>", "<|im_end|>"), chat_template=template)
    options = {"speculative_tokens": drafts, "adaptive_speculation": False, "max_num_seqs": 4}
    with RouterStack(folder) as stack:
        stack.add_shard(shard=EngineLoop(tiny_engine(folder, **options)))
        yield Client(stack, folder)


def test_each_turn_of_a_chat(client):
    messages = [client.says("system", 150), client.says("user", 90)]
    for turn, length in enumerate([1, 7, 30, 120, 16]):
        text, shared, cached = client.ask(messages, tokens=60)
        assert not turn or 250 < shared <= cached + 64 <= shared + 64
        reply = f"{text[:40]}\n</think>\n\n{text[40:]}"  # the template drops the reasoning
        messages += [{"role": "assistant", "content": reply}, client.says("user", length)]


def test_a_second_chat_with_the_same_system_prompt(client):
    system = client.says("system", 700)
    client.ask([system, client.says("user", 200)])
    _, shared, cached = client.ask([system, client.says("user", 200)])
    assert 700 < shared <= cached + 64 <= shared + 64


def test_a_tool_loop_which_keeps_its_reasoning(client):
    messages, reasoned = [client.says("user", 100)], 0
    for turn, tokens in enumerate([150, 5, 90, 30, 4]):
        text, shared, cached = client.ask(messages, tokens, enable_thinking=True)
        reasoned += tokens
        assert not turn or 100 + reasoned - tokens < shared <= cached + 64 <= shared + 64
        result = f"<tool_response>\n{client.says('tool', 70)['content']}\n</tool_response>"
        messages += [{"role": "assistant", "content": text + CALL}]
        messages += [{"role": "user", "content": result}]  # as the template renders a tool's turn


def test_the_third_question_on_one_document(client):
    document = client.says("user", 900)["content"]
    questions = [document + client.says("user", 80)["content"] for _ in range(3)]
    *_, (_, shared, cached) = [client.ask([{"role": "user", "content": q}]) for q in questions]
    assert 900 < shared < cached + 16 <= shared + 16
