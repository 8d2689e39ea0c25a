"""The sweep of products, as far as a CPU can run it."""

import pytest
import torch

from benchmarks.bench_products import FORMATS, Bench, Product, products_of
from moesaic.models.spec import SWIGLU
from tests.support.checkpoints import save_tiny_checkpoint


def test_a_model_is_cut_for_its_ranks(tmp_path):
    sizes = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 2}
    folder = save_tiny_checkpoint("llama", tmp_path, hidden_size=64, intermediate_size=96, **sizes)
    assert list(map(str, products_of(str(folder), 2)))[:4] == [
        *("80x64", "64x64", "96x64 activated", "64x48")
    ]
    assert list(map(str, products_of("32B", 8)))[:4] == [
        *("1280x5120", "5120x1024", "6400x5120 activated", "5120x3200")
    ]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("experts", [0, 8])
def test_a_launch_multiplies_random_weights_and_counts_them(format, experts):
    product = Product(128, 256, SWIGLU, experts, 2 if experts else 1)
    launches, moved, work = Bench(product, format, torch.device("cpu"), 1 << 17).launches(1)
    launches[-1]()
    assert 0.05 < launches[-1].args[0].float().std() < 2
    weights = 2 * 3 * 128 * 256 if experts else 256 * 256
    assert work == 2 * weights
    assert 1 < moved / (weights * FORMATS[format].weight_bytes(2)) < 1.2
