"""The sweep of products, as far as a CPU can run it."""

from itertools import pairwise

import pytest
import torch

from benchmarks.bench_products import (
    EXPERT_RULES,
    FORMATS,
    Bench,
    Product,
    products_of,
    random_routes,
)
from moesaic.kernels.triton import tiles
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


def test_an_expert_that_tokens_share_counts_once_towards_the_floor():
    bench = Bench(Product(128, 256, SWIGLU, 64, 4), "bf16", torch.device("cpu"), 0)
    one, four = (bench.launches(tokens, shared=1)[1] for tokens in (1, 4))
    assert 1 < four / one < 1.01
    _, ids = random_routes(9, 4096, 8, 0.4, bench.device)
    assert all(3 <= len({*a} & {*b}) <= 5 for a, b in pairwise(ids.tolist()))


def test_the_rules_change_constants_that_exist():
    assert all(rule.keys() <= vars(tiles).keys() for rule in EXPERT_RULES.values())
