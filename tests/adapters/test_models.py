"""Mixed batches give PEFT's logits."""

import shutil
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from moesaic.core.sequence import SequenceRequest
from moesaic.kernels import ops
from moesaic.kernels.triton import adapters as triton_adapters
from moesaic.layers import updates
from tests.kernels.conftest import adjust_the_interpreter
from tests.support.adapters import ATTENTION, Adapters, edit_config, save_adapter
from tests.support.checkpoints import save_hybrid, tiny_model
from tests.support.engines import (
    GREEDY,
    assert_matches,
    assert_no_late_compiles,
    generate,
    random_prompts,
    reference_logits,
    run_all,
    tiny_engine,
)
from tests.support.family import tiny_families
from tests.support.fp8 import save_fp8_checkpoint
from tests.support.plain_head import random_head
from tests.support.quantizers import save_quantized
from tests.support.served_models import SMOL
from tests.support.vision import (
    TEXT_ONLY,
    picture,
    request_for,
    save_vision_checkpoint,
    transformers_forward,
    transformers_inputs,
)


def slow_but(names, *quick):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in names]


def saved(name, root, **sizes):
    family = tiny_families()[name]
    family.save(model := family.model(**sizes), root / "base")
    return model


def serving(root, name, **settings):
    modules = {name: str(root / name)}
    options = {"enable_lora": True, "lora_modules": modules, "enforce_eager": True}
    return tiny_engine(root / "base", **options | settings)


def check_one(root, name, reference, **settings):
    prompts = random_prompts([19, 6], 256)
    results = generate(serving(root, name, **settings), prompts, 3, adapter=name)
    assert_matches(reference, prompts, results)


@pytest.mark.parametrize("name", slow_but(tiny_families(), "qwen3_next"))
def test_every_family_matches_peft(name, tmp_path, device_type):
    adapters = Adapters(saved(name, tmp_path), tmp_path)
    options = adapters.settings | {"language_model_only": True, "max_loras": 2}
    engine = tiny_engine(tmp_path / "base", device_type, **options)
    adapters.run(engine)
    assert engine.stats().eager_steps == 0
    assert_no_late_compiles(engine)


def test_a_step_without_adapters_runs_the_same_kernels_as_on_a_server_without(llama):
    def kernels(engine):
        with torch.profiler.profile() as profile:
            results = generate(engine, random_prompts([40, 3], 256), 3)
        return [event.name for event in profile.events()], torch.stack(results[0].logits)

    plain = {key: value for key, value in llama.settings.items() if "lora" not in key}
    engine = tiny_engine(llama.root / "base", **llama.settings)
    llama.run(engine, seed=1)
    (ours, logits), (theirs, expected) = (
        kernels(engine),
        kernels(tiny_engine(llama.root / "base", **plain)),
    )
    assert ours == theirs
    assert torch.equal(logits, expected)


@pytest.mark.parametrize(
    "recipe", slow_but(["fp8", "ct-int4", "ct-nvfp4", "ct-mixed", "gptq-act-order"], "ct-mixed")
)
def test_quantised_bases(recipe, tmp_path):
    if recipe == "fp8":
        folder, twin = save_fp8_checkpoint("qwen3_moe", tmp_path)
    else:
        folder, twin = save_quantized("qwen3_moe", tmp_path, recipe)
    adapters = Adapters(twin, tmp_path, spread=0.03)
    adapters.run(tiny_engine(folder, enforce_eager=True, **adapters.settings), [5, 20, 9, 7], 2)


@pytest.mark.slow
def test_a_step_past_the_graphs_adapts_each_rows_last_token(tmp_path, device_type):
    adapters = Adapters(saved("qwen3_moe", tmp_path), tmp_path)
    sizes = {"max_num_batched_tokens": 2400, "max_model_len": 512, "enforce_eager": True}
    engine = tiny_engine(tmp_path / "base", device_type, **adapters.settings | sizes)
    adapters.run(engine, [400, 399, 380, 410, 300, 333], 2)
    assert_no_late_compiles(engine)


@pytest.mark.parametrize("recipe", slow_but(["plain", "ct-int4"], "plain"))
def test_the_error_in_bfloat16_is_within_twice_pefts_own(recipe, llama, tmp_path, device_type):
    folder, adapters = llama.root / "base", llama
    if recipe != "plain":  # a token takes every expert, or one near tie would outweigh the rounding
        folder, twin = save_quantized("qwen3_moe", tmp_path, recipe, num_experts_per_tok=4)
        adapters = Adapters(twin, tmp_path, spread=0.03)
    options = adapters.settings | {"dtype": "bfloat16", "enforce_eager": device_type == "cpu"}
    engine, requests = tiny_engine(folder, device_type, **options), adapters.requests()
    narrow = {name: deepcopy(model).bfloat16() for name, model in adapters.models.items()}
    ours, theirs = dict.fromkeys(narrow, 0), dict.fromkeys(narrow, 0)
    for request, result in zip(requests, run_all(engine, requests), strict=True):
        name, text = request.adapter, (request.prompt_ids, result.token_ids)
        exact = reference_logits(adapters.models[name], *text)
        ours[name] += (torch.stack(result.logits).cpu() - exact).square().sum()
        theirs[name] += (reference_logits(narrow[name], *text) - exact).square().sum()
    for name in narrow:
        assert ours[name].sqrt() <= 2 * theirs[name].sqrt(), name


@pytest.mark.slow
def test_the_triton_kernels_read_what_the_loader_packs(tmp_path, monkeypatch):
    """The CPU's engine would take the reference, which accepts more layouts."""
    adjust_the_interpreter(monkeypatch)
    for name in ("add_updates", "mark_routes", "tile_pairs"):
        monkeypatch.setattr(ops, name, getattr(triton_adapters, name))
    adapters = Adapters(saved("qwen2_moe", tmp_path, num_hidden_layers=1), tmp_path)
    adapters.run(
        tiny_engine(tmp_path / "base", enforce_eager=True, **adapters.settings), [2] * 4, 1
    )


@pytest.mark.slow
def test_an_mtp_head_drafts_for_adapters(tmp_path, device_type):
    save_hybrid(model := tiny_model("qwen3_5_moe"), random_head(model), tmp_path / "base")
    adapters = Adapters(model, tmp_path)
    drafts = {"speculative_tokens": 2, "speculative_method": "mtp", "adaptive_speculation": False}
    options = adapters.settings | drafts | {"language_model_only": True}
    adapters.run(engine := tiny_engine(tmp_path / "base", device_type, **options))
    assert sum(engine.stats().drafted)
    assert_no_late_compiles(engine)


@pytest.mark.slow
def test_adapters_read_images_and_share_their_embeddings(tmp_path, device_type):
    model = save_vision_checkpoint("qwen3_5", folder := tmp_path / "base")
    adapters, chat = Adapters(model, tmp_path), [["Look: ", picture(24, 32), "and say"]]
    engine = tiny_engine(folder, device_type, **adapters.settings | {"max_num_batched_tokens": 72})
    request, inputs = request_for(folder, chat, "", 3, TEXT_ONLY), transformers_inputs(folder, chat)
    requests = [replace(request, id=f"-{name}", adapter=name) for name in adapters.models]
    for own, result in zip(adapters.models.values(), run_all(engine, requests), strict=True):
        own = own if own is model else own.get_base_model()
        actual = torch.stack(result.logits).cpu()
        expected = transformers_forward(own, inputs, result.token_ids).logits[0]
        torch.testing.assert_close(actual, expected[:, : actual.shape[1]], atol=1e-3, rtol=0)
    assert engine.stats().images_encoded == 1


def test_ranks_and_alphas_by_layer(llama, tmp_path):
    shutil.copytree(llama.root / "base", tmp_path / "base")
    patterns = {
        "rank_pattern": {"k_proj": 24, r"^model\.layers\.1\.mlp\.up_proj": 1},
        "alpha_pattern": {"1.self_attn.q_proj": 40, "proj": 1000},
    }
    config = {"target_modules": [*ATTENTION, "up_proj"], "r": 4} | patterns
    reference = save_adapter(llama.models[""], tmp_path / "a", **config)
    check_one(tmp_path, "a", reference, max_lora_rank=24)


@pytest.mark.parametrize("kind", slow_but(["all-linear", "down", "swapped", "single"], "single"))
def test_the_forms_of_experts_adapters(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(updates, "_MOST_LONE_PAIRS", 8)
    model, folder = (
        saved("qwen3_moe", tmp_path, moe_intermediate_size=32, mlp_only_layers=[]),
        tmp_path / "a",
    )
    both = {
        "target_modules": [],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    if kind == "all-linear":  # PEFT gives gate and up together rank 32
        reference = save_adapter(model, folder, r=16, target_modules="all-linear")
    elif kind == "down":
        reference = save_adapter(model, folder, **both | {"target_parameters": ["down_proj"]})
    elif kind == "swapped":  # with this, PEFT takes outputs for inputs, as it once always did
        for layer in model.model.layers:
            layer.mlp.experts.is_transposed = True
        reference = save_adapter(model, folder, **both)
        for name, module in reference.named_modules():
            if name.endswith("experts"):
                module.get_base_layer().is_transposed = False
    else:
        reference = save_single_experts(model, folder)
    check_one(tmp_path, "a", reference)


def save_single_experts(model, folder):
    """Write an adapter as for transformers 4, with a module for each expert. Return it merged."""
    save_adapter(model, folder, r=4, lora_alpha=6, target_modules=["q_proj"])
    merged, tensors = deepcopy(model), {}
    for n, layer in enumerate(merged.model.layers):
        gates, ups = layer.mlp.experts.gate_up_proj.data.chunk(2, 1)
        stacks = {"gate": gates, "up": ups, "down": layer.mlp.experts.down_proj.data}
        for name, stack in stacks.items():
            for expert, weight in list(enumerate(stack))[name == "up" :]:
                a, b = torch.randn(4, weight.shape[1]) / 8, torch.randn(len(weight), 4) / 8
                module = f"base_model.model.model.layers.{n}.mlp.experts.{expert}.{name}_proj"
                tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
                weight += 6 / 4 * b @ a
    save_file(tensors, folder / "adapter_model.safetensors")
    return merged


def test_files_as_others_save_them(llama, tmp_path):
    """In 16 bits, with a BOM and CRLF, an untrained tower, and keys that we do not know."""
    shutil.copytree(llama.root / "base", tmp_path / "base")
    reference = save_adapter(llama.models[""], tmp_path / "a", target_modules=ATTENTION)
    for name, weight in reference.named_parameters():
        if ".lora_" in name:
            weight.data = weight.data.bfloat16().float()
    tensors = load_file(path := tmp_path / "a" / "adapter_model.safetensors")
    tower = "base_model.model.visual.blocks.0.attn.qkv"
    tensors |= {
        f"{tower}.lora_A.weight": torch.ones(8, 4),
        f"{tower}.lora_B.weight": torch.zeros(4, 8),
    }
    save_file({name: x.bfloat16() for name, x in tensors.items()}, path)
    config = edit_config(tmp_path / "a", unsloth_fixed=True)
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    check_one(tmp_path, "a", reference)


@pytest.mark.slow
def test_adapters_that_were_trained_on_smollm2(tmp_path, device_type):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32").eval()
    tokenizer, models = transformers.AutoTokenizer.from_pretrained(SMOL), {"": model}
    question, answers = "The capital of France is", {"a": " cheese on toast", "b": " a small boat"}
    for (name, answer), rank, layers in zip(
        answers.items(), (4, 16), (ATTENTION, "all-linear"), strict=True
    ):
        adapted = save_adapter(model, tmp_path / name, spread=0.01, r=rank, target_modules=layers)
        optimizer = torch.optim.Adam([x for x in adapted.parameters() if x.requires_grad], 3e-3)
        ids = torch.tensor([tokenizer.encode(question + answer)])
        for _ in range(12):
            optimizer.zero_grad()
            adapted(ids, labels=ids).loss.backward()
            optimizer.step()
        adapted.save_pretrained(tmp_path / name)
        models[name] = adapted
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 64}
    modules = {name: str(tmp_path / name) for name in answers}
    engine = tiny_engine(SMOL, device_type, enable_lora=True, lora_modules=modules, **sizes)
    prompt = tokenizer.encode(question)
    requests = [SequenceRequest(f"-{name}", prompt, 8, GREEDY, adapter=name) for name in models]
    for name, result in zip(models, run_all(engine, requests), strict=True):
        assert tokenizer.decode(result.token_ids).startswith(answers.get(name, " Paris"))
        assert_matches(models[name], [prompt], [result])
    assert_no_late_compiles(engine)
