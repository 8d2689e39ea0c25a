"""SmolLM2's trained weights and real tokenizer, against sentence-transformers."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from moesaic.checkpoint.hub import locate_model
from moesaic.client import Client
from moesaic.core.settings import Settings
from moesaic.models.spec.pooling import PoolingSpec
from moesaic.text.pooling_texts import Cut, PoolingTexts
from moesaic.text.tokenizer import read_tokenizer
from tests.support.clients import openai_client
from tests.support.pooling import PoolingStack, assert_close
from tests.support.served import TEXT
from tests.support.served_models import SMOL, TIGHT_FLAGS
from tests.support.server import serve

DOCUMENTS = [TEXT, *TEXT.split(". "), "灯台は岩の上に立つ。", " 🌊 ", "x"]
DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def folder():
    return locate_model(Settings(model=SMOL), with_weights=True)


def embedder(folder, dtype=torch.float32, mode="lasttoken"):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    body = modules.Transformer(str(folder), model_kwargs={"dtype": dtype})
    del body.modality_config["message"]  # or it would put each text into the chat template
    stack = [body, modules.Pooling(576, mode), modules.Normalize()]
    return SentenceTransformer(modules=stack, device="cpu")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("mode", "name"), [("lasttoken", "LAST"), ("mean", "MEAN")])
def test_embeddings_are_within_bf16_error(folder, device, mode, name):
    exact, rough = (
        embedder(folder, dtype, mode).encode(DOCUMENTS, batch_size=1)
        for dtype in (torch.float32, torch.bfloat16)
    )
    settings = {"runner": "pooling", "pooler_config": {"pooling_type": name}, "dtype": "bfloat16"}
    with PoolingStack(folder, device, max_model_len=512, **settings) as stack:
        ours, theirs = (np.linalg.norm(each - exact) for each in (stack.embed(DOCUMENTS), rough))
    print(f"Distance from float32: {ours:.4f}, and sentence-transformers' own {theirs:.4f}")
    assert ours <= 2 * theirs


@pytest.mark.parametrize("device", DEVICES)
def test_scores_match_a_cross_encoders(folder, device):
    from sentence_transformers import CrossEncoder

    options = {"model_kwargs": {"dtype": torch.float32}, "device": "cpu"}
    reference = CrossEncoder(str(folder), processor_kwargs={"chat_template": TEMPLATE}, **options)
    query = "Who found the books?"
    expected = reference.predict([(query, each) for each in DOCUMENTS], batch_size=1)
    overrides = {"classifier_from_token": ["no", "yes"]}
    settings = {"runner": "pooling", "hf_overrides": overrides, "chat_template": TEMPLATE}
    with PoolingStack(folder, device, max_model_len=512, **settings) as stack:
        assert_close(stack.score(query, DOCUMENTS), expected)
    assert np.ptp(expected) > 0.05


@pytest.mark.slow
def test_a_whole_server_answers_several_clients_at_once(folder):
    expected = embedder(folder).encode(DOCUMENTS, batch_size=1)
    with (
        serve(SMOL, "--runner=pooling", *TIGHT_FLAGS) as server,
        openai_client(server) as http,
        Client(server.grpc_address) as rpc,
        ThreadPoolExecutor(3) as threads,
    ):
        whole = threads.submit(http.embeddings.create, model="test", input=DOCUMENTS)
        ranked = threads.submit(rpc.rerank, DOCUMENTS[3], DOCUMENTS)
        assert_close([*threads.map(lambda text: rpc.embed(text)[0], DOCUMENTS)], expected)
        assert_close([each.embedding for each in whole.result().data], expected)
        cosines = sorted(expected @ expected[3], reverse=True)
        assert_close([each.score for each in ranked.result()], cosines)
        assert "/v1/embeddings" in server.log


def test_a_cut_keeps_the_tokens_that_the_whole_text_has(folder):
    loaded, rng = read_tokenizer(folder), random.Random(0)
    texts = PoolingTexts(PoolingSpec(size=1), loaded, folder, None)
    words = [*TEXT.split(" "), "灯台", "🌊🌊", "\r\n", " " * 40, "=" * 70, "1234567"]
    for _ in range(40):
        text = " ".join(rng.choices(words, k=rng.choice([3, 60, 2000])))
        ids, cut = loaded.tokenizer.encode(text).ids, Cut(rng.randint(1, 80), rng.random() < 0.5)
        kept = ids[-cut.tokens :] if cut.keeps_end else ids[: cut.tokens]
        assert texts.encode([text], "", cut, special=True) == [kept]
        [pair] = texts.encode_pairs(
            [(text[:200], text)], "", {}, cut._replace(tokens=cut.tokens + 8)
        )
        assert len(pair) <= cut.tokens + 8
