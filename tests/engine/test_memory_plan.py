import pytest
import torch

from moesaic.checkpoint.config import config_for
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.runner.budget import memory_budget
from moesaic.runner.footprint import GIB
from moesaic.runner.memory import plan_memory
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import tiny_engine
from tests.support.real_shapes import config_folder

HYBRID = {"model": "qwen3.5-35b-a3b", "language_model_only": True}


def plan(gib, model="llama-3.1-8b", **settings):
    settings = Settings(model=model, **settings)
    config = config_for(settings, config_folder(model))
    return plan_memory(config, settings, torch.bfloat16, gib * GIB, on_gpu=True)


def test_the_cache_takes_what_is_left():
    memory = plan(72)
    assert memory.parts["weights"] == 2 * 8_030_261_248  # the published count
    assert 0 <= 72 * GIB - sum(memory.parts.values()) < 16 * 128 * 1024
    assert memory.capacity.max_model_len == 131_072
    assert plan(72, enforce_eager=True).capacity.cache_tokens > memory.capacity.cache_tokens


def test_windows_give_way_to_a_long_context():
    """A token takes 800 KiB in this model's windows, and 80 in its full layers."""
    gemma = {"model": "gemma-4-31b-it-nvfp4", "language_model_only": True}
    for gib, settings in ((120, {}), (64, {"max_model_len": 262_144})):
        memory = plan(gib, **gemma, **settings)
        full, window = (16 * each.num_pages for each in memory.capacity.page_groups)
        assert memory.capacity.max_model_len == full == 262_144
        assert memory.parts["KV cache"] == (80 * full + 800 * window) << 10
        assert 0 <= gib * GIB - sum(memory.parts.values()) < 16 * 800 << 10
    full, window = plan(120, **gemma, max_model_len=8192).capacity.page_groups
    assert full.num_pages == window.num_pages


def test_the_default_context_shrinks_to_the_cache():
    capacity = plan(22).capacity
    assert 0 < capacity.max_model_len == capacity.cache_tokens < 131_072
    assert capacity.max_model_len > plan(22, max_num_batched_tokens=8192).capacity.max_model_len
    assert (capacity.max_step_tokens, plan(72).capacity.max_step_tokens) == (2048, 8192)


@pytest.mark.parametrize(
    ("gib", "settings", "message"),
    [
        (12, {}, r"needs \d+\.\d+ GiB \(weights 14\.96.*12\.00 GiB.*weights alone"),
        (22, {"max_model_len": 100_000}, r"KV cache 12\.21.*--max-model-len"),
        (22, {"kv_cache_tokens": 100_000}, "--kv-cache-tokens"),
        (72, {"state_slots": 8}, "needs recurrent layers"),
        (72, {"model": "qwen3.5-35b-a3b", "state_slots": 256}, r"states 16\.41.*--state-slots"),
        (72, {"max_model_len": 200_000}, "limit is 131072"),
        (72, {"max_model_len": 100, "kv_cache_tokens": 64}, "holds only 64"),
    ],
)
def test_a_plan_that_cannot_fit_names_the_setting(gib, settings, message):
    with pytest.raises(StartupError, match=message):
        plan(gib, **settings)


def test_states_that_are_short_limit_the_sequences_and_leave_room_for_snapshots():
    roomy, tight = (plan(gib, **HYBRID, speculative_tokens=3) for gib in (135, 75))
    assert roomy.capacity.max_sequences == 256 < roomy.capacity.num_states
    assert 32 <= tight.capacity.max_sequences < tight.capacity.num_states < 64
    each = tight.parts["states"] / tight.capacity.num_states / 2**20
    assert each == pytest.approx(60 + 3.28 + 3.77, abs=0.01)  # matrices, ring and backlog, once


def test_states_leave_room_for_a_context_that_was_asked_for():
    capacity = plan(71, **HYBRID, max_model_len=200_000, max_num_seqs=2).capacity
    assert (capacity.max_model_len, capacity.max_sequences) == (200_000, 2)


MISTRAL = {"hf_overrides": {"architectures": ["MistralForCausalLM"], "sliding_window": 4096}}


def test_a_cache_does_not_bound_the_context_if_every_layer_has_a_window():
    for settings in (MISTRAL, MISTRAL | {"max_model_len": 131_072}):
        capacity = plan(22, **settings).capacity
        assert [group.window for group in capacity.page_groups] == [4096]
        assert capacity.cache_tokens < capacity.max_model_len == 131_072
    assert plan(22, **MISTRAL, kv_cache_tokens=4000).capacity.max_model_len == 4000


def test_a_window_that_no_sequence_can_pass_is_dropped():
    assert plan(22, **MISTRAL, max_model_len=4096) == plan(22, max_model_len=4096)


def test_what_windows_do_not_need_goes_to_the_other_layers():
    kinds = ["sliding_attention", "full_attention"] * 16
    overrides = MISTRAL["hf_overrides"] | {"sliding_window": 128, "layer_types": kinds}
    mixed, plain = plan(72, hf_overrides=overrides, max_num_seqs=32), plan(72, max_num_seqs=32)
    full, sliding = mixed.capacity.page_groups
    assert 32 * 128 + 8192 < 16 * sliding.num_pages < 32_768
    assert 1.9 < mixed.capacity.cache_tokens / plain.capacity.cache_tokens < 2
    assert mixed.parts["KV cache"] == (full.num_pages + sliding.num_pages) * 16 * 64 * 1024
    assert 0 <= 72 * GIB - sum(mixed.parts.values()) < 16 * 64 * 1024


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granitemoe", {}),
        ("smollm3", {"max_num_seqs": 4}),  # its window's group is the smaller
        ("qwen3_5_moe", {"speculative_tokens": 2}),
        ("deepseek_v32", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    ],
)
def test_the_plan_counts_what_is_allocated(tmp_path, family, options):
    options = options | {"dtype": "bfloat16", "enforce_eager": True}
    rank = tiny_engine(save_tiny_checkpoint(family, tmp_path), **options).rank
    runner, parts = rank.runner, rank.memory.parts
    states = runner.caches.states
    groups = range(len(runner.capacity.page_groups))
    pages = [part for group in groups for part in runner.caches.pages_of(group)]
    assert parts.get("states", 0) == sum(part.nbytes for part in states)
    assert parts["weights"] == sum(weight.nbytes for weight in runner.model.parameters())
    assert parts["KV cache"] == sum(part.nbytes for part in pages)


@pytest.mark.parametrize(("limit", "bounded"), [(f"{2 * GIB + 5}\n", True), ("max\n", False)])
def test_the_cpu_budget_keeps_within_a_container(tmp_path, monkeypatch, limit, bounded):
    (cgroup := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (cgroup / "memory.max").write_text(limit)
    monkeypatch.setattr("moesaic.host.memory._ROOT", tmp_path)
    assert (memory_budget(torch.device("cpu"), 0.9) == 5) == bounded
