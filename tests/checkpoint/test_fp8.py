"""Which matrices are FP8, and that every rank gets the scales of its own blocks."""

import json
import random
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from moesaic.checkpoint.config import config_for, read_config
from moesaic.checkpoint.declaration import declare_model
from moesaic.checkpoint.loader import load_weights, randomize_weights
from moesaic.checkpoint.names import stored_tensors
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.checkpoint.stored import Submatrix
from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.quantization import BLOCK_FP8, Quantization
from moesaic.core.settings import Settings
from moesaic.kernels.inputs import Fp8Matrix
from moesaic.kernels.reference.fp8 import from_fp8, to_fp8
from moesaic.quant.block_fp8 import BlockFp8
from moesaic.quant.mixed import Mixed
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import tiny_engine
from tests.support.fp8 import PLAIN, WIDE, quantize_checkpoint
from tests.support.real_shapes import config_folder, dequantized, held_in

ONE_RANK = Layout()
ALL_FP8 = Quantization(scheme=BLOCK_FP8)


def checkpoints(family, root, **options):
    """The original, its FP8 form, and that dequantised."""
    original, fp8 = (save_tiny_checkpoint(family, root / name, **WIDE[family]) for name in "ab")
    return original, quantize_checkpoint(fp8, root / "twin", **options), root / "twin"


def load(folder, layout=ONE_RANK, rank=0, cut_as=None, **settings):
    config = config_for(Settings(model=str(folder), **settings), folder)
    part, checkpoint = (cut_as or config).part(layout, rank), Checkpoint(folder)
    model = declare_model(config, part, checkpoint).allocate(torch.device("cpu"), torch.float32)
    for name, weight in model.named_parameters():
        weight.fill_(torch.nan if "scales" in name else 0)
    load_weights(model, checkpoint)
    return model


def as_fp8(matrix):
    return Fp8Matrix(matrix.weight, matrix.scales, matrix.format.group)


def values_of(model):
    """What the rank holds of each stored tensor, dequantised."""
    tensors = stored_tensors(dequantized(model)).items()
    return {name: [held_in(part) for _, part in each.pieces] for name, each in tensors}


def in_fp8(target):
    if not isinstance(target, Submatrix):
        return False
    format, row = target.matrix.format, target.spans[-2].start
    if isinstance(format, Mixed):
        parts = format.parts(target.matrix.params)
        format = next(each for rows, each, _ in parts if row < rows.stop)
    return isinstance(format, BlockFp8)


def fp8_names(model):
    pieces = (
        (name, part) for name, each in stored_tensors(model).items() for _, part in each.pieces
    )
    return {name for name, part in pieces if in_fp8(part)}


@pytest.mark.parametrize("family", WIDE)
def test_every_rank_holds_the_values_that_transformers_gives(tmp_path, family):
    """Both from a published checkpoint, and when it quantises the original itself."""
    original, published, twin = checkpoints(family, tmp_path)
    layouts = [Layout(tp=2), Layout(tp=4)]
    if family != "llama":
        layouts += [Layout(dp=3), Layout(tp=2, dp=2, expert_parallel=True, redundant_experts=2)]
    head = {"speculative_tokens": int(family == "qwen3_5_moe")}
    for layout, rank in ((each, rank) for each in layouts for rank in {1, each.size - 1}):
        model = load(published, layout, rank, **head)
        expected = values_of(load(twin, layout, rank, model.spec, **head))
        quantised = load(original, layout, rank, quantization="fp8", **head)
        assert fp8_names(model) == fp8_names(quantised) != set()
        torch.testing.assert_close(values_of(model), expected, atol=0, rtol=0)
        for name, parts in values_of(quantised).items():
            for pair in zip(parts, expected[name], strict=True) if "kv_b" not in name else ():
                # It divides by the scale where transformers multiplies, so a rare tie differs.
                assert (~torch.isclose(*pair, rtol=1e-5, atol=0)).sum() <= 2, name


def test_stacked_experts_start_their_second_half_on_a_scale_of_its_own(tmp_path):
    """The GPU's kernel assumes so, and 192 rows end within a block."""
    save_tiny_checkpoint("granitemoe", tmp_path, hidden_size=128, intermediate_size=192)
    whole, quantized = load(tmp_path), load(tmp_path, quantization="fp8")
    matrix = as_fp8(next(quantized.each_moe()).experts.gate_up)
    assert 192 % matrix.group == 0
    expected = from_fp8(to_fp8(next(whole.each_moe()).experts.gate_up.weight[1], 128))
    assert torch.equal(from_fp8(matrix)[1], expected)


def test_scales_that_are_powers_of_two_load_in_every_type(tmp_path):
    _, folder, twin = checkpoints("llama", tmp_path, scale_fmt="ue8m0")
    tensors, expected = load_file(path := folder / "model.safetensors"), values_of(load(twin))
    exponents = {name: x.clone() for name, x in tensors.items() if name.endswith("_scale_inv")}
    tensors = {name: x.clone() for name, x in tensors.items()}
    for spell in (
        torch.clone,
        torch.Tensor.float,
        torch.Tensor.bfloat16,
        lambda x: x.view(torch.uint8),
    ):
        save_file(tensors | {name: spell(x) for name, x in exponents.items()}, path)
        torch.testing.assert_close(values_of(load(folder)), expected, atol=0, rtol=0)


def test_what_a_checkpoint_leaves_unquantised_stays_so_though_its_config_is_silent(tmp_path):
    left = r"0\.self_attn\.o_proj|1\.self_attn\.k_proj|0\.mlp\.experts\.3\.down"
    _, folder, twin = checkpoints("qwen3_moe", tmp_path, plain=f"{PLAIN}|{left}")
    rank = tiny_engine(folder, enforce_eager=True).rank
    model = rank.runner.model
    # One kernel reads a layer's experts, so one in 16 bits has the others dequantised.
    assert {
        name.removeprefix("model.layers.").removesuffix(".weight") for name in fp8_names(model)
    } == {
        *(f"0.self_attn.{name}_proj" for name in "qkv"),
        *(f"1.self_attn.{name}_proj" for name in "qvo"),
        *(f"1.mlp.{name}_proj" for name in ("gate", "up", "down")),
    }
    assert rank.memory.parts["weights"] == sum(weight.nbytes for weight in model.parameters())
    torch.testing.assert_close(
        values_of(model), values_of(load(twin, cut_as=model.spec)), atol=0, rtol=0
    )


def test_a_dequantised_copy_that_kept_its_config_is_quantised_only_when_asked(tmp_path):
    _, folder, twin = checkpoints("llama", tmp_path)
    (twin / "config.json").write_text((folder / "config.json").read_text())
    assert fp8_names(load(twin)) == set()
    assert fp8_names(load(twin, quantization="fp8")) == fp8_names(load(folder))


def test_before_the_weights_are_there_the_configs_list_decides(tmp_path):
    left_out = (
        "model.language_model.layers.0.linear_attn.out_proj",
        "shared_expert",
        "mtp.layers.0.self_attn",
        "mlp.gate",
    )
    config = replace(read_config(save_tiny_checkpoint("qwen3_5_moe", tmp_path)), runs_draft=True)
    declared = [
        fp8_names(
            declare_model(
                each := replace(config, quantization=replace(ALL_FP8, left_out=names)),
                each.part(),
            )
        )
        for names in ((), left_out)
    ]
    pattern = r"^model.layers.0.linear_attn.out|shared_expert\.|^mtp.layers.0.self_attn"
    assert (
        declared[1] == {name for name in declared[0] if not re.search(pattern, name)} != declared[0]
    )
    assert not any(re.search(PLAIN, name) for name in declared[0])


def test_random_weights_are_the_same_model_in_fp8(tmp_path):
    config, models = read_config(save_tiny_checkpoint("deepseek_v32", tmp_path)), []
    for each in (config, replace(config, quantization=ALL_FP8)):
        models.append(declare_model(each, each.part()).allocate(torch.device("cpu"), torch.float32))
        randomize_weights(models[-1])
    assert fp8_names(models[1])
    torch.testing.assert_close(*map(values_of, models), atol=1e-4, rtol=0.07)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda tensors, name: tensors.pop(name), "is FP8, but .*_scale_inv is missing"),
        (
            lambda tensors, name: tensors.update({name: torch.ones(1, 1)}),
            r"shape \(1, 1\).*implies \(3, 2\)",
        ),
        (lambda tensors, name: tensors.update({name: tensors[name].int()}), "the type I32"),
    ],
)
def test_wrong_scales_are_named(tmp_path, spoil, said):
    _, folder, _ = checkpoints("llama", tmp_path)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    spoil(tensors, "model.layers.1.mlp.up_proj.weight_scale_inv")
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=said):
        load(folder)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"weight_block_size": [64, 64]}, "weight_block_size.0 is 64"),
        ({"activation_scheme": "none"}, "activation_scheme is 'none'"),
        ({"fmt": "e5m2"}, "fmt is 'e5m2'"),
    ],
)
def test_other_kinds_of_fp8_are_refused(tmp_path, keys, said):
    config = json.loads((save_tiny_checkpoint("llama", tmp_path) / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]} | keys
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=f"quantization_config: {said}"):
        read_config(tmp_path)


def test_heads_that_cut_across_blocks_are_refused_with_the_sizes_that_fit(tmp_path):
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 64, "hidden_size": 96}
    folder = save_tiny_checkpoint("llama", tmp_path, **sizes)
    with pytest.raises(
        StartupError, match=r"192 columns.*blocks of 128. These sizes do not: 1, 3, 6\."
    ):
        tiny_engine(folder, quantization="fp8", tensor_parallel_size=2)


def on_a_block_or_within_one(part):
    return part.start % 128 == 0 or part.start // 128 == (part.stop - 1) // 128


def test_any_mlp_splits_along_blocks(tmp_path):
    rng = random.Random(0)
    config = replace(read_config(save_tiny_checkpoint("llama", tmp_path)), quantization=ALL_FP8)
    for _ in range(300):
        tp = rng.randint(1, 32)
        width = rng.randint(tp, rng.choice([300, 20000]))
        parts = [config.part(Layout(tp), n).mlp_columns(width) for n in range(tp)]
        assert [0, *(part.stop for part in parts)] == [*(part.start for part in parts), width]
        assert all(
            0 < len(part) <= len(parts[0]) and on_a_block_or_within_one(part) for part in parts
        )


@pytest.mark.parametrize("name", ["qwen3.5-397b-a17b", "deepseek-v3", "deepseek-v3.2"])
@pytest.mark.parametrize(
    "layout", [Layout(8), *(Layout(tp, 16 // tp, True) for tp in (1, 8, 16))], ids=str
)
def test_the_flagships_keep_whole_scales(name, layout):
    folder = config_folder(name)
    settings = Settings(
        model=name, quantization="fp8", speculative_tokens=3, language_model_only=True
    )
    config = config_for(settings, folder)
    config = replace(config, sublayers=config.sublayers[:8])
    config.check_layout(layout)
    for rank in (0, 1, layout.size - 1):
        model = declare_model(config, config.part(layout, rank))
        assert all(moe.experts.down.format.group == 128 for moe in model.each_moe())
        for each in stored_tensors(model).values():
            for index, part in each.pieces:
                if in_fp8(part) and len(index) == len(each.shape):
                    assert on_a_block_or_within_one(range(each.shape[-1])[index[-1]])
