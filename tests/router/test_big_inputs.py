"""An oversized prompt costs little, and a big one delays no small one."""

import threading

import grpc
import openai
import pytest

from moesaic.core.errors import InvalidRequestError
from moesaic.router.request.executors import BIG_INPUT
from moesaic.router.request.prompts import PromptEncoder
from moesaic.rpc.v1 import inference_pb2 as pb
from moesaic.text.chats import Chat, Message
from tests.support.router_stack import PATIENCE_S, eventually
from tests.support.toy_tokenizer import END

LONG_CONTEXT = 50_000


@pytest.fixture
def tokenised(monkeypatch):
    """The lengths of the texts that reached a tokenizer."""
    lengths = []

    def record(owner, name):
        original = getattr(owner, name)

        def recording(self, text, **options):
            lengths.append(len(text))
            return original(self, text, **options)

        monkeypatch.setattr(owner, name, recording)

    record(PromptEncoder, "_encode_text")
    return lengths


def test_text_that_certainly_cannot_fit_is_never_tokenised(stack, tokenised):
    text = "1 " * 500_000
    with pytest.raises(openai.BadRequestError, match=r"prompt: .* context of 128"):
        stack.complete(prompt=text)
    with pytest.raises(openai.BadRequestError, match=r"messages: .* context of 128"):
        stack.chat(messages=[{"role": "user", "content": text}])
    with pytest.raises(grpc.RpcError, match=r"prompt: .* context of 128"):
        stack.grpc.Generate(pb.GenerateRequest(text=text))
    assert tokenised == []


@pytest.mark.parametrize("kind", ["text", "chat", "quoted chat"])
def test_counting_stops_soon_after_a_long_context(toy_folder, tokenised, kind):
    text = "<end>" * (kind == "quoted chat") + "1 " * 10 * LONG_CONTEXT
    prompt = text if kind == "text" else Chat((Message("user", text),))
    with pytest.raises(InvalidRequestError, match="far more tokens"):
        PromptEncoder.load(toy_folder).encode(prompt, LONG_CONTEXT)
    assert 0 < sum(tokenised) < 3 * LONG_CONTEXT


def test_text_that_is_counted_in_slices_keeps_its_ids_and_its_exact_count(toy_folder):
    encoder, fitting = PromptEncoder.load(toy_folder), LONG_CONTEXT - 1
    assert encoder.encode("<end>" * fitting, LONG_CONTEXT).ids == (END,) * fitting
    with pytest.raises(InvalidRequestError, match=f"has {fitting + 9} tokens"):
        encoder.encode("<end>" * (fitting + 9), LONG_CONTEXT)


def test_a_batch_ends_at_its_first_prompt_that_is_too_long(stack, tokenised):
    with pytest.raises(openai.BadRequestError, match="has 130 tokens"):
        stack.complete(prompt=["x" * 130] * 5)
    assert tokenised == [130]


@pytest.mark.parametrize(
    ("path", "body", "problem"),
    [
        ("completions", {"prompt": [None] * 200}, "has 200 tokens"),
        ("completions", {"prompt": ["a", *[None] * 1024]}, "at most 1024 prompts"),
        ("chat/completions", {"messages": [None] * 200}, "200 messages cannot fit"),
    ],
)
def test_a_list_is_measured_before_its_entries_are_read(stack, path, body, problem):
    status, text = stack.request(f"/v1/{path}", body)
    assert status == 400
    assert problem in text


def test_grpc_counts_messages_before_it_reads_them(stack):
    with pytest.raises(grpc.RpcError, match="200 messages cannot fit"):
        stack.grpc.Generate(pb.GenerateRequest(chat={"messages": [{}] * 200}))


def test_big_inputs_share_one_thread_and_hold_up_no_small_one(stack, monkeypatch):
    encode, threads, release = PromptEncoder.encode, [], threading.Event()

    def held_if_big(self, prompt, *rest):
        if len(prompt) >= BIG_INPUT:
            threads.append(threading.current_thread())
            release.wait(PATIENCE_S)
        return encode(self, prompt, *rest)

    monkeypatch.setattr(PromptEncoder, "encode", held_if_big)
    request = pb.TokenizeRequest(text="a" * BIG_INPUT)
    big = [stack.grpc.Tokenize.future(request) for _ in range(3)]
    eventually(lambda: threads)
    assert len(stack.grpc.Tokenize(pb.TokenizeRequest(text="a" * 5000)).token_ids) == 5000
    assert not any(call.done() for call in big)
    release.set()
    assert [len(call.result().token_ids) for call in big] == [BIG_INPUT] * 3
    assert len(set(threads)) == 1
