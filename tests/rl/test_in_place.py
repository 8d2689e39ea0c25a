"""An update or a wake fills the tensors that graphs hold, and leaves nothing of the old weights."""

import pytest
import torch

from moesaic.core.errors import InvalidRequestError
from moesaic.runner.virtual_memory import Region
from tests.support.adapters import Adapters
from tests.support.checkpoints import tiny_model
from tests.support.engines import (
    assert_matches,
    assert_no_late_compiles,
    generate,
    random_prompts,
    run_all,
    tiny_engine,
)
from tests.support.family import tiny_families
from tests.support.quantizers import save_quantized
from tests.support.trainer import change, saved, stepped, update
from tests.support.vision import (
    TEXT_ONLY,
    picture,
    request_for,
    save_vision_checkpoint,
    transformers_forward,
    transformers_inputs,
)

SMALL = {"max_model_len": 128, "max_num_seqs": 2, "max_num_batched_tokens": 32}
SMALL |= {"kv_cache_tokens": 512, "enable_sleep_mode": True}
EAGER = SMALL | {"enforce_eager": True}
PROMPTS = random_prompts([37, 5])


@pytest.fixture(autouse=True)
def lose_as_a_gpu_does(monkeypatch):
    def release(_, unneeded, backup):
        for each in unneeded:
            assert each.is_contiguous(), "or it would be copied to the host"
            each.zero_()

    monkeypatch.setattr(Region, "release", release)


def check(engine, model):
    results = generate(engine, PROMPTS, 4)
    assert [each.cached_tokens for each in results] == [0, 0]
    assert_matches(model, PROMPTS, results)


def sleep(engine, level):
    asleep = frozenset({"weights", "kv_cache"})
    change(engine, asleep=asleep, sleep_level=level, cache_key=f"after {level}")


def wake(engine):
    change(engine, asleep=frozenset())


def slow_but(quick, cases):
    return [pytest.param(each, marks=[pytest.mark.slow] * (each != quick)) for each in cases]


@pytest.mark.parametrize("family", slow_but("llama", ["llama", "deepseek_v3", "qwen3_next"]))
def test_the_same_graphs_serve_after_an_update_and_a_wake(tmp_path, family, device_type):
    old, save = tiny_model(family), tiny_families()[family].save
    save(old, tmp_path / "old")
    save(new := stepped(old, 1), tmp_path / "new")
    engine = tiny_engine(tmp_path / "old", device_type, speculative_tokens=None, **SMALL)
    graphs = dict(engine.rank.runner._replays)
    check(engine, old)
    update(engine, tmp_path / "new")
    check(engine, new)
    for level in (1, 2):
        sleep(engine, level)
        wake(engine)
        check(engine, new)
    assert engine.rank.runner._replays == graphs
    assert engine.stats().decode_graph_steps
    assert not engine.stats().eager_steps
    assert_no_late_compiles(engine)


@pytest.mark.gpu
def test_a_sleep_gives_the_memory_back(llama):
    engine = tiny_engine(llama[1], "cuda", **EAGER | {"kv_cache_tokens": 2**22})
    held = sum(each.nbytes for each in engine.rank.runner.caches.pages)
    torch.cuda.empty_cache()
    awake = torch.cuda.mem_get_info()[0]
    sleep(engine, 1)
    assert torch.cuda.mem_get_info()[0] - awake >= held
    wake(engine)
    check(engine, llama[0])


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny_families().values(), ids=str)
def test_every_family_takes_an_update_and_wakes_with_it(tmp_path, family):
    family.save(family.model(spread=0.1), tmp_path / "old")
    family.save(new := family.model(), tmp_path / "new")
    engine = tiny_engine(tmp_path / "old", **EAGER)
    generate(engine, PROMPTS, 1)
    update(engine, tmp_path / "new")
    check(engine, new)
    sleep(engine, 2)
    wake(engine)
    check(engine, new)


RECIPES = ["ct-mixed", "ct-mxfp4", "modelopt-mixed", "fp8-tensor", "awq", "gptq"]


@pytest.mark.parametrize("recipe", slow_but("ct-mixed", RECIPES))
def test_a_quantised_model_takes_its_own_format(tmp_path, recipe):
    old, _ = save_quantized("qwen3_moe", tmp_path / "old", recipe, spread=0.04)
    new, twin = save_quantized("qwen3_moe", tmp_path / "new", recipe)
    engine = tiny_engine(old, **EAGER)
    update(engine, new)
    check(engine, twin)
    sleep(engine, 2)
    wake(engine)
    check(engine, twin)


@pytest.mark.slow
def test_a_model_in_act_order_wakes_and_refuses_updates(tmp_path):
    folder, twin = save_quantized("llama", tmp_path, "gptq-act-order")
    engine = tiny_engine(folder, **EAGER)
    sleep(engine, 2)
    wake(engine)
    with pytest.raises(InvalidRequestError, match="act-order"):
        update(engine, folder)
    check(engine, twin)


def test_floats_are_rounded_as_at_a_start(tmp_path):
    old = tiny_model("llama", hidden_size=128, intermediate_size=256)
    folders = saved(old, tmp_path / "old"), saved(stepped(old, 1), tmp_path / "new")
    updated, fresh = (tiny_engine(each, quantization="fp8", **EAGER) for each in folders)
    update(updated, folders[1])
    ours, expected = (each.rank.runner.model.state_dict() for each in (updated, fresh))
    assert torch.float8_e4m3fn in {each.dtype for each in ours.values()}
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


def test_the_host_tier_forgets_the_old_weights_pages(llama, tmp_path):
    model, folder = llama
    engine = tiny_engine(folder, **EAGER | {"kv_cache_tokens": 256, "kv_offloading_size": 0.01})
    engine.rank.copies.copier.memory.wait()
    first, *others = random_prompts([120] * 4)

    def after_eviction():
        for prompt in others:
            generate(engine, [prompt], 1)
        return generate(engine, [first], 2)

    generate(engine, [first], 1)
    after_eviction()
    assert (hits := engine.stats().host_hit_tokens)
    update(engine, saved(new := stepped(model, 1), tmp_path))
    assert_matches(new, [first], after_eviction())
    assert engine.stats().host_hit_tokens == hits


@pytest.mark.slow
def test_adapters_go_on_over_the_new_weights(llama, tmp_path, device_type):
    model, folder = llama
    before = Adapters(model, tmp_path / "before")
    after = Adapters(new := stepped(model, 1), tmp_path / "after")  # with the same factors
    engine = tiny_engine(folder, device_type, enable_sleep_mode=True, **before.settings)
    before.run(engine)
    sleep(engine, 2)
    update(engine, saved(new, tmp_path / "new"))
    wake(engine)
    after.run(engine)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_an_image_is_encoded_again_by_the_new_tower(tmp_path, family):
    new, chat = stepped(save_vision_checkpoint(family, tmp_path), 1), [["See ", picture(24, 32)]]
    engine = tiny_engine(tmp_path, enforce_eager=True, enable_sleep_mode=True)
    run_all(engine, [request := request_for(tmp_path, chat, max_tokens=2, sampling=TEXT_ONLY)])
    update(engine, saved(new, tmp_path / "new"))
    for _ in range(2):
        [result] = run_all(engine, [request])
        inputs, actual = transformers_inputs(tmp_path, chat), torch.stack(result.logits)
        expected = transformers_forward(new, inputs, result.token_ids).logits[0]
        torch.testing.assert_close(actual, expected[:, : actual.shape[1]], atol=1e-3, rtol=0)
        sleep(engine, 2)
        wake(engine)
