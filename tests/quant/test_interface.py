"""A format may hold its weights in any way, and nothing outside it needs to know."""

import random

import pytest
import torch

from moesaic.checkpoint.stored import Submatrix, region
from moesaic.core.quantization import ON_LOAD, Scheme
from moesaic.layers.linear import Matrix
from moesaic.quant import formats
from moesaic.quant.interface import WeightFormat
from moesaic.quant.plain import Plain
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import generate, random_prompts, tiny_engine


class Packed(WeightFormat):
    """Two weights an element, transposed as in GPTQ. It loses nothing, so results are exact."""

    scheme = Scheme(name="packed", alignment=2, bits=32)

    def __init__(self, row_unit):
        pass

    def declare(self, shape):
        *stack, rows, columns = shape
        return {"pairs": torch.empty(*stack, columns // 2, rows, dtype=torch.int64, device="meta")}

    def load(self, params, into, source, part):
        values = source.read(part.slices, "cpu").float().contiguous()
        columns = slice(into.columns.start // 2, into.columns.stop // 2)
        rows = slice(into.rows.start, into.rows.stop)
        params["pairs"][(*into.stack, columns, rows)] = values.view(torch.int64).mT

    def linear(self, out, x, params, bias):
        Plain().linear(out, x, unpacked(params), bias)

    def experts(self, out, tokens, gate_up, down, spread, extras):
        Plain().experts(out, tokens, unpacked(gate_up), unpacked(down), spread, extras)


def unpacked(params):
    return {"weight": params["pairs"].mT.contiguous().view(torch.float32)}


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("family", ["qwen2", "granitemoe", "deepseek_v32", "qwen3_5_moe"])
def test_a_packed_format_gives_the_plain_models_logits(tmp_path, monkeypatch, family, load_format):
    monkeypatch.setitem(formats._FORMATS, Packed.scheme, Packed)
    monkeypatch.setitem(ON_LOAD, "fp8", Packed.scheme)
    folder, logits = save_tiny_checkpoint(family, tmp_path), {}
    for flag in ("auto", "fp8"):
        engine = tiny_engine(folder, quantization=flag, load_format=load_format, enforce_eager=True)
        [result] = generate(engine, random_prompts([20]), 3)
        logits[flag] = torch.stack(result.logits)
    weights = list(engine.rank.runner.model.parameters())
    assert any(weight.dtype == torch.int64 for weight in weights)
    assert engine.rank.memory.parts["weights"] == sum(weight.nbytes for weight in weights)
    torch.testing.assert_close(logits["fp8"], logits["auto"])


def test_a_submatrix_is_sliced_as_torch_slices_a_tensor():
    rng = random.Random(0)
    for _ in range(200):
        shape = [rng.randint(1, 9) for _ in range(rng.randint(2, 3))]
        numbered = expected = torch.arange(torch.Size(shape).numel()).view(shape)
        part = Submatrix.of(Matrix(*shape))
        for _ in range(rng.randint(1, 3)):
            sizes = expected.shape[: rng.randint(1, len(shape))]
            index = tuple(slice(rng.randrange(n), rng.choice([None, n, n + 2])) for n in sizes)
            part, expected = part[index], expected[index]
        assert part.shape == expected.shape
        assert torch.equal(part.view(numbered), expected)
        assert torch.equal(numbered[region(part.spans).slices], expected)
