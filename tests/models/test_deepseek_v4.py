"""DeepSeek-V4 at its published ratios: the edges of its entries, and what its caches take."""

import json
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

from moesaic.checkpoint.config import config_for, read_config
from moesaic.core.errors import StartupError
from moesaic.core.sequence import SequenceRequest
from moesaic.core.settings import Settings
from moesaic.core.step import MAX_DRAFTS
from moesaic.engine.engine import Engine
from moesaic.runner.memory import plan_memory
from tests.engine.test_host_tier import assert_a_host_hit_is_a_device_hit, rank_with_tier
from tests.gpu import test_family_shapes
from tests.models.test_families import tossed
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import (
    GREEDY,
    assert_matches,
    assert_no_late_compiles,
    generate,
    random_prompts,
    reference_logits,
    tiny_engine,
)
from tests.support.family import SHARED, tiny_families
from tests.support.quantizers import save_quantized
from tests.support.rank_jobs import run_turns
from tests.support.ranks import start_ranks
from tests.support.real_shapes import config_folder

FAMILY = tiny_families()["deepseek_v4"]
# As DeepSeek spells them. transformers saves others.
PUBLISHED = {
    "compress_ratios": [0, 128, 4, 128, 0],
    "num_hash_layers": 1,
    "sliding_window": 128,
    "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128},
}
_SAVED = ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters")


def save_as_published(folder, **changes):
    keys = SHARED | FAMILY.keys | PUBLISHED | changes
    keys = {key: value for key, value in keys.items() if key not in _SAVED}
    model = FAMILY.randomize(FAMILY.build(FAMILY.config(json.loads(json.dumps(keys)))).eval(), 0.2)
    table = model.model.layers[0].mlp.gate.tid2eid
    table[::5, 2] = table[::5, 0]  # nothing forbids that
    FAMILY.save(model, folder)
    del keys["intermediate_size"]
    keys |= {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4"}
    (folder / "config.json").write_text(json.dumps(keys))
    return model


def poisoned(engine):
    """Whatever is read before it is written then shows."""
    for pages in engine.rank.runner.caches.pages:
        pages.fill_(torch.nan)
    return engine


@pytest.fixture(scope="module")
def published(tmp_path_factory, device_type):
    model = save_as_published(folder := tmp_path_factory.mktemp("v4"))
    drafts = {"speculative_tokens": MAX_DRAFTS, "speculative_method": "ngram"}
    limits = {"max_num_batched_tokens": 45, "max_num_seqs": 3, "kv_cache_tokens": 640}
    return model, tiny_engine(folder, device_type, **drafts, **limits).rank


@pytest.fixture
def engine(published):
    yield (engine := poisoned(Engine(published[1], adaptive_speculation=False)))
    assert_no_late_compiles(engine)


def test_prompts_that_end_on_both_sides_of_each_edge(published, engine):
    """The indexer's limit is 12 entries. The second layer of ratio 128 shelves at 144 tokens."""
    prompts = random_prompts([3, 4, 5, 8, 51, 52, 53, 127, 128, 129, 143, 144, 255, 256, 257])
    with mock.patch.object(engine.policy, "vote", return_value=0):
        assert_matches(published[0], prompts, generate(engine, prompts, 2))


def test_texts_that_part_within_an_entry_share_its_first_pages(published, engine):
    """They are admitted together, and later each goes on from the cache."""
    start, *ends = random_prompts([176, 90, 85])
    prompts = [start + end for end in ends]
    results = generate(engine, prompts, 2)
    again = [[*prompt, 7] for prompt in prompts]
    results += generate(engine, again, 2)
    assert [result.cached_tokens for result in results] == [0, 176, 256, 256]
    assert_matches(published[0], prompts + again, results)


def test_every_number_of_accepted_drafts_across_the_edges(published, engine):
    """Step n accepts n drafts. The rejected ones complete entries of 4 and of 128 tokens."""
    (model, rank), [prompt], counts = published, random_prompts([110]), range(MAX_DRAFTS + 1)
    with mock.patch.object(engine.policy, "vote", return_value=0):
        [plain] = generate(engine, [prompt], 160)
    text, state, wanted = prompt + plain.token_ids, rank.runner.slots.state, iter([*counts] * 2)

    def draft(plan, *_):
        for row in plan.decodes:
            first = int(state.lengths[row.slot]) + 1
            drafts = torch.tensor((text + [0] * MAX_DRAFTS)[first : first + MAX_DRAFTS])
            drafts[next(wanted) :] ^= 1
            state.next_tokens[row.slot, 1:] = drafts

    with mock.patch.object(rank.runner, "_draft", draft):
        results = generate(poisoned(Engine(rank, adaptive_speculation=False)), [prompt], 160)
    assert {size - 1 for size in results[0].step_sizes[1:-1]} == set(counts)
    assert_matches(model, [prompt], results)


def test_a_preempted_text_resumes_within_an_entry(published, engine):
    prompts = random_prompts([200, 205, 190])
    with mock.patch.object(engine.policy, "vote", return_value=0):
        assert_matches(published[0], prompts, generate(engine, prompts, 24))
    assert engine.stats().preemptions > 0


def test_a_hit_on_the_host_within_an_entry_gives_the_same_logits_and_drafts(tmp_path, device_type):
    """The hit is at 144 tokens. The head's window still has the key that follows it."""
    save_as_published(tmp_path)
    settings = {"speculative_tokens": 1, "kv_cache_tokens": 320, "max_model_len": 272}
    rank = rank_with_tier(tmp_path, device_type, enforce_eager=True, **settings)
    [prompt], drafted = random_prompts([258]), []

    def next_turn(engine):
        with rank.runner.model.draft_head.register_forward_hook(
            lambda _, arguments, __: drafted.append(arguments[0].clone())
        ):
            return generate(engine, [prompt], 2)

    first_turn = partial(generate, prompts=[prompt[:150]], max_tokens=1)
    assert assert_a_host_hit_is_a_device_hit(rank, first_turn, next_turn).cached_tokens == 144
    assert torch.equal(drafted[0], drafted[len(drafted) // 2])


def test_eight_layers_of_ratio_128_share_a_tensor_and_the_ninth_begins_another(tmp_path):
    model = save_as_published(tmp_path, num_hidden_layers=9, compress_ratios=[128] * 9 + [0])
    engine = poisoned(tiny_engine(tmp_path, enforce_eager=True, max_num_batched_tokens=100))
    prompts = random_prompts([258])
    assert_matches(model, prompts, generate(engine, prompts, 1))
    caches = engine.rank.runner.caches
    assert [pages.shape[1:] for pages in caches.pages_of(0)] == [(1, 32)] * 2
    assert engine.rank.memory.parts["KV cache"] == sum(pages.nbytes for pages in caches.pages)


@pytest.mark.parametrize(("dtype", "itemsize"), [("auto", 2), ("fp8", 1)])
def test_a_token_of_flash_takes_what_its_compression_promises(dtype, itemsize):
    """The MTP head adds nothing that lasts."""
    folder, drafts = config_folder("deepseek-v4-flash"), {"speculative_tokens": 1}
    promised = (21 * (512 + 128) / 4 + 20 * 512 / 128) * itemsize

    def cache_bytes(tokens):
        settings = Settings(
            model=str(folder), kv_cache_dtype=dtype, kv_cache_tokens=tokens, **drafts
        )
        plan = plan_memory(
            config_for(settings, folder), settings, torch.bfloat16, 2**40, on_gpu=True
        )
        return plan.parts["KV cache"]

    assert promised <= (cache_bytes(2**21) - cache_bytes(2**20)) / 2**20 < 1.005 * promised


def test_an_fp8_cache_rounds_keys_and_entries_and_not_their_sources(tmp_path, device_type):
    model, rotate = tiny_model("deepseek_v4"), v4.apply_rotary_pos_emb
    folder, [prompt] = save_tiny_checkpoint("deepseek_v4", tmp_path), random_prompts([70])
    engine = tiny_engine(folder, device_type, kv_cache_dtype="fp8", enforce_eager=True)
    [result] = generate(engine, [prompt], 5)

    def rounding_keys(x, *angles, unsqueeze_dim=1):
        turned = rotate(x, *angles, unsqueeze_dim)
        return turned.to(torch.float8_e4m3fn).float() if x.shape[unsqueeze_dim] == 1 else turned

    ours, exact = (
        torch.stack(result.logits).cpu(),
        reference_logits(model, prompt, result.token_ids),
    )
    with mock.patch.object(v4, "apply_rotary_pos_emb", rounding_keys):
        rounded = reference_logits(model, prompt, result.token_ids)
    assert (ours - rounded).std(1).median() < (ours - exact).std(1).median() / 20


def test_a_checkpoint_that_transformers_saved_and_sigmoid_scores(tmp_path):
    model, prompts = tiny_model("deepseek_v4", scoring_func="sigmoid"), random_prompts([40])
    model.save_pretrained(tmp_path)
    assert_matches(model, prompts, generate(tiny_engine(tmp_path, enforce_eager=True), prompts, 2))


@pytest.mark.slow
def test_the_real_shapes_check_runs_on_a_tiny_one_in_the_published_formats(tmp_path):
    folder, _ = save_quantized("deepseek_v4", tmp_path, "deepseek-mxfp4")
    test_family_shapes.check(FAMILY, folder, 140, max_num_batched_tokens=32, device="cpu")


def test_a_table_that_names_no_expert_is_refused(tmp_path):
    path = save_tiny_checkpoint("deepseek_v4", tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["layers.0.ffn.gate.tid2eid"][500, 1] = 8
    save_file(tensors, path)
    with pytest.raises(StartupError, match=r"ffn.gate.tid2eid holds the index 8, .* 0 to 7"):
        tiny_engine(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("compress_ratios", [0, 2] * 22),
        ("compress_ratios", [0, 4]),
        ("hc_mult", 2),
        ("num_key_value_heads", 2),
        ("head_dim", 192),
        ("o_groups", 5),
        ("qk_rope_head_dim", 256),
        ("scoring_func", "softmax"),
        ("norm_topk_prob", False),
        ("n_shared_experts", 2),
    ],
)
def test_a_variant_is_refused_by_its_key(key, value):
    with pytest.raises(StartupError, match=key):
        read_config(config_folder("deepseek-v4-flash"), {key: value})


def test_a_release_with_dspark_has_no_mtp_head():
    folder = config_folder("deepseek-v4-flash")
    spec = read_config(folder)
    assert spec.draft is not None
    assert read_config(folder, {"dspark_block_size": 5}) == replace(spec, draft=None)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("layout", ["tp8", "dp16+ep"])
def test_many_ranks_with_drafts_and_a_prefix_hit(tmp_path, layout):
    """At tp8, two ranks share each group of the output projection."""
    model = save_as_published(tmp_path, n_routed_experts=16, o_groups=4)
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 48, "speculative_tokens": 3}
    with start_ranks(tmp_path, layout, kv_cache_tokens=512, **settings) as ranks:
        scripts = []
        for seed in range(ranks.layout.dp):
            long, short = random_prompts([120 + seed, 3], seed=seed)
            again = SequenceRequest("again", [*long, 5], 2, GREEDY)
            scripts.append([tossed([long, short], 14), [again]])
        replies = ranks.on_leaders(run_turns, scripts)
    for (first, second), results in zip(scripts, replies, strict=True):
        for request, result in zip(first + second, results, strict=True):
            expected = reference_logits(model, request.prompt_ids, result.token_ids)
            torch.testing.assert_close(torch.stack(result.logits), expected, atol=5e-4, rtol=0)
        assert max(results[0].step_sizes + results[1].step_sizes) > 1
        assert results[-1].cached_tokens >= 112
