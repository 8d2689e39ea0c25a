"""The cache store must list all that a prefix hit reads, or the host tier would leave it behind."""

import gc

import pytest
import torch

from moesaic.core.step import PAGE_SIZE
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import tiny_engine

PAGES = 1013  # a prime that is no other size


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("smollm3", {"speculative_tokens": 2, "speculative_method": "ngram"}),
        ("qwen3_5_moe", {"speculative_tokens": 2}),
        ("deepseek_v32", {}),
        ("glm5_next", {"speculative_tokens": 2}),
        ("deepseek_v4", {"speculative_tokens": 2}),
    ],
)
def test_every_tensor_with_a_row_for_each_page_is_listed(tmp_path, family, options):
    folder = save_tiny_checkpoint(family, tmp_path)
    sizes = {"kv_cache_tokens": PAGES * PAGE_SIZE, "max_model_len": 256, "max_num_seqs": 4}
    gc.collect()  # the last case's engine
    runner = tiny_engine(folder, enforce_eager=True, **sizes | options).rank.runner
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    paged = [each for each in tensors if any(n and n % PAGES == 0 for n in each.shape)]
    listed = [*runner.caches.pages_of(0), *runner.caches.pages]
    assert {each.untyped_storage().data_ptr() for each in paged} == {
        each.untyped_storage().data_ptr() for each in listed if len(each) == PAGES
    }
