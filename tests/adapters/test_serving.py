"""Adapters through the APIs: picked by name, loaded and unloaded, and kept over a failure."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy

import anthropic
import grpc
import numpy as np
import openai
import peft
import pytest

from moesaic.core.shard import ShardKey
from moesaic.engine.loop import EngineLoop
from moesaic.rpc.client import Client, _embed_request, _vectors
from moesaic.rpc.v1 import admin_pb2
from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.adapters import LIMITS, Adapters, edit_config, save_adapter
from tests.support.admin import ADMIN, KEY, METADATA, AdminStack, cached
from tests.support.checkpoints import tiny_model
from tests.support.engines import random_prompts, reference_logits, tiny_engine
from tests.support.pooling import PoolingStack, assert_close, one_by_one, save_embedder, texts
from tests.support.ranks import start_ranks
from tests.support.router_stack import eventually
from tests.support.server import serve

[PROMPT] = random_prompts([40], 256)
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


def is_of(model, tokens, prompt=PROMPT):
    return reference_logits(model, prompt, tokens).argmax(1).tolist() == tokens


def assert_logprobs(model, reply, prompt=PROMPT):
    tokens, ours = tokens_of(reply), reply["choices"][0]["logprobs"]["token_logprobs"]
    logprobs = reference_logits(model, prompt, tokens).log_softmax(1)
    assert ours == pytest.approx(logprobs[range(len(tokens)), tokens].tolist(), abs=5e-4)


def tokens_of(reply):
    return reply["choices"][0]["token_ids"]


def add_engine(stack, folder, key="shard-0"):
    names = {"enable_lora", "lora_modules", "max_loras", "enable_sleep_mode"}
    options = stack.router.settings.model_dump(include=names) | LIMITS | {"enforce_eager": True}
    engine = tiny_engine(folder / "base", **options)
    stack.add_shard(key, EngineLoop(engine))
    eventually(lambda: ShardKey(key) in stack.call(lambda: stack.router.shard_keys))
    return engine


@contextmanager
def serving(llama, **settings):
    options = {"enable_lora": True, "lora_modules": [f"odd={llama.root / 'odd'}"], "max_loras": 1}
    options["served_model_name"] = "base"
    with AdminStack(llama.root / "base", **options | settings) as stack:
        yield stack


def refusal(stack, path, body):
    status, text = stack.request(path, body, ADMIN)
    return status, json.loads(text)["error"]["message"]


def test_every_api_picks_an_adapter_by_its_name(llama):
    with serving(llama) as stack:
        add_engine(stack, llama.root)
        for name, model in (("odd", llama.models["odd"]), ("base", llama.models[""])):
            reply = stack.sample(PROMPT, model=name, n=2)
            assert reply["model"] == name
            assert all(is_of(model, choice["token_ids"]) for choice in reply["choices"])
            request = pb.GenerateRequest(
                model=name, token_ids={"ids": PROMPT}, max_tokens=4, sampling={"temperature": 0}
            )
            assert [*stack.grpc.Generate(request).choices[0].token_ids] == tokens_of(reply)
        url, chat = f"http://127.0.0.1:{stack.port}", [{"role": "user", "content": "Hello"}]
        ours = openai.OpenAI(base_url=f"{url}/v1", api_key="-")
        theirs = anthropic.Anthropic(base_url=url, api_key="-")
        assert [(x.id, x.parent) for x in ours.models.list()] == [("base", None), ("odd", "base")]
        said = {}
        for name in ("odd", "base"):
            one = ours.chat.completions.create(
                model=name, messages=chat, max_tokens=8, temperature=0
            )
            greedy = {"model": name, "extra_body": {"temperature": 0}}
            other = theirs.messages.create(messages=chat, max_tokens=8, **greedy)
            third = ours.responses.create(input=chat, max_output_tokens=8, **greedy)
            assert one.model == other.model == third.model == name
            said[name] = {one.choices[0].message.content, other.content[0].text, third.output_text}
        assert len(said["odd"]) == len(said["base"]) == 1 < len(said["odd"] | said["base"])
        status, message = refusal(stack, "/v1/completions", {"model": "od", "prompt": "a"})
        assert (status, "'odd'" in message) == (404, True)
        assert str(llama.root / "odd") not in stack.request("/server_info")[1]


def test_adapters_come_and_go_while_requests_run(llama):
    def load(name, source, **fields):
        return stack.do(LOAD, {"lora_name": name, "lora_path": str(llama.root / source), **fields})

    with serving(llama) as stack, ThreadPoolExecutor(2) as pool:
        engine = add_engine(stack, llama.root)
        assert load("new", "wide")["message"].startswith("Success")
        assert is_of(llama.models["wide"], tokens_of(stack.sample(PROMPT, model="new")))
        # One runs, and one waits for the only slot.
        early = [pool.submit(stack.sample, PROMPT, 80, model=name) for name in ("odd", "new")]
        eventually(lambda: len(engine.scheduler._open) == 2)
        load("new", "few", load_inplace=True)
        stack.admin.UnloadLoraAdapter(
            admin_pb2.UnloadLoraAdapterRequest(lora_name="odd"), metadata=METADATA
        )
        late = stack.sample(PROMPT, model="new")
        assert is_of(llama.models["few"], tokens_of(late))
        assert not cached(late)
        for source, reply in zip(("odd", "wide"), early, strict=True):
            assert is_of(llama.models[source], tokens_of(reply.result()))
        assert refusal(stack, "/v1/completions", {"model": "odd", "prompt": "a"})[0] == 404
        stack.do(UNLOAD, {"lora_name": "new"})
        assert not engine.rank.runner.adapters.on_host
        assert [x["id"] for x in stack.do("/v1/models", None)["data"]] == ["base"]


def test_a_refused_load_changes_nothing(llama, tmp_path):
    edit_config(shutil.copytree(llama.root / "wide", tmp_path / "bad"), r=2)
    good = str(llama.root / "wide")
    with serving(llama) as stack:
        add_engine(stack, llama.root)
        for name, path, cause in (
            ("odd", str(tmp_path / "bad"), "The adapter odd: .* but its config says 2"),
            ("x", str(tmp_path), "The adapter x: cannot read"),
            ("x", "/" + "x" * 999, "The adapter x: .* is no folder"),
            ("x", "/a\0b", "The adapter x: "),
            ("base", good, "the model's own name"),
        ):
            request = {"lora_name": name, "lora_path": path, "load_inplace": True}
            with pytest.raises(grpc.RpcError, match=cause) as error:
                stack.admin.LoadLoraAdapter(
                    admin_pb2.LoadLoraAdapterRequest(**request), metadata=METADATA
                )
            assert error.value.code() is grpc.StatusCode.INVALID_ARGUMENT
        body = {"lora_name": "odd", "lora_path": good}
        assert "has already been loaded" in refusal(stack, LOAD, body)[1]
        assert stack.request(LOAD, body)[0] == 401
        assert refusal(stack, UNLOAD, {"lora_name": "x"})[0] == 404
        assert stack.state.serial == 0
        assert is_of(llama.models["odd"], tokens_of(stack.sample(PROMPT, model="odd")))
    with serving(llama, enable_lora=False, lora_modules=[]) as stack:
        assert "--enable-lora" in refusal(stack, LOAD, body)[1]


def test_a_new_group_takes_over_the_adapters_and_their_requests(llama, tmp_path, caplog):
    lost = shutil.copytree(llama.root / "few", tmp_path / "lost")
    with serving(llama) as stack, ThreadPoolExecutor(1) as pool:
        first = add_engine(stack, llama.root)
        stack.do(LOAD, {"lora_name": "kept", "lora_path": str(llama.root / "wide")})
        stack.do(LOAD, load_lost := {"lora_name": "lost", "lora_path": str(lost)})
        edit_config(lost, lora_alpha=12.0)
        step = first.step
        first.step = lambda: step() if first.stats().step_tokens < 45 else 1 / 0
        reply = pool.submit(stack.sample, PROMPT, 20, model="kept")
        eventually(lambda: not stack.call(lambda: stack.router.ready))
        add_engine(stack, llama.root, "second")
        assert is_of(llama.models["wide"], tokens_of(reply.result()))
        # Files that have changed cost only their own adapter.
        assert refusal(stack, "/v1/completions", {"model": "lost", "prompt": "a"})[0] == 404
        assert "no longer holds the files that were loaded" in caplog.text
        stack.do(LOAD, load_lost | {"load_inplace": True})
        assert is_of(llama.models["few"], tokens_of(stack.sample(PROMPT, model="lost")))


def test_adapters_outlast_a_sleep_and_follow_new_weights(llama, tmp_path):
    updated = deepcopy(llama.models["odd"])
    for name, weight in updated.named_parameters():
        weight.data *= 1 if ".lora_" in name else 1.2
    deepcopy(updated).unload().save_pretrained(tmp_path)
    with serving(llama, enable_sleep_mode=True) as stack:
        add_engine(stack, llama.root)
        assert_logprobs(llama.models["odd"], stack.sample(PROMPT, model="odd"))
        stack.do("/sleep?level=2")
        stack.do(LOAD, {"lora_name": "new", "lora_path": str(llama.root / "wide")})
        stack.do("/wake_up")
        for name, source in (("odd", "odd"), ("new", "wide")):
            assert_logprobs(llama.models[source], stack.sample(PROMPT, model=name))
        stack.load(tmp_path)
        assert_logprobs(updated, stack.sample(PROMPT, model="odd"))


@pytest.mark.slow
def test_embeddings_match_sentence_transformers_with_the_adapter(tmp_path):
    reference, inputs = save_embedder(tmp_path, mode="lasttoken"), texts([3, 70, 20])
    expected, body = {"base": one_by_one(reference, inputs)}, reference[0].auto_model
    config = {"target_modules": "all-linear", "task_type": "FEATURE_EXTRACTION"}
    save_adapter(body, tmp_path / "a", **config)
    peft.PeftModel.from_pretrained(body, tmp_path / "a")  # it changes the body in place
    expected["a"] = one_by_one(reference, inputs)
    assert abs(expected["a"] - expected["base"]).max() > 0.05
    options = {"enable_lora": True, "lora_modules": [f"a={tmp_path / 'a'}"]}
    with (
        PoolingStack(tmp_path, served_model_name="base", **options) as stack,
        ThreadPoolExecutor(2) as pool,
    ):
        for _ in range(2):  # the second finds its pages cached
            found = pool.map(lambda name: stack.embed(inputs, model=name), expected)
            for ours, theirs in zip(found, expected.values(), strict=True):
                assert_close(ours, theirs)
        request = _embed_request(inputs, {"model": "a"})
        assert_close(np.array(_vectors(stack.grpc.Embed(request))), expected["a"])


@pytest.mark.slow
def test_all_ranks_keep_an_adapter_that_one_shard_still_needs(tmp_path):
    (model := tiny_model("qwen3_moe")).save_pretrained(base := tmp_path / "base")
    adapters, prompts = Adapters(model, tmp_path), random_prompts([9, 12, 20, 7], 256)
    options = {"enable_lora": True, "max_loras": 1}
    with (
        start_ranks(base, "tp2xdp2+ep", enforce_eager=True, **LIMITS | options) as ranks,
        AdminStack(base, **options) as stack,
        ThreadPoolExecutor(4) as pool,
    ):
        stack.add_ranks(ranks)
        for name in (names := ["wide", "odd", "few"]):
            stack.do(LOAD, {"lora_name": name, "lora_path": str(tmp_path / name)})
        replies = [
            pool.submit(stack.sample, x, 30, model=n) for x, n in zip(prompts, names, strict=False)
        ]
        eventually(
            lambda: (
                sum(x.waiting + x.running for x in stack.run(stack.router.fetch_stats()).values())
                == 3
            )
        )
        for name in names:
            stack.do(UNLOAD, {"lora_name": name})
        for name, prompt, reply in zip(names, prompts, replies, strict=False):
            assert is_of(adapters.models[name], tokens_of(reply.result()), prompt)


@pytest.mark.slow
def test_a_real_server_survives_a_killed_rank_after_its_adapter_was_overwritten(llama, tmp_path):
    def check(server, **sources):
        for name, source in sources.items():
            body = {"model": name, "prompt": PROMPT, "temperature": 0, "return_token_ids": True}
            reply = server.post("/v1/completions", body | {"logprobs": 0, "max_tokens": 4})
            assert_logprobs(llama.models[source], reply)

    def groups(server):
        lines = map(json.loads, server.log.splitlines())
        return [each["rank_pids"] for each in lines if each["message"] == "A group is ready"]

    folder = shutil.copytree(llama.root / "odd", tmp_path / "a")
    modules = f"a={folder}", json.dumps({"name": "w", "path": str(llama.root / "wide")})
    flags = f"""--max-loras=2 --max-cpu-loras=8 --max-num-seqs=4 --max-model-len=64 -tp=2
        --enforce-eager --admin-key={KEY} --log-format=json --enable-lora --lora-modules""".split()
    with serve(llama.root / "base", *flags, *modules, timeout_s=600) as server:
        check(server, a="odd", w="wide")
        with Client(server.grpc_address) as client:
            reply = client.generate(PROMPT, model="w", max_tokens=4, temperature=0)
            assert is_of(llama.models["wide"], [*reply.choices[0].token_ids])
        shutil.copytree(llama.root / "few", folder, dirs_exist_ok=True)
        server.headers |= ADMIN
        server.post(LOAD, {"lora_name": "a", "lora_path": str(folder), "load_inplace": True})
        [pids] = groups(server)
        [rank] = [each for each in server.processes() if each.pid == pids[-1]]
        rank.kill()
        server.wait_until(lambda: len(groups(server)) == 2, 600)
        server.wait_until(lambda: server.request("GET", "/health")[0] == 200)
        check(server, a="few", w="wide")
