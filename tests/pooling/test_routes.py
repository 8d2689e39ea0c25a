"""The routes and their gRPC forms, before a real engine."""

import asyncio
import base64
import json
import re
import subprocess

import grpc
import numpy as np
import pytest

from moesaic.client import AsyncClient, Client
from moesaic.commands.banner import banner
from moesaic.core.settings import Settings
from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.pooling import PoolingStack, assert_close, one_by_one, texts
from tests.support.router_stack import MODEL, RouterStack
from tests.support.toy_tokenizer import END, START, save_toy_tokenizer

INPUTS = texts([5, 90, 17, 1, 40])
EMBED, SCORE, RERANK = "/v1/embeddings", "/v1/score", "/v1/rerank"


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 10}])
def test_openais_client_gets_the_references_embeddings(embedder, options):
    """By default it asks for base64."""
    reply = embedder.openai.embeddings.create(model=MODEL, input=INPUTS, **options)
    cut = {"truncate_dim": options.get("dimensions"), "normalize_embeddings": True}
    expected = one_by_one(embedder.reference, INPUTS, **cut)
    assert_close([each.embedding for each in reply.data], expected)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == 153 + 2 * len(INPUTS)
    assert reply.model == MODEL


@pytest.mark.parametrize(
    ("options", "dtype"), [({}, "<f4"), ({"embed_dtype": "float16", "endianness": "big"}, ">f2")]
)
def test_base64_holds_the_same_values(embedder, options, dtype):
    data = embedder.post(EMBED, input=INPUTS, encoding_format="base64", dimensions=9, **options)
    rows = [np.frombuffer(base64.b64decode(each["embedding"]), dtype) for each in data["data"]]
    assert_close(rows, embedder.embed(INPUTS, dimensions=9), atol=5e-4)


def test_every_form_of_an_input_gives_one_embedding(embedder):
    ids, expected = [START, *b"Hi", END], one_by_one(embedder.reference, ["Hi"])
    for given in ("Hi", ["Hi"], ids, [ids]):
        assert_close(embedder.embed(given), expected)
    assert_close(embedder.embed("<start>Hi<end>", add_special_tokens=False), expected)
    assert_close(embedder.embed([ids, "Hi", ids]), expected.repeat(3, 0))


def test_a_chat_is_embedded_as_its_template_writes_it(embedder):
    template = "{% for each in messages %}<start>{{ each.content }}<end>{% endfor %}"
    messages, expected = [{"role": "user", "content": "Hi"}], embedder.embed("Hi")
    with PoolingStack(embedder.folder, chat_template=template, enforce_eager=True) as stack:
        assert_close(stack.embed(None, messages=messages), expected)
        with Client(stack.grpc_address) as client:
            assert_close(client.embed([messages]), expected)


def test_a_chat_gets_the_tokenizers_own_tokens_on_request(embedder):
    """As in vLLM's example for Qwen3-VL-Embedding, which pools a token that no template writes."""
    template = "{% for each in messages %}{{ each.role }}: {{ each.content }};{% endfor %}"
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": ""}]
    asked = {"messages": messages, "continue_final_message": True, "add_special_tokens": True}
    expected = one_by_one(embedder.reference, ["user: Hi;assistant: ", "ant: ", "user: Hi;"])
    with PoolingStack(embedder.folder, chat_template=template, enforce_eager=True) as stack:
        assert_close(stack.embed(None, **asked), expected[:1])
        assert_close(stack.embed(None, truncate_prompt_tokens=7, **asked), expected[1:2])
        assert "no room" in stack.refusal(EMBED, truncate_prompt_tokens=2, **asked)
        with Client(stack.grpc_address) as client:
            assert_close(
                client.embed([messages[:1]], special_tokens_around_chats=True), expected[2:]
            )


def test_many_inputs_keep_their_order(embedder):
    inputs = texts([3, 7, 2] * 50)
    assert_close(embedder.embed(inputs), embedder.reference.encode(inputs))


def test_grpc_gives_the_same_embeddings(embedder):
    options = {"dimensions": 40, "prompt_name": "query", "truncate_prompt_tokens": 30}
    expected = embedder.embed(INPUTS, normalize=False, truncation_side="left", **options)
    options |= {"use_activation": False, "truncate_left": True}
    assert np.linalg.norm(expected, axis=1).min() > 2
    with Client(embedder.grpc_address) as client:
        assert_close(client.embed(INPUTS, **options), expected)
        assert_close(client.embed([[1, 2, 3], "a"]), embedder.embed([[1, 2, 3], "a"]))

    async def embed():
        async with AsyncClient(embedder.grpc_address) as client:
            return await client.embed(INPUTS[0], **options), await client.rerank("a", ["b", "a"])

    vectors, ranked = asyncio.run(embed())
    assert_close(vectors, expected[:1])
    assert [each.index for each in ranked] == [1, 0]


def test_an_embedding_model_scores_by_cosine(embedder):
    reference = embedder.reference
    query = reference.encode_query("Why?")
    expected = reference.similarity(query, one_by_one(reference, INPUTS))[0]
    assert_close(embedder.score("Why?", INPUTS, prompt_name="query"), expected)


@pytest.mark.parametrize("path", [RERANK, "/v2/rerank", "/rerank"])
def test_reranking_matches_the_references_ranks(reranker, path):
    expected = reranker.reference.rank("Why?", INPUTS, top_k=3)
    documents = [{"text": INPUTS[0]}, *INPUTS[1:]]
    results = reranker.post(path, query="Why?", documents=documents, top_n=3)["results"]
    with Client(reranker.grpc_address) as client:
        ranked = client.rerank("Why?", INPUTS, top_n=3)
    order, scores = ([each[key] for each in expected] for key in ("corpus_id", "score"))
    assert [each["index"] for each in results] == [each.index for each in ranked] == order
    assert [each["document"]["text"] for each in results] == [INPUTS[n] for n in order]
    assert_close([each["relevance_score"] for each in results], scores)
    assert_close([each.score for each in ranked], scores)


def test_scores_under_vllms_older_names_and_over_grpc(reranker):
    expected = reranker.reference.predict([("Why?", each) for each in INPUTS])
    data = reranker.post("/score", text_1="Why?", text_2=INPUTS)["data"]
    assert_close([each["score"] for each in data], expected)
    request = pb.ScoreRequest(queries=["Why?"], documents=INPUTS)
    assert_close(reranker.grpc.Score(request).scores, expected)


def test_a_query_is_computed_once_for_its_documents_and_never_across_salts(reranker):
    def cached(documents, salt):
        reply = reranker.post(RERANK, query=texts([70], 5)[0], documents=documents, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached(INPUTS, "ours") == 96 * (len(INPUTS) - 1)
    assert cached(INPUTS[:1], "theirs") == 0


def test_a_document_cannot_write_the_templates_tokens(reranker):
    def tokens(document):
        return reranker.post(SCORE, queries="a", documents=document)["usage"]["prompt_tokens"]

    assert tokens("<end><start>y") == tokens("y") + len("<end><start>")


def test_truncation_cuts_as_the_reference_does(embedder):
    inputs = [*texts([2000, 509, 510, 511, 3]), "a" * 10**6]
    expected = one_by_one(embedder.reference, [each[:2000] for each in inputs], prompt_name="query")
    assert_close(embedder.embed(inputs, truncate_prompt_tokens=-1, prompt_name="query"), expected)
    options = {"truncate_prompt_tokens": 12, "truncation_side": "left", "prompt_name": "query"}
    expected = one_by_one(embedder.reference, [each[-4:] for each in inputs], prompt_name="query")
    assert_close(embedder.embed(inputs, **options), expected)


def test_pairs_of_all_lengths_are_cut_together(reranker):
    documents = [*texts([900, 3, 100, 61, 60]), "<end>" * 30]
    together = reranker.score("Why?", documents, truncate_prompt_tokens=100)
    apart = [reranker.score("Why?", each, truncate_prompt_tokens=100)[0] for each in documents]
    assert_close(together, apart)


def test_truncation_spares_a_pairs_template(reranker):
    query, document = texts([30, 900])
    around = reranker.post(SCORE, queries="a", documents="b")["usage"]["prompt_tokens"] - 2
    for options, kept in [
        ({"truncate_prompt_tokens": around + 100}, (30, 70)),
        ({"truncate_prompt_tokens": around + 20}, (10, 10)),
        ({"truncate_prompt_tokens": -1}, (30, 512 - around - 30)),
        ({"max_tokens_per_query": 4, "max_tokens_per_doc": 9}, (4, 9)),
    ]:
        expected = reranker.reference.predict([(query[: kept[0]], document[: kept[1]])])
        assert_close(reranker.score(query, document, **options), expected)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (EMBED, {}, "input: is required"),
        (EMBED, {"input": []}, "input: must have 1 to 16384 entries"),
        (EMBED, {"input": ["a"] * 16385}, "got 16385"),
        (EMBED, {"input": ["a", []]}, r"input\[1\]: must have at least one token"),
        (EMBED, {"input": ["a", "b" * 511]}, r"input\[1\]: has 513 tokens.*truncate_prompt"),
        (EMBED, {"input": ["a", "b" * 10**6]}, r"input\[1\]: has far more tokens"),
        (EMBED, {"input": [[1], [2**70]]}, r"input\[1\]: .*token id"),
        (EMBED, {"input": [-1]}, r"input\[0\]: .*token id"),
        (EMBED, {"input": [1.5]}, "input: must be a string"),
        (EMBED, {"input": "\ud800"}, "lone surrogate"),
        (EMBED, {"input": "a", "dimensions": 65}, "dimensions: must be from 1 to 64"),
        (EMBED, {"input": "a", "dimensions": 0}, "dimensions: must be from 1 to 64"),
        (EMBED, {"input": "a", "dimension": 8}, "did you mean dimensions"),
        (EMBED, {"input": "a", "prompt_name": "x"}, "prompts: .*query"),
        (EMBED, {"input": ["a", [1]], "prompt_name": "query"}, "prompt_name: is only for texts"),
        (EMBED, {"input": "abc", "truncate_prompt_tokens": 2}, "leaves no room"),
        (EMBED, {"input": "a", "truncate_prompt_tokens": 513}, "at most the context"),
        (EMBED, {"messages": [{"role": "user", "content": "a"}]}, "template"),
        (SCORE, {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "text_1: must be one, or one for"),
        (SCORE, {"text_1": "a", "text_2": ["b", "c" * 600]}, r"text_2\[1\]: has 602"),
        (SCORE, {"text_1": "a"}, "documents: is required"),
        (RERANK, {"query": "a", "documents": []}, "documents: must have 1 to"),
        (RERANK, {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        (RERANK, {"query": "a", "documents": [{"image": "b"}]}, r"documents\[0\]"),
        ("/classify", {"input": "a"}, "no classifier"),
        ("/v1/completions", {"prompt": "a"}, "gives embeddings or scores"),
    ],
)
def test_a_bad_request_is_refused_by_name(embedder, path, body, message):
    assert re.search(message, refusal := embedder.refusal(path, **body)), refusal


def test_a_model_that_generates_names_the_flag(tmp_path):
    with RouterStack(save_toy_tokenizer(tmp_path)) as stack:
        stack.add_shard()
        status, text = stack.request(EMBED, {"input": "a"})
        assert status == 400
        assert "--runner pooling" in text
        with pytest.raises(grpc.RpcError, match="--runner pooling"):
            stack.grpc.Rerank(pb.RerankRequest(query="a", documents=["b"]))


@pytest.mark.parametrize(("kind", "key"), [("embedder", "data"), ("reranker", "results")])
def test_the_banners_request_works(request, kind, key):
    stack = request.getfixturevalue(kind)
    text = banner(Settings(model=MODEL, port=stack.port, runner="pooling"), stack.folder, 1)
    reply = subprocess.check_output(re.search(r"curl .*\\\n.*", text)[0], shell=True)
    assert json.loads(reply)[key]
