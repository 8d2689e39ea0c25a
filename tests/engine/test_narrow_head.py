"""The 4-bit projection that the MTP head drafts with on a GPU."""

from functools import partial
from unittest import mock

import pytest
import torch

from moesaic.checkpoint.config import config_for
from moesaic.core.settings import Settings
from moesaic.runner import runner
from moesaic.runner.footprint import GIB
from moesaic.runner.memory import plan_memory
from moesaic.runner.narrow_head import NarrowHead, narrow_bytes
from tests.support.engines import assert_matches, generate, tiny_engine
from tests.support.rank_jobs import greedy, narrow_every_head, run_requests
from tests.support.ranks import start_ranks
from tests.support.real_shapes import config_folder
from tests.support.trained import save_trained, sentences, trained

OPTIONS = {"speculative_tokens": 3, "max_num_seqs": 4, "max_num_batched_tokens": 32}


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4, 64, 256])
def test_on_a_gpu_it_picks_what_a_real_size_of_projection_does(rows):
    generator = torch.Generator("cuda").manual_seed(0)
    random = partial(torch.randn, generator=generator, device="cuda", dtype=torch.bfloat16)
    whole, hidden = random(248_320, 2048) / 45, random(rows, 2048)
    NarrowHead(whole)(logits := hidden.new_empty((rows, len(whole))), hidden)
    exact = (hidden @ whole.T).float()
    lost = exact.amax(1) - exact.gather(1, logits.argmax(1, keepdim=True))[:, 0]
    assert (lost > 0.04).sum() <= rows // 20  # more than a rounding of bfloat16


def test_it_picks_what_the_whole_projection_does_in_under_a_third_of_the_bytes():
    generator = torch.Generator().manual_seed(0)
    whole, hidden = (torch.randn(rows, 64, generator=generator) for rows in (9000, 200))
    head, exact = NarrowHead(whole), hidden @ whole.T
    head(logits := torch.empty_like(exact), hidden)
    assert (logits.argmax(1) == exact.argmax(1)).float().mean() > 0.98
    assert 0.03 < (logits - exact).norm() / exact.norm() < 0.12
    held = sum(each.nbytes for each in head.params.values())
    assert held == narrow_bytes(whole) - narrow_bytes(whole[:0]) < whole.bfloat16().nbytes / 3


def test_it_changes_no_text_alone_or_on_two_ranks(tmp_path):
    save_trained("qwen3_5_moe", tmp_path)
    with mock.patch.object(runner, "head_to_narrow"):  # which it restores
        narrow_every_head(0)
        engine = tiny_engine(tmp_path, **OPTIONS, adaptive_speculation=False)
    assert engine.rank.runner.narrow_head is not None
    prompts = sentences([9, 30])
    results = generate(engine, prompts, 24)
    assert_matches(trained("qwen3_5_moe")[0], prompts, results)
    script = [[greedy(str(n), prompt, 24) for n, prompt in enumerate(prompts)], *[[]] * 30]
    with start_ranks(tmp_path, "tp2", set_up=narrow_every_head, **OPTIONS) as ranks:
        [(tokens, stats)] = ranks.on_leaders(run_requests, [script])
    assert [tokens["0"], tokens["1"]] == [result.token_ids for result in results]
    assert stats.accepted == pytest.approx(engine.stats().accepted, abs=2)  # a step after each end
    assert stats.accepted[0] > stats.drafted[0] / 2


def test_the_plan_counts_it_only_where_it_runs():
    def weights(dtype=torch.bfloat16, on_gpu=True, gib=400, **options):
        settings = Settings(model="m", language_model_only=True, speculative_tokens=3, **options)
        spec = config_for(settings, config_folder("qwen3.5-35b-a3b"))
        return plan_memory(spec, settings, dtype, gib * GIB, on_gpu=on_gpu).parts["weights"]

    copy, scratch = 248_320 * 2048 * 4.5 / 8, 128 << 20
    assert weights() - weights(on_gpu=False) == copy + scratch
    assert weights(gib=72) == weights(on_gpu=False)  # where it would cost context
    split = {"tensor_parallel_size": 2}
    assert weights(**split) - weights(on_gpu=False, **split) == copy / 2 + scratch
    assert weights(torch.float32) == weights(torch.float32, on_gpu=False)


def test_it_follows_a_changed_projection_and_takes_rows_of_padding():
    generator = torch.Generator().manual_seed(0)
    whole, hidden = (torch.randn(rows, 64, generator=generator) for rows in (9000, 200))
    head = NarrowHead(whole)
    whole.normal_(generator=generator)[-40:] = 0
    head.refresh()
    head(logits := hidden.new_empty((200, 9000)), hidden)
    assert (logits.argmax(1) == (hidden @ whole.T).argmax(1)).float().mean() > 0.98
    assert not logits[:, -40:].any()
