"""`LLM` and `run-batch` with real ranks, against transformers."""

import os
import signal
import sys
import threading

import psutil
import pytest
import torch

from moesaic import LLM, SamplingParams
from moesaic.cli import run
from moesaic.core.errors import MoesaicError, StartupError
from tests.support.checkpoints import tiny_model
from tests.support.llms import GREEDY, assert_greedy
from tests.support.offline import completion_line, read_lines, write_lines
from tests.support.router_stack import eventually
from tests.support.server import is_alive, running, wait_until
from tests.support.toy_tokenizer import VOCAB_SIZE, save_toy_tokenizer
from tests.support.trainer import saved, stepped

QUICK = {"enforce_eager": True, "kv_cache_tokens": 4096, "dtype": "float32", "device": "cpu"}
FLAGS = [f"--{name}={value}" for name, value in QUICK.items()]
PROMPTS = ["Go north", "A much longer prompt, which fills more than one page of the cache."]


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3_moe", vocab_size=VOCAB_SIZE)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return save_toy_tokenizer(folder)


def ranks(root=None):
    children = psutil.Process(root).children()
    return [x for x in children if is_alive(x) and "moesaic.offline.rank_process" in x.cmdline()]


@pytest.mark.parametrize(
    "layout",
    [
        {},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param(
            {"data_parallel_size": 2, "enable_expert_parallel": True}, marks=pytest.mark.slow
        ),
        pytest.param({"groups": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_outputs_match_transformers_and_del_ends_the_ranks(model, folder, layout):
    llm = LLM(folder, **QUICK, **layout)
    chat = [{"role": "user", "content": "Hello"}]
    outputs = llm.generate(PROMPTS, GREEDY) + llm.chat(chat, GREEDY)
    for output in outputs:
        assert_greedy(model, output)
    assert outputs[-1].prompt == llm.get_tokenizer().apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )
    with pytest.raises(ValueError, match="vocabulary"):  # which must leave no reference to it
        llm.generate([10**6])
    assert len(ranks()) == (2 if layout else 1)
    del llm
    assert not ranks()


@pytest.mark.slow
def test_a_model_sleeps_takes_new_weights_and_leaves_its_device(
    model, folder, tmp_path, monkeypatch, device_type
):
    def assert_holds_its_cache(holds):
        """On a card that nothing else uses. The cache is most of its share, a half."""
        if device_type == "cuda":
            free, total = torch.cuda.mem_get_info()
            assert (at_first - free > total / 4) == holds

    at_first = torch.cuda.mem_get_info()[0] if device_type == "cuda" else 0
    on_a_card = {"device": "cuda", "dtype": "float32", "gpu_memory_utilization": 0.5}
    settings = on_a_card | {"kv_offloading_size": 0} if device_type == "cuda" else QUICK
    saved(new := stepped(model, 1), tmp_path / "new")
    monkeypatch.chdir(tmp_path)
    with LLM(folder, **settings, enable_sleep_mode=True) as llm:
        assert_greedy(model, llm.generate(PROMPTS, GREEDY)[1])
        assert_holds_its_cache(True)
        llm.sleep(level=2)
        assert_holds_its_cache(False)
        llm.wake_up(["weights"])
        llm.reload_weights("new")
        with pytest.raises(MoesaicError, match="asleep"):
            llm.generate("Hi")
        llm.wake_up()
        assert_greedy(new, llm.generate(PROMPTS, GREEDY)[1])
        [rank] = ranks()
        rank.kill()
        assert_greedy(new, llm.generate(PROMPTS, GREEDY)[1])
        assert_holds_its_cache(True)
    assert_holds_its_cache(False)
    assert not ranks()


@pytest.mark.slow
def test_a_call_outlives_its_rank(model, folder):
    with LLM(folder, **QUICK) as llm:
        params = SamplingParams(**vars(GREEDY) | {"max_tokens": 150})
        [first] = ranks()
        first.suspend()
        threading.Timer(0.5, first.kill).start()
        for output in llm.generate(PROMPTS, params):
            assert_greedy(model, output)
        assert first not in ranks()


@pytest.mark.slow
def test_a_model_that_does_not_fit_is_refused_and_leaves_nothing(folder):
    with pytest.raises(StartupError, match="kv-cache-tokens"):
        LLM(folder, **QUICK | {"kv_cache_tokens": 2**40})
    assert not ranks()


SCRIPT = """
import os, sys, time
from moesaic import LLM, SamplingParams

llm = LLM(sys.argv[1], device="cpu", enforce_eager=True, kv_cache_tokens=4096)
llm.generate("Hi")
print("Loaded:", sorted({"ray", "torch"} & sys.modules.keys()), flush=True)
while not os.path.exists(sys.argv[2]):
    time.sleep(0.1)
"""


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True])
def test_a_plain_script_needs_no_ray_and_takes_its_rank_along(folder, tmp_path, killed):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with running(sys.executable, script, folder, tmp_path / "end") as program:
        program.wait_for_line("Loaded: []")
        [rank] = ranks(program.process.pid)
        assert not any("/ray/" in each.path for each in rank.memory_maps())
        os.kill(program.process.pid, signal.SIGKILL) if killed else (tmp_path / "end").touch()
        assert program.wait() == -signal.SIGKILL * killed
        wait_until(lambda: not is_alive(rank))
        assert "Traceback" not in program.log


@pytest.mark.slow
def test_a_local_batch_that_is_killed_ends_as_transformers_would(model, folder, tmp_path):
    body = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    prompts = [f"{n} and {n * n}" for n in range(600)]
    source = write_lines(tmp_path / "in", [completion_line(x, x, **body) for x in prompts])
    output, journal = tmp_path / "out", tmp_path / "out.partial"
    words = list(map(str, ["run-batch", "-i", source, "-o", output, "--model", folder, *FLAGS]))
    with running(sys.executable, "-m", "moesaic", *words, "--max-num-seqs=2") as program:
        program.wait_until(lambda: journal.exists() and journal.read_text().count("\n") > 5)
        program.signal(signal.SIGKILL)
        program.wait()
        eventually(lambda: not program.processes())
    before = journal.read_bytes().splitlines()[:-1]
    assert run(words) == 0
    assert set(before) < set(output.read_bytes().splitlines())
    results = read_lines(output)
    assert [each["custom_id"] for each in results] == prompts
    for prompt, result in list(zip(prompts, results, strict=True))[::20]:
        new = result["response"]["body"]["choices"][0]["token_ids"]
        logits = model(torch.tensor([[*prompt.encode(), *new[:-1]]])).logits
        assert new == logits[0, -8:].argmax(-1).tolist()
