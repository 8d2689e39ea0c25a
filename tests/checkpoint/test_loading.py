import re
from functools import reduce
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from moesaic.checkpoint import loader
from moesaic.checkpoint.config import read_config
from moesaic.checkpoint.loader import load_weights
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.sequence import SamplingParams
from moesaic.layers.decoder import Decoder
from moesaic.text.tokenizer import count_real_tokens
from tests.support.checkpoints import FAMILIES, HYBRIDS, save_tiny_checkpoint, tiny_model
from tests.support.engines import GREEDY, generate, tiny_engine

ONE_RANK = Layout()


def load(folder, layout=ONE_RANK, rank=0):
    config = read_config(folder)
    model = Decoder(config, config.part(layout, rank)).allocate(torch.device("cpu"), torch.float32)
    for name, weight in model.named_parameters():
        padded = name in ("embedding", "own_head.weight")
        weight[: config.vocab_size - model.vocab.start if padded else None] = torch.nan
    load_weights(model, Checkpoint(folder))
    return model.state_dict()


def rewrite(folder, change):
    tensors = load_file(path := folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})


@pytest.mark.parametrize("family", FAMILIES)
def test_sharded_and_fused_layouts_fill_every_parameter_alike(tmp_path, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "published")
    model.save_pretrained(tmp_path / "fused", save_original_format=False, max_shard_size="100KB")
    assert len(list((tmp_path / "fused").glob("*.safetensors"))) > 2
    names = [set(Checkpoint(tmp_path / layout).names) for layout in ("published", "fused")]
    assert (names[0] != names[1]) == bool(read_config(tmp_path / "fused").moe)
    torch.testing.assert_close(
        load(tmp_path / "published"), load(tmp_path / "fused"), atol=0, rtol=0
    )


@pytest.mark.parametrize("layout", [Layout(2, 2), Layout(2, 2, True, 5)], ids=str)
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_a_rank_reads_only_its_slices_in_either_form(tmp_path, family, layout):
    model, read, sizes = tiny_model(family, vocab_size=512), Checkpoint.read, []
    model.save_pretrained(tmp_path / "published")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)

    def measured(*arguments):
        sizes.append((tensor := read(*arguments)).numel())
        return tensor

    for rank in range(4):
        sizes.clear()
        with mock.patch.object(Checkpoint, "read", measured):
            held = [load(tmp_path / form, layout, rank) for form in ("published", "fused")]
        torch.testing.assert_close(*held, atol=0, rtol=0)
        own = sum(weight.numel() for weight in held[0].values())
        assert sum(sizes) == 2 * own < 1.1 * model.num_parameters()


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_a_model_loads_alike_in_small_parts(tmp_path, family):
    layout = Layout(2, 2, True, 5)
    expected = load(save_tiny_checkpoint(family, tmp_path), layout, 3)
    with mock.patch.multiple(loader, _PART_WEIGHTS=100, _PART_ROWS=3):
        torch.testing.assert_close(load(tmp_path, layout, 3), expected, atol=0, rtol=0)


def test_experts_of_differing_types_load_one_by_one(tmp_path):
    name = "model.layers.0.mlp.experts.3.up_proj.weight"
    expected = load(save_tiny_checkpoint("qwen3_moe", tmp_path), Layout(tp=2), 1)
    assert name not in Checkpoint(tmp_path).names
    rewrite(tmp_path, lambda all: all.update({name: all[name].double()}))
    assert name in Checkpoint(tmp_path).names
    torch.testing.assert_close(load(tmp_path, Layout(tp=2), 1), expected, atol=0, rtol=0)


def test_a_checkpoint_without_its_last_expert_is_refused(tmp_path):
    def drop(tensors):
        for name in [name for name in tensors if ".experts.5." in name]:
            del tensors[name]

    rewrite(save_tiny_checkpoint("qwen3_moe", tmp_path), drop)
    with pytest.raises(StartupError, match=r"experts\.\*.*\(5, .*\(6, .*counts the experts"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("model.layers.0.mlp.experts.3.up_proj.weight", None, "lacks"),
        ("lm_head.weight", None, "lacks"),
        ("model.layers.0.mlp.shared_expert.up_proj.weight", torch.ones(2), "does not use"),
        ("model.layers.0.mlp.experts.down_proj", torch.ones(6, 64, 48), "does not use"),
        ("model.norm.weight", torch.ones(1), r"shape \(1,\).*\(64,\)"),
        ("model.norm.weight", torch.ones(64, dtype=torch.int8), "type I8"),
    ],
)
def test_loading_must_balance(tmp_path, name, value, problem):
    save_tiny_checkpoint("qwen3_moe", tmp_path)
    rewrite(tmp_path, lambda all: all.pop(name) if value is None else all.update({name: value}))
    with pytest.raises(StartupError, match=problem) as error:
        load(tmp_path)
    assert name in str(error.value)


@pytest.mark.parametrize("stored", ["a copy", "another", "one other row", "no embedding"])
def test_a_tied_config_with_a_stored_head_gives_transformers_logits(tmp_path, stored):
    def add_head(tensors):
        head = tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if stored != "a copy":
            head[-1 if stored == "one other row" else 0 :] *= -1
        if stored == "no embedding":
            del tensors["model.embed_tokens.weight"]

    rewrite(save_tiny_checkpoint("qwen2", tmp_path, vocab_size=5000), add_head)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    engine = tiny_engine(tmp_path, enforce_eager=True)
    [logits] = generate(engine, [[1, 2, 3]], 1)[0].logits
    expected = theirs(torch.tensor([[1, 2, 3]])).logits[0, -1]
    torch.testing.assert_close(logits[:5000], expected, atol=1e-4, rtol=1e-4)
    model = engine.rank.runner.model
    assert (model.own_head is None) == (theirs.lm_head.weight is theirs.model.embed_tokens.weight)
    assert engine.rank.memory.parts["weights"] == model.weight_bytes(4)


def test_tensors_that_no_forward_pass_reads_cost_a_line_in_the_log(tmp_path, caplog):
    plain = load(save_tiny_checkpoint("llama", tmp_path))
    unread = [
        "model.layers.0.self_attn.rotary_emb.cos_cached",
        "model.layers.0.self_attn.rotary_emb.sin_cached",
        "model.layers.1.self_attn.rotary_emb.inv_freq",
        "model.rotary_emb.original_inv_freq",
        "model.layers.0.self_attn.k_scale",
        "model.layers.0.self_attn.v_proj.v_scale",
        "model.layers.0.mlp.up_proj._extra_state",
        "model.position_ids",
        "v_head.summary.weight",
        "score.weight",
        "medusa_head.0.0.linear.weight",
        "mtp.fc.weight",
        "audio_tower.encoder.layers.0.mlp.fc1.weight",
    ]
    rewrite(tmp_path, lambda tensors: tensors.update(dict.fromkeys(unread, torch.ones(8))))
    with caplog.at_level("INFO", "moesaic"):
        torch.testing.assert_close(load(tmp_path), plain, atol=0, rtol=0)
    [line] = [message for message in caplog.messages if "no forward pass reads" in message]
    assert f"{min(unread)}, " in line
    assert f"and {len(unread) - 5} more" in line


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("lm_head.bias", "does not use"),
        ("model.layers.0.self_attn.o_proj.bias", "does not use"),
        ("model.layers.0.self_attn.q_norm.weight", "does not use"),
        ("model.layers.0.self_attn.sinks", "does not use"),
        ("model.layers.2.input_layernorm.weight", "does not use"),
        ("model.embed_positions.weight", "does not use"),
        ("prompt_embeddings", "does not use"),
        ("model.layers.0.mlp.up_proj.weight_scale", "is quantised.*--quantization fp8"),
        ("model.layers.0.mlp.up_proj.scales", "is quantised"),
        ("base_model.model.model.layers.0.mlp.up_proj.lora_A.weight", "adapter.*merge_and_unload"),
        ("model.language_model.norm.weight", "stored twice"),
    ],
)
def test_a_tensor_that_could_change_the_arithmetic_is_refused(tmp_path, name, said):
    rewrite(save_tiny_checkpoint("qwen2", tmp_path), lambda all: all.update({name: torch.ones(8)}))
    with pytest.raises(StartupError, match=said) as error:
        load(tmp_path)
    assert name in str(error.value)


def rename(folder, *changes):
    def renamed(name):
        return reduce(lambda name, change: re.sub(*change, name), changes, name)

    def change(tensors):
        before = dict(tensors)
        tensors.clear()
        tensors.update({renamed(name): tensor for name, tensor in before.items()})
        assert tensors.keys() != before.keys()

    rewrite(folder, change)


TOWER_INSIDE = (r"^model\.visual", "model.language_model.visual")


@pytest.mark.parametrize(
    "changes",
    [
        [TOWER_INSIDE],
        [(r"^model\.language_model", "model" + ".language_model" * 3), TOWER_INSIDE],
        [(r"^model\.language_model", "model"), (r"^model\.visual", "visual")],
        [(r"^model\.language_model", "language_model.model"), ("^(lm_|mtp)", r"language_model.\1")],
        [(r"^model\.", "")],
        [("^", "model.")],
        [("^", "_orig_mod.")],
        [("^", "module."), (r"(layers\.\d)", r"\1._checkpoint_wrapped_module")],
    ],
    ids=str,
)
def test_a_model_loads_alike_under_any_wrappers(tmp_path, changes):
    expected = load(save_tiny_checkpoint("qwen3_5_moe", tmp_path))
    rename(tmp_path, *changes)
    torch.testing.assert_close(load(tmp_path), expected, atol=0, rtol=0)


def test_the_advice_for_missing_parts_works(tmp_path):
    def drop(tensors):
        for name in [name for name in tensors if "mtp" in name or "visual.merger" in name]:
            del tensors[name]

    rename(save_tiny_checkpoint("qwen3_5", tmp_path), TOWER_INSIDE)
    options = {"speculative_tokens": 1, "enforce_eager": True}
    [expected] = generate(tiny_engine(tmp_path, **options), [[1, 2, 3]], 4)
    rewrite(tmp_path, drop)
    with pytest.raises(StartupError, match=r"--speculative-method ngram.*--language-model-only"):
        tiny_engine(tmp_path, **options)
    engine = tiny_engine(tmp_path, **options, speculative_method="ngram", language_model_only=True)
    assert generate(engine, [[1, 2, 3]], 4)[0].token_ids == expected.token_ids


@pytest.mark.parametrize("kept_bytes", [None, 0, 3000], ids=["absent", "empty", "cut short"])
def test_a_broken_shard_is_named(tmp_path, kept_bytes):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size="200KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    content = shard.read_bytes()
    shard.unlink()
    if kept_bytes is not None:
        shard.write_bytes(content[:kept_bytes])
    with pytest.raises(StartupError, match=re.escape(shard.name)):
        load(tmp_path)


def test_a_folder_without_safetensors_serves_only_dummy_weights(tmp_path):
    (save_tiny_checkpoint("llama", tmp_path) / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=r"no \.safetensors"):
        tiny_engine(tmp_path)
    (result,) = generate(tiny_engine(tmp_path, load_format="dummy"), [[1, 2, 3]], 12)
    assert torch.stack(result.logits).isfinite().all()
    assert len(set(result.token_ids)) > 3


def test_rows_of_the_head_that_no_token_maps_to_are_never_sampled_or_listed(tmp_path):
    def favour_spare_rows(tensors):
        tensors["lm_head.weight"][500:] *= 100

    rewrite(save_tiny_checkpoint("llama", tmp_path), favour_spare_rows)
    assert generate(tiny_engine(tmp_path), [[1, 2]], 1)[0].token_ids[0] >= 500
    vocabulary = {str(id_): id_ for id_ in range(500)}
    Tokenizer(models.WordLevel(vocabulary, "0")).save(str(tmp_path / "tokenizer.json"))

    eager = SamplingParams(logprobs=20, logit_bias=((505, 100),), repetition_penalty=1.1)
    results = generate(tiny_engine(tmp_path), [[1, 2], [505, 2]], 10, [GREEDY, eager])
    listed = [id_ for logprobs in results[1].logprobs for id_, _ in logprobs.top]
    assert max(results[0].token_ids + results[1].token_ids + listed) < 500

    (tmp_path / "tokenizer_config.json").write_text('{"added_tokens_decoder": {"505": {}}}')
    assert count_real_tokens(tmp_path, read_config(tmp_path)) == 506


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_loads_alike_as_published_as_saved_and_as_text_alone(tmp_path, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "saved")
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    text.save_pretrained(tmp_path / "text")
    published = load(save_tiny_checkpoint(family, tmp_path / "published"))
    language = {name: x for name, x in published.items() if not name.startswith("vision.")}
    for form, expected in (("saved", published), ("text", language)):
        torch.testing.assert_close(load(tmp_path / form), expected, atol=0, rtol=0)


def test_sixteen_bits_keep_the_digits_of_a_gain_that_is_stored_less_one(tmp_path):
    folder = save_tiny_checkpoint("qwen3_5", tmp_path)
    narrow = tiny_engine(folder, dtype="bfloat16", enforce_eager=True).rank.runner.model
    assert narrow.embedding.dtype == torch.bfloat16
    assert torch.equal(narrow.stack.final_norm, load(folder)["stack.final_norm"])
