"""`moesaic.LLM` in front of a scripted shard."""

import asyncio
import io
import json
import pickle
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby

import numpy as np
import pytest
from tqdm import tqdm

from moesaic import (
    LLM,
    InputError,
    LoRARequest,
    SamplingParams,
    StructuredOutputsParams,
    TokensPrompt,
)
from moesaic.core.errors import MoesaicError, StartupError
from tests.support.offline import echo, save_weightless, scripted_groups
from tests.support.router_stack import eventually
from tests.support.toy_tokenizer import END, GO, HELLO, NO, NOW, RTH, TEMPLATE, WORLD, chat_ids


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = save_weightless(tmp_path_factory.mktemp("model"), chat_template=TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_k": 20}))
    with pytest.MonkeyPatch.context() as monkeypatch:
        shard = scripted_groups(monkeypatch, max_model_len=512)
        with LLM(folder, load_format="dummy", max_num_seqs=8) as llm:
            yield llm, shard


@pytest.fixture
def llm(started, shard):
    return started[0]


@pytest.fixture
def shard(started):
    started[1].reset()
    started[1].script = echo
    return started[1]


def texts(outputs):
    return [output.outputs[0].text for output in outputs]


def test_an_output_has_vllms_fields(llm, shard):
    shard.say(HELLO, WORLD, END)
    [output] = llm.generate("Hi")
    [choice] = output.outputs
    assert (output.prompt, output.prompt_token_ids, output.finished) == ("Hi", [*b"Hi"], True)
    assert (choice.text, choice.token_ids) == ("Hello world", [HELLO, WORLD, END])
    assert (choice.finish_reason, choice.stop_reason, choice.logprobs) == ("stop", None, None)
    assert pickle.loads(pickle.dumps(output)) == output


@pytest.mark.parametrize(
    "prompts",
    [
        ["ab"],
        ("ab",),
        np.array(["ab"]),
        {"prompt": "ab"},
        [97, 98],
        [[97, 98]],
        np.array([[97, 98]]),
        [TokensPrompt(prompt_token_ids=np.array([97, 98]))],
    ],
)
def test_prompts_in_every_form(llm, prompts):
    assert texts(llm.generate(prompts)) == ["ab"]


def test_no_prompts_give_no_outputs(llm):
    assert llm.generate([]) == llm.chat([]) == []


def test_outputs_keep_their_order_while_shared_prefixes_run_together(llm, shard):
    rng = random.Random(0)
    prompts = [rng.choice("abcde") * 200 + f"{n:08}" for n in range(300)]
    assert texts(llm.generate(prompts)) == [prompt[-8:] for prompt in prompts]
    firsts = [request.prompt_ids[0] for request in shard.submitted]
    assert len([*groupby(firsts)]) == 5


def test_the_models_defaults_apply_only_without_sampling_params(llm, shard):
    llm.generate("a")
    llm.generate("a", SamplingParams(top_p=0.5))
    seen = [(r.sampling.temperature, r.sampling.top_k, r.max_tokens) for r in shard.submitted]
    assert seen == [(0.6, 20, 16), (1.0, 0, 16)]


def test_each_prompt_may_have_its_own_params(llm, shard):
    params = [
        SamplingParams(seed=np.int64(7), logit_bias={np.int64(5): 2.0}, stop_token_ids={3}),
        SamplingParams(structured_outputs=StructuredOutputsParams(choice=("x", "y"))),
    ]
    llm.generate(["a", {"prompt": "b", "cache_salt": "s"}], params, priority=[1, -1])
    first, second = sorted(shard.submitted, key=lambda request: request.prompt_ids[0])
    assert (first.sampling.seed, first.sampling.logit_bias, first.priority) == (7, ((5, 2.0),), 1)
    assert 3 in first.stop_token_ids
    assert (bool(first.grammar), bool(second.grammar), bool(second.cache_salt)) == (0, 1, 1)
    with pytest.raises(ValueError, match="has 2 entries for 1 prompts"):
        llm.generate("a", params)


@pytest.mark.parametrize(("most", "sent"), [(10_000, 510), (None, 510), (5, 5)])
def test_max_tokens_is_cut_to_the_context(llm, shard, most, sent):
    llm.generate("ab", SamplingParams(max_tokens=most))
    assert shard.submitted[0].max_tokens == sent


@pytest.mark.parametrize(
    ("params", "text", "reasons"),
    [
        ({"stop": "rth"}, "Go no", ("stop", "rth")),
        ({"stop_token_ids": [RTH]}, "Go no", ("stop", RTH)),
        ({"max_tokens": 1}, "Go", ("length", None)),
        ({"detokenize": False}, "", ("stop", None)),
    ],
)
def test_endings(llm, shard, params, text, reasons):
    shard.say(GO, NO, RTH, NOW, END)
    [choice] = llm.generate("a", SamplingParams(**params))[0].outputs
    assert (choice.text, (choice.finish_reason, choice.stop_reason)) == (text, reasons)


def test_logprobs_are_by_token_id(llm, shard):
    shard.say(GO, ord("B"))
    [choice] = llm.generate("a", SamplingParams(logprobs=2, max_tokens=2))[0].outputs
    first, second = ([(k, v.rank, v.decoded_token) for k, v in x.items()] for x in choice.logprobs)
    assert first == [(GO, None, "Go"), (65, 1, "A"), (66, 2, "B")]
    assert second == [(66, 2, "B"), (65, 1, "A")]
    assert choice.cumulative_logprob == -1.0


def test_more_choices_than_one_request_holds(llm, shard):
    [output] = llm.generate("ab", SamplingParams(n=300, seed=1))
    assert [choice.index for choice in output.outputs] == [*range(300)]
    assert len({(request.sampling.seed, request.choice) for request in shard.submitted}) == 300


def test_chats_alone_and_in_batches(llm):
    chat = [{"role": "user", "content": "Hi"}]
    [output] = llm.chat(chat)
    assert (output.prompt, output.prompt_token_ids) == (
        "<start>user:Hi<end><start>",
        chat_ids("user:Hi"),
    )
    from_parquet = np.array(chat, dtype=object)
    assert texts(llm.chat([chat, from_parquet, tuple(chat)])) == texts([output]) * 3
    begun = [*chat, {"role": "assistant", "content": "Well"}]
    assert llm.chat(begun, continue_final_message=True)[0].prompt.endswith("assistant:Well")


def test_a_chats_reasoning_stays_in_its_text(tmp_path, monkeypatch):
    shard = scripted_groups(monkeypatch)
    shard.say([*b"<think>Hm</think>Yes", END])
    template = TEMPLATE + "{% if never %}<think></think>{% endif %}"
    with LLM(save_weightless(tmp_path), load_format="dummy", chat_template=template) as llm:
        outputs = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=50))
    assert texts(outputs) == ["<think>Hm</think>Yes"]


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        ("x" * 600, "no room for output"),
        ([10**6], "outside the vocabulary"),
        (None, "must be a string"),
        ("\ud800", "lone surrogate"),
        ({"prompt": "a", "prompt_embeds": 1}, "prompt_embeds: is none of"),
        ({"prompt": "a", "multi_modal_data": {"audio": 1}}, "only images"),
    ],
)
def test_a_bad_prompt_is_named_before_the_others_have_run(llm, shard, bad, problem):
    shard.say()  # no sequence ever ends
    with pytest.raises(InputError, match=f"In input 400, .*{problem}") as raised:
        llm.generate(["fine"] * 400 + [bad])
    assert raised.value.index == 400
    shard.script = echo
    assert texts(llm.generate("next")) == ["next"]
    eventually(lambda: not shard.open)


@pytest.mark.parametrize(
    "params",
    [{"temperature": -1}, {"n": 0}, {"max_tokens": 0}, {"logprobs": 21}, {"top_k": "5"}],
)
def test_bad_params_are_refused_as_they_are_built(params):
    with pytest.raises(ValueError, match=f"^{min(params)}: "):
        SamplingParams(**params)


def test_ctrl_c_ends_a_call_and_keeps_the_model(llm, shard, request):
    shard.say()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupt():
        eventually(lambda: len(shard.open) == 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b", "c"])
    eventually(lambda: not shard.open)
    shard.script = echo
    assert texts(llm.generate("next")) == ["next"]


def test_an_adapter_needs_room(llm):
    with pytest.raises(InputError, match="enable_lora=True"):
        llm.generate("a", lora_request=LoRARequest("x", 1, "folder"))


def test_a_sleeping_model_refuses_calls(llm):
    with pytest.raises(ValueError, match=r"^level: "):
        llm.sleep(3)
    llm.sleep()
    with pytest.raises(ValueError, match=r"^tags"):
        llm.wake_up(["wieghts"])
    llm.wake_up(["weights"])
    with pytest.raises(MoesaicError, match="asleep"):
        llm.generate("a")
    llm.wake_up()
    assert (llm.is_sleeping(), texts(llm.generate("a"))) == (False, ["a"])


def test_calls_from_threads_and_from_within_an_event_loop(llm):
    async def in_a_notebook():
        return llm.generate("cell")

    assert texts(asyncio.run(in_a_notebook())) == ["cell"]
    with ThreadPoolExecutor(4) as threads:
        assert [texts(each)[0] for each in threads.map(llm.generate, "abcd")] == [*"abcd"]


def test_the_progress_bar_counts_choices(llm, capsys):
    shown = io.StringIO()
    llm.generate(["a", "b"], SamplingParams(n=3), use_tqdm=partial(tqdm, file=shown))
    assert "6/6" in shown.getvalue()
    assert "tokens/s" in shown.getvalue()
    llm.generate("a", use_tqdm=False)
    assert not capsys.readouterr().err


def test_a_seed_repeats_a_programs_samples(tmp_path, monkeypatch):
    shard, folder = scripted_groups(monkeypatch), save_weightless(tmp_path)
    for seed in (1, 1, 2):
        with LLM(folder, load_format="dummy", seed=seed) as llm:
            llm.generate(["a", "a"])
    seeds = [request.sampling.seed for request in shard.submitted]
    assert seeds[:2] == seeds[2:4]
    assert len(set(seeds)) == 4


def test_closing_ends_open_calls_and_refuses_later_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")  # no concern of a model without a port
    shard = scripted_groups(monkeypatch)
    shard.say()
    llm = LLM(save_weightless(tmp_path), load_format="dummy")
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(llm.generate, "a")
        eventually(lambda: shard.open)
        llm.close()
        with pytest.raises(MoesaicError, match="has been closed"):
            call.result()
    with pytest.raises(MoesaicError, match="has been closed"):
        llm.generate("a")
    llm.close()


def test_vllms_arguments_are_read_as_its_flags(tmp_path, monkeypatch):
    scripted_groups(monkeypatch)
    arguments = {
        "tokenizer": save_weightless(tmp_path),
        "trust_remote_code": True,
        "quantization": None,
        "swap_space": 4,
        "cpu_offload_gb": 0,
        "enable_prefix_caching": False,
        "max_model_len": np.int64(100),
        "served_model_name": ["a", "b"],
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
    }
    with LLM(model=tmp_path, load_format="dummy", **arguments) as llm:
        settings = llm.settings
    assert (settings.enable_prefix_caching, settings.max_model_len) == (False, 100)
    assert (settings.model_names, settings.speculative_tokens) == (("a", "b"), 3)
    with pytest.raises(StartupError, match=r"(?s)nearest is --tensor-parallel-size.*pipeline"):
        LLM(tmp_path, tensor_paralel_size=2, pipeline_parallel_size=2)
