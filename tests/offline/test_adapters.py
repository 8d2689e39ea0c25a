"""Adapters in `LLM` and `run-batch`, against PEFT."""

import shutil
from dataclasses import replace

import pytest
import torch

from moesaic import InputError, LoRARequest
from moesaic.cli import run
from moesaic.llm import adapters
from tests.support.adapters import save_adapter
from tests.support.checkpoints import tiny_model
from tests.support.llms import GREEDY, assert_greedy, llm_of
from tests.support.offline import completion_line, echo, scripted_groups, write_lines
from tests.support.pooling import assert_close
from tests.support.router_stack import RouterStack
from tests.support.toy_tokenizer import VOCAB_SIZE, save_toy_tokenizer
from tests.support.trainer import saved

PROMPT = "A prompt that fills more than one page of the cache."


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def models(root):
    base = tiny_model("llama", vocab_size=VOCAB_SIZE)
    save_toy_tokenizer(saved(base, root / "base"))
    ranks = {"a": 4, "b": 7}
    return {"base": base} | {x: save_adapter(base, root / x, r, r=r) for x, r in ranks.items()}


@pytest.fixture(scope="module")
def llm(root, models):
    with llm_of(root / "base", enable_lora=True, lora_modules=[f"named={root / 'b'}"]) as llm:
        yield llm


def test_each_prompt_gets_its_adapter_even_if_names_and_ids_repeat(llm, root, models):
    loras = [*(LoRARequest("x", 1, root / name) for name in "ab"), None, LoRARequest("named")]
    outputs = llm.generate([PROMPT] * 4, GREEDY, lora_request=loras)
    for name, output in zip(["a", "b", "base", "b"], outputs, strict=True):
        assert_greedy(models[name], output)
    [output] = llm.chat([{"role": "user", "content": "Hi"}], GREEDY, lora_request=loras[0])
    assert_greedy(models["a"], output)


def test_new_files_are_read_for_a_new_id_or_in_place(llm, root, models, tmp_path):
    first = LoRARequest("policy", 1, tmp_path)
    for files, lora, expected in [
        ("a", first, "a"),
        ("b", first, "a"),
        ("b", replace(first, lora_int_id=2), "b"),
        ("b", replace(first, load_inplace=True), "b"),
    ]:
        shutil.copytree(root / files, tmp_path, dirs_exist_ok=True)
        assert_greedy(models[expected], *llm.generate(PROMPT, GREEDY, lora_request=lora))


def test_only_recent_adapters_stay_and_a_call_may_use_more(llm, root, models, monkeypatch):
    monkeypatch.setattr(adapters, "KEPT", 1)
    loras = [LoRARequest("step", n, root / name) for n, name in enumerate("aba")]
    outputs = llm.generate([PROMPT] * 3, GREEDY, lora_request=loras)
    for name, output in zip("aba", outputs, strict=True):
        assert_greedy(models[name], output)
    assert_greedy(models["b"], *llm.generate(PROMPT, GREEDY, lora_request=loras[1]))
    assert llm._service.router.adapters.all().keys() == {"named", adapters.served_name(loras[1])}


def test_a_bad_adapter_is_named(llm, root):
    for lora, problem in [
        (LoRARequest("wrong", 1, root / "base"), "wrong.*adapter_config.json"),
        (LoRARequest("absent"), "'absent' needs a lora_path"),
        ("a", "must be moesaic.LoRARequest"),
    ]:
        with pytest.raises(InputError, match=problem):
            llm.generate("Hi", lora_request=lora)


@pytest.mark.slow
def test_embeddings_under_adapters(root, models):
    with llm_of(root / "base", enable_lora=True, runner="pooling") as llm:
        outputs = llm.embed([PROMPT] * 2, lora_request=[LoRARequest("a", 1, root / "a"), None])
    for name, output in zip(["a", "base"], outputs, strict=True):
        with torch.no_grad():
            found = models[name](torch.tensor([output.prompt_token_ids]), output_hidden_states=True)
        last = found.hidden_states[-1][0, -1]
        assert_close(output.outputs.embedding, (last / last.norm()).numpy())


@pytest.mark.parametrize("local", [False, True])
def test_a_batch_resumes_unless_an_adapter_that_it_uses_has_changed(
    root, models, tmp_path, monkeypatch, capsys, local
):
    lines = [completion_line(n, "Hi", model=x) for n, x in enumerate(["tuned", None] * 2)]
    source, module = write_lines(tmp_path / "in", lines), f"tuned={tmp_path / 'tuned'}"

    def sent(files, *flags):
        shutil.copytree(root / files, tmp_path / "tuned", dirs_exist_ok=True)
        words = ["run-batch", f"-i={source}", f"-o={tmp_path / 'out'}", *flags]
        if local:
            shard = scripted_groups(monkeypatch)
            run([*words, f"--model={root / 'base'}", "--enable-lora", f"--lora-modules={module}"])
        else:
            with RouterStack(root / "base", enable_lora=True, lora_modules=[module]) as stack:
                (shard := stack.add_shard()).script = echo
                run([*words, f"--server={stack.url}", "--max-concurrency=1"])
        return [request.adapter for request in shard.submitted]

    assert sent("a") == ["", "", "tuned", "tuned"]
    assert sent("b") == []
    assert "results of another model, adapter" in capsys.readouterr().err
    write_lines(source, lines[1:2])
    assert sent("a", "--keep-matching") == []
    write_lines(source, lines[1::2])
    assert sent("b") == [""]
