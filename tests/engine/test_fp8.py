"""FP8 weights and caches, against transformers."""

import math
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from moesaic.checkpoint.hub import locate_model
from moesaic.core.settings import Settings
from moesaic.kernels import ops
from moesaic.kernels.reference.fp8 import from_fp8, to_fp8
from tests.support.checkpoints import FAMILIES, HYBRIDS, LATENTS, save_tiny_checkpoint, tiny_model
from tests.support.engines import (
    assert_no_late_compiles,
    generate,
    random_prompts,
    reference_logits,
    tiny_engine,
)
from tests.support.fp8 import WIDE, QuantizedInputs, save_fp8_checkpoint
from tests.support.rank_jobs import greedy, run_turns
from tests.support.ranks import start_ranks
from tests.support.served_models import GRANITE
from tests.support.steps import relative_error

LIMITS = {"max_num_batched_tokens": 48, "max_num_seqs": 4, "kv_cache_tokens": 800}


def logits_beside(engine, *references):
    """Of chunked prompts and a prefix hit. A reference takes a prompt and its output."""
    prompts = random_prompts([70, 1, 5, 33])
    results = generate(engine, prompts, 12)
    prompts.append([*prompts[0], 7])
    results += generate(engine, prompts[-1:], 12)
    assert results[-1].cached_tokens == 64
    assert_no_late_compiles(engine)
    ours = torch.stack([row for result in results for row in result.logits]).cpu()
    outputs = [result.token_ids for result in results]
    return ours, *(torch.cat(list(map(each, prompts, outputs))) for each in references)


@pytest.mark.parametrize("family", WIDE)
def test_a_published_checkpoint_gives_transformers_logits(tmp_path, family, device_type):
    folder, twin = save_fp8_checkpoint(family, tmp_path)

    def with_fp8_inputs(*text):
        with QuantizedInputs(twin):
            return reference_logits(twin, *text)

    engine = tiny_engine(folder, device_type, **LIMITS)
    ours, exact, theirs = logits_beside(engine, partial(reference_logits, twin), with_fp8_inputs)
    if device_type == "cpu":
        torch.testing.assert_close(ours, exact, atol=5e-4, rtol=0)
    else:
        assert relative_error(ours, exact) <= 2 * relative_error(theirs, exact) < 0.5


@pytest.mark.parametrize("family", sorted({*FAMILIES, *HYBRIDS, *LATENTS} - WIDE.keys()))
def test_so_does_one_of_any_other_family(tmp_path, family):
    folder, twin = save_fp8_checkpoint(family, tmp_path)
    ours, exact = logits_beside(tiny_engine(folder, **LIMITS), partial(reference_logits, twin))
    torch.testing.assert_close(ours, exact, atol=5e-4, rtol=0)


def through_an_fp8_cache(model, scales=None):
    """Round what enters transformers' cache, or its latents: 5.17 caches V3.2's expanded.

    `scales` has each layer's, for its keys and for its values.
    """

    def rounding(owner, name):
        method = getattr(owner, name)

        def rounded(first, second, *rest, **options):
            own = scales[rest[0] if name == "update" else owner.layer_idx] if scales else (1, 1)
            pair = (
                (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
                for x, scale in zip((first, second), own, strict=True)
            )
            return method(*pair, *rest, **options)

        return mock.patch.object(owner, name, rounded)

    def logits(prompt, output):
        cache = transformers.DynamicCache(config=model.config)
        latents = [(each, "expand_kv") for each in model.modules() if hasattr(each, "expand_kv")]
        with ExitStack() as patches, torch.no_grad():
            for target in latents or [(cache, "update")]:
                patches.enter_context(rounding(*target))
            ids = torch.tensor([[*prompt, *output[:-1]]])
            return model(ids, past_key_values=cache, logits_to_keep=len(output)).logits[0]

    return logits


def scales_of(engine):
    return {n: kind.scales[n] for kind in engine.rank.runner.caches.paged for n in kind.unscaled}


@pytest.mark.parametrize(
    "family", ["llama", "deepseek_v3", "deepseek_v32", "qwen3_5_moe", "gpt_oss", "gemma4_small"]
)
def test_an_fp8_cache_rounds_what_it_holds_and_nothing_else(tmp_path, family, device_type):
    model, folder = tiny_model(family), save_tiny_checkpoint(family, tmp_path)
    engine = tiny_engine(folder, device_type, kv_cache_dtype="FP8_e4m3", **LIMITS)
    references = partial(reference_logits, model), through_an_fp8_cache(model, scales_of(engine))
    ours, exact, rounded = logits_beside(engine, *references)
    # By the median row: a value on the edge between two of FP8's may fall either way.
    assert (ours - rounded).std(1).median() < (ours - exact).std(1).median() / 20


@pytest.mark.parametrize(("keys", "values"), [(2**10, 2**-14), (2**-9, 2**9)])
def test_an_fp8_cache_without_scales_neither_clips_nor_underflows(
    tmp_path, device_type, keys, values
):
    """The model computes the same, but with keys and values far outside of FP8's range."""
    model, path = tiny_model("llama"), save_tiny_checkpoint("llama", tmp_path) / "model.safetensors"
    factors = {"k_proj": keys, "q_proj": 1 / keys, "v_proj": values, "o_proj": 1 / values}
    tensors = load_file(path)
    for name, x in tensors.items():
        tensors[name] = x * (1 if "o_proj.bias" in name else factors.get(name.split(".")[-2], 1))
    save_file(tensors, path)
    engine = tiny_engine(tmp_path, device_type, kv_cache_dtype="fp8", **LIMITS)
    references = partial(reference_logits, model), through_an_fp8_cache(model)
    ours, exact, rounded = logits_beside(engine, *references)
    assert (ours - exact).std(1).median() < 1.2 * (rounded - exact).std(1).median()


def fitted_scales(rank, _):
    return rank.runner.caches.paged[0].scales


@pytest.mark.slow
def test_each_rank_fits_scales_to_its_own_heads_and_shards_agree(tmp_path):
    """The model computes the same, but the first rank's keys are huge and its values tiny."""
    model, path = tiny_model("llama"), save_tiny_checkpoint("llama", tmp_path) / "model.safetensors"
    factors = {"k_proj": 2**12, "q_proj": 2**-12, "v_proj": 2**-14, "o_proj": 2**14}
    tensors = load_file(path)
    for name, x in tensors.items():
        if (part := name.split(".")[-2]) in factors and "o_proj.bias" not in name:
            x.chunk(2, int(part == "o_proj"))[0].mul_(factors[part])
    save_file(tensors, path)
    [prompt] = random_prompts([70])
    with start_ranks(tmp_path, "tp2xdp2", kv_cache_dtype="fp8", **LIMITS) as ranks:
        scales = ranks.on_all(fitted_scales)
        [result], _ = ranks.on_leaders(run_turns, [[[greedy("0", prompt, 24)]]] * 2)
    assert scales[:2] == scales[2:]
    assert scales[0][0].keys > 2**8 * scales[1][0].keys
    exact = reference_logits(model, prompt, result.token_ids)
    rounded = through_an_fp8_cache(model)(prompt, result.token_ids)
    ours = torch.stack(result.logits)
    assert (ours - exact).std(1).median() < 1.2 * (rounded - exact).std(1).median()


def test_no_scales_are_fitted_to_random_weights(tmp_path):
    folder = save_tiny_checkpoint("llama", tmp_path)
    engine = tiny_engine(folder, kv_cache_dtype="fp8", load_format="dummy", enforce_eager=True)
    [pages] = engine.rank.runner.caches.paged
    assert set(pages.scales) == {(1, 1)}


def with_scales(family, folder):
    """Return a tiny model, and its scales by layer. The least of them make its cache clip."""
    model, path = tiny_model(family), save_tiny_checkpoint(family, folder) / "model.safetensors"
    tensors, scales = load_file(path), {}
    for n in range(model.config.get_text_config().num_hidden_layers):
        keys, values = 0.0047 * (n + 1), 0.77 / (1 + 100 * n)
        scales[n] = (keys, keys if "deepseek" in family else values)
        for name in [name for name in tensors if name.endswith(f".{n}.self_attn.o_proj.weight")]:
            if not name.startswith("mtp"):
                tensors[name.replace("o_proj.weight", "k_proj.k_scale")] = torch.tensor(keys)
                tensors[name.replace("o_proj.weight", "v_proj.v_scale")] = torch.tensor(values)
    save_file({name: x.clone() for name, x in tensors.items()}, path)
    return model, scales


@pytest.mark.parametrize(
    ("family", "drafts"), [("llama", 0), ("deepseek_v3", 0), ("qwen3_5_moe", 2)]
)
def test_an_fp8_cache_applies_the_checkpoints_scales(tmp_path, family, drafts, device_type):
    model, scales = with_scales(family, tmp_path)
    settings = LIMITS | {"kv_cache_dtype": "fp8", "speculative_tokens": drafts}
    references = through_an_fp8_cache(model), through_an_fp8_cache(model, scales)
    engine = tiny_engine(tmp_path, device_type, **settings)
    ours, unscaled, scaled = logits_beside(engine, *references)
    assert (ours - scaled).std(1).median() < (ours - unscaled).std(1).median() / 20


def test_two_ranks_apply_the_cache_scales(tmp_path):
    model, scales = with_scales("llama", tmp_path)
    [prompt] = random_prompts([40])
    with start_ranks(tmp_path, "tp2", kv_cache_dtype="fp8", enforce_eager=True) as ranks:
        [[result]] = ranks.on_leaders(run_turns, [[[greedy("a", prompt, 9)]]])
    ours = torch.stack(result.logits)
    unscaled, scaled = (
        through_an_fp8_cache(model, each)(prompt, result.token_ids) for each in (None, scales)
    )
    assert (ours - scaled).std(1).median() < (ours - unscaled).std(1).median() / 20


def fixed_text():
    """About 2,000 tokens of prose that every Python has."""
    from pydoc_data.topics import topics

    return topics["execmodel"][:9000]


def rounded_rows(x):
    return from_fp8(to_fp8(x, 1))


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_granite_quantised_as_it_loads_keeps_its_perplexity():
    """The CPU's kernels leave their inputs alone, so the last run rounds them as a GPU's do."""
    folder = locate_model(Settings(model=GRANITE), with_weights=True)
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(fixed_text())

    def perplexity(**settings):
        engine = tiny_engine(folder, enforce_eager=True, dtype="bfloat16", **settings)
        [result] = generate(engine, [ids], 1, prompt_logprobs=0)
        return math.exp(-sum(each.sampled for each in result.prompt_logprobs) / (len(ids) - 1))

    def rounding_linear(x, weight, linear=torch.nn.functional.linear):
        return linear(rounded_rows(x).to(x.dtype), weight)

    def rounding_fp8_linear(out, x, *rest, linear=ops.fp8_linear):
        linear(out, rounded_rows(x).to(x.dtype), *rest)

    figures = {"bfloat16": perplexity(), "FP8 weights": perplexity(quantization="fp8")}
    with (
        mock.patch.object(ops, "fp8_linear", rounding_fp8_linear),
        mock.patch("moesaic.kernels.reference.experts.F.linear", rounding_linear),
    ):
        figures["and inputs"] = perplexity(quantization="fp8")
        figures["and cache"] = perplexity(quantization="fp8", kv_cache_dtype="fp8")
    print(f"\nPerplexity over {len(ids)} tokens: {figures}")
    assert len(set(figures.values())) == 4
    for name in ("FP8 weights", "and inputs"):
        assert figures[name] == pytest.approx(figures["bfloat16"], rel=0.02)
