"""Tiny checkpoints that sentence-transformers saves and runs, and a router before real engines."""

import json
import random

import numpy as np
import torch
from tokenizers import processors
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast

from moesaic.engine.loop import EngineLoop
from tests.support.checkpoints import randomize, tiny_model
from tests.support.engines import tiny_engine
from tests.support.router_stack import RouterStack
from tests.support.toy_tokenizer import END, START, toy_tokenizer

PROMPTS = {"query": "Find: ", "document": ""}
# Laid out as Qwen3-Reranker's is.
PAIR_TEMPLATE = (
    "{% for each in messages %}"
    "{% if each.role == 'system' %}Task: {{ each.content }}\n"
    "{% else %}<start>{{ each.role }}: {{ each.content }}<end>{% endif %}{% endfor %}<start>"
)
NO, YES = b"ny"


def texts(lengths, seed=0):
    """A character is a token."""
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefg XYZ.", k=length - 1)) + "!" for length in lengths]


def save_tokenizer(folder, *, wraps=True, template=None):
    """With `wraps` it adds a token at either end of a text."""
    tokenizer = toy_tokenizer(("<start>", "<end>", "<pad>"))
    if wraps:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<start> $A <end>", "<start> $A <end> $B <end>", [("<start>", START), ("<end>", END)]
        )
    named = {"eos_token": "<end>", "pad_token": "<pad>", "chat_template": template}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(folder)


def save_embedder(folder, family="qwen3", mode="lasttoken", *, after="Normalize", **pooling):
    """`after` names the modules that follow the pooling. Return the reference."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    tiny_model(family).save_pretrained(folder / "base")
    save_tokenizer(folder / "base")
    torch.manual_seed(0)
    later = {"Dense": modules.Dense(64, 24), "Normalize": modules.Normalize()}
    stack = [modules.Transformer(str(folder / "base")), modules.Pooling(64, mode, **pooling)]
    stack += [later[name] for name in after.split()]
    model = SentenceTransformer(modules=stack, prompts=PROMPTS, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model


def save_reranker(folder, family="qwen3", **overrides):
    """A language model that answers yes or no. Return the reference."""
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder import modules

    tiny_model(family, **overrides).save_pretrained(folder / "base")
    save_tokenizer(folder / "base", wraps=False, template=PAIR_TEMPLATE)
    body = modules.Transformer(str(folder / "base"), transformer_task="text-generation")
    stack = [body, modules.LogitScore(YES, NO)]
    model = CrossEncoder(modules=stack, prompts=PROMPTS, default_prompt_name="query", device="cpu")
    model.save(str(folder), create_model_card=False)
    return model


def save_classifier(folder, labels, family="qwen3"):
    config = tiny_model(family, pad_token_id=END + 1).config
    config.id2label = dict(enumerate(labels))
    model = randomize(AutoModelForSequenceClassification.from_config(config).eval())
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def one_by_one(reference, inputs, **options):
    """With no padding, which would shift the positions that a weighted mean counts."""
    return reference.encode(inputs, batch_size=1, **options)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class PoolingStack(RouterStack):
    def __init__(self, folder, device="cpu", **settings):
        """Steps are small, so that most inputs are cut into chunks and share them."""
        settings = {"max_num_batched_tokens": 64, "max_num_seqs": 8} | settings
        super().__init__(folder, **settings)
        self.engine = tiny_engine(folder, device, **settings)
        self.add_shard(shard=EngineLoop(self.engine))

    def post(self, path, **body):
        status, text = self.request(path, body)
        assert status == 200, text
        return json.loads(text)

    def refusal(self, path, **body):
        status, text = self.request(path, body)
        assert status == 400, text
        return json.loads(text)["error"]["message"]

    def embed(self, inputs, **options):
        data = self.post("/v1/embeddings", input=inputs, **options)["data"]
        assert [each["index"] for each in data] == list(range(len(data)))
        return np.array([each["embedding"] for each in data])

    def score(self, queries, documents, **options):
        data = self.post("/v1/score", queries=queries, documents=documents, **options)["data"]
        return np.array([each["score"] for each in data])


def assert_close(actual, expected, atol=2e-4):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=0)
