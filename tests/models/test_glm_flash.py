"""GLM-5.3-Flash: the edges of its pools, its published form, and its rarer keys."""

import json
import re
from dataclasses import replace
from math import prod

import pytest
import torch
from safetensors.torch import load_file

from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.names import stored_tensors
from moesaic.core.errors import StartupError
from moesaic.core.sequence import SequenceRequest
from moesaic.layers.decoder import Decoder
from tests.models.test_families import Tiny, prompts_of, tossed
from tests.models.test_glm import DRAFTS, check, formats_of
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import (
    GREEDY,
    assert_matches,
    generate,
    reference_logits,
    tiny_engine,
)
from tests.support.family import tiny_families
from tests.support.fp8 import load_twin, quantize_checkpoint
from tests.support.rank_jobs import run_turns
from tests.support.ranks import start_ranks
from tests.support.real_shapes import config_folder

FAMILY = tiny_families()["glm5_next"]
slow = pytest.mark.slow


def tiny_with(folder, **keys):
    return Tiny(replace(FAMILY, keys=FAMILY.keys | keys), folder)


@pytest.mark.parametrize(
    ("pool", "top_k"), [(4, 8), pytest.param(16, 16, marks=slow), pytest.param(1, 8, marks=slow)]
)
def test_prompts_end_on_both_sides_of_a_pools_edge_and_of_the_limit(
    tmp_path, device_type, pool, top_k
):
    """Chunks of seven tokens cut pools at every place. With the MTP head, whose pools differ."""
    tiny = tiny_with(tmp_path, index_kpool=pool, index_topk=top_k)
    limits = {"max_num_batched_tokens": 7, "max_num_seqs": 2, "enforce_eager": True}
    engine = tiny_engine(tmp_path, device_type, **limits, **DRAFTS)
    edges = pool, top_k + pool, top_k + 3 * pool
    prompts = prompts_of(sorted({edge + side for edge in edges for side in (-1, 0, 1)} - {0}))
    assert_matches(tiny.model, prompts, generate(engine, prompts, 3))


@pytest.mark.parametrize("drafts", [3, pytest.param(15, marks=slow)])
def test_every_number_of_drafts_is_accepted_at_every_place_in_a_pool(tmp_path, device_type, drafts):
    """The drafts are right up to a chosen one, and the context is past the indexer's limit."""
    tiny, output = tiny_with(tmp_path, index_topk=8), 4 * (drafts + 1) * (drafts + 2) // 2 + 24
    settings = {"speculative_tokens": drafts, "adaptive_speculation": False, "max_num_seqs": 1}
    settings |= {"max_num_batched_tokens": 32, "hf_overrides": {"max_position_embeddings": 1024}}
    engine, [prompt] = tiny_engine(tmp_path, device_type, **settings), prompts_of([13])
    [plain] = generate(engine, [prompt], output + drafts)
    runner, text = engine.rank.runner, [*prompt, *plain.token_ids]
    wanted = {place: list(range(drafts + 1)) for place in range(4)}
    run, state = runner._run, runner.slots.state

    def draft_as_wanted(work, inputs, *rest):
        run(work, inputs, *rest)
        if work == runner.drafter.propose and int(inputs.draft_index[0]) == drafts:
            slot = int(inputs.slots[0])
            length = int(state.lengths[slot])
            left = wanted[length % 4]
            right = left.pop() if left else 0
            guesses = [id_ ^ (n >= right) for n, id_ in enumerate(text[length + 1 :][:drafts])]
            state.next_tokens[slot, 1 : 1 + len(guesses)] = torch.tensor(guesses)

    runner._run = draft_as_wanted
    [result] = generate(engine, [prompt], output)
    assert_matches(tiny.model, [prompt], [result])
    ends = torch.tensor(result.step_sizes).cumsum(0).tolist()
    seen = {(end % 4, size) for end, size in zip(ends, result.step_sizes[1:], strict=False)}
    assert seen == {(place, 1 + n) for place in range(4) for n in range(drafts + 1)}


def test_block_fp8_as_published(tmp_path):
    """Its own list of what stays in 16 bits, which names the sparse layers by their numbers."""
    published = json.loads((config_folder("glm-5.3-flash") / "config.json").read_text())
    exact = published["quantization_config"]["modules_to_not_convert"]
    sizes = {"hidden_size": 256, "q_lora_rank": 144, "moe_intermediate_size": 160, "spread": 0.04}
    sizes |= {"layer_types": None, "mlp_layer_types": None, "indexer_types": None}
    folder = save_tiny_checkpoint("glm5_next", tmp_path / "fp8", **sizes)
    names = load_file(folder / "model.safetensors").keys()
    for name in ("hc_attn_fn", "self_attn.k_conv1d.weight", "self_attn.f_b_proj.weight"):
        assert f"model.language_model.layers.0.{name}" in names
    # Here the MTP head is the fifth layer.
    exact = [name.replace("layers.45.", "layers.4.") for name in exact if "layers.4." not in name]
    plain = "|".join(re.escape(name.removeprefix("model.")) + r"\b" for name in exact)
    quantize_checkpoint(folder, tmp_path / "twin", plain, modules_to_not_convert=exact)
    rank = check(folder, load_twin(tmp_path / "twin"), **DRAFTS)
    attention = {name for name in formats_of(rank) if name.endswith(("out", "projection", "query"))}
    assert attention == {"stack.sublayers.6.op.out", "draft_head.stack.sublayers.0.op.out"}


def test_the_published_model_caches_what_its_pools_promise():
    spec = read_config(config_folder("glm-5.3-flash"))
    assert spec.token_bytes(2) == {None: 11 * (512 + 128 // 4) * 2}
    stored = stored_tensors(Decoder(replace(spec, runs_draft=True))).values()
    assert round(sum(prod(each.shape) for each in stored) / 1e10) == 32


def test_the_plan_counts_its_pages_and_states(tmp_path):
    folder = save_tiny_checkpoint("glm5_next", tmp_path)
    rank = tiny_engine(folder, enforce_eager=True, kv_cache_dtype="fp8", **DRAFTS).rank
    caches, parts = rank.runner.caches, rank.memory.parts
    pages = caches.pages_of(0)
    assert parts["KV cache"] == sum(each.nbytes for each in pages)
    assert parts["states"] == sum(each.nbytes for each in caches.states)


def test_an_fp8_cache_only_rounds(tmp_path, device_type):
    """Within the indexer's limit, where rounding cannot change the choice."""
    tiny, [prompt] = tiny_with(tmp_path, index_topk=64), prompts_of([50])
    engine = tiny_engine(tmp_path, device_type, kv_cache_dtype="fp8", enforce_eager=True)
    [result] = generate(engine, [prompt], 8)
    for layer in tiny.model.get_decoder().layers[1:3]:
        layer.self_attn.kv_a_layernorm.register_forward_hook(
            lambda _, __, latent: latent.to(torch.float8_e4m3fn).float()
        )
    expected = reference_logits(tiny.model, prompt, result.token_ids)
    assert (torch.stack(result.logits).cpu() - expected).std(1).median() < 2e-3


def test_a_checkpoint_with_transformers_own_names_serves(tmp_path):
    model = tiny_model("glm5_next", linear_attn_config={"head_dim": 32, "gate_lower_bound": -2.0})
    model.save_pretrained(tmp_path, save_original_format=False)
    assert check(tmp_path, model).runner.model.vision is None


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"index_kpool": 3}, "index_kpool must divide"),
        ({"index_topk": 2050}, "index_kpool must divide"),
        ({"index_kpool_compress": False}, "index_kpool_compress is False"),
        ({"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail is False"),
        ({"qk_rope_head_dim": 64}, "qk_rope_head_dim is 64"),
        ({"mla_use_nope": False}, "mla_use_nope is False"),
        ({"mhc": False}, "mhc is False"),
        ({"hc_mult": 2}, "hc_mult is 2"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"linear_attn_config": {"gate_lower_bound": -6}}, "gate_lower_bound"),
        ({"linear_attn_config": {"safe_gate": False}}, "safe_gate is False"),
        ({"linear_attn_config": {"use_full_rank_gate": True}}, "use_full_rank_gate"),
        ({"linear_attn_config": {"head_dim": 96}}, "head_dim is 96"),
        ({"layer_types": ["linear_attention"] * 45}, "no layer of sparse attention"),
        ({"indexer_types": ["full"] * 7 + ["shared"] * 38}, "layer 7 would reuse"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_variant_is_refused_by_its_key(keys, said):
    with pytest.raises(StartupError, match=said):
        read_config(config_folder("glm-5.3-flash"), keys)


@slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("layout", ["tp8", "dp16+ep"])
def test_many_ranks_with_drafts_and_a_prefix_hit(tmp_path, layout):
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads", "linear_num_heads"), 8)
    tiny = tiny_with(tmp_path, n_routed_experts=16, **heads)
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "enforce_eager": layout != "tp8"}
    with start_ranks(tmp_path, layout, **tiny.settings(drafts=True) | limits) as ranks:
        scripts = []
        for seed in range(ranks.layout.dp):
            long, short = prompts_of([65 + seed % 8, 3], seed)
            again = SequenceRequest("again", [*long, 5], 2, GREEDY)
            scripts.append([tossed([long, short], 14), [again]])
        replies = ranks.on_leaders(run_turns, scripts)
    for (first, second), results in zip(scripts, replies, strict=True):
        tiny.assert_logits(first + second, results)
        assert results[-1].cached_tokens == 64
    assert max(size for results in replies for size in results[0].step_sizes) > 1
