"""Pooling on several ranks."""

import pytest

from moesaic.core.sequence import SequenceRequest
from tests.support.pooling import assert_close, one_by_one, save_embedder, save_reranker, texts
from tests.support.rank_jobs import plan_ahead, run_pooled
from tests.support.ranks import start_ranks
from tests.support.toy_tokenizer import END, START

pytestmark = pytest.mark.slow
LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "set_up": plan_ahead}


@pytest.mark.parametrize("layout", ["tp2", "dp2+ep", "tp2xdp2+ep"])
def test_means_match_with_steps_in_flight_and_an_idle_shard(tmp_path, layout):
    reference = save_embedder(tmp_path, "qwen3_moe", "mean", after="Dense")
    inputs = texts([70, 1, 9, 30, 3, 3, 50, 2])
    requests = [
        SequenceRequest(str(n), (START, *text.encode(), END), 0, pooled_from=0)
        for n, text in enumerate(inputs)
    ]
    with start_ranks(tmp_path, layout, **LIMITS) as ranks:
        shares = [requests] if ranks.layout.dp == 1 else [requests[:7], requests[7:]]
        vectors = [each for share in ranks.on_leaders(run_pooled, shares) for each in share]
    assert_close(vectors, one_by_one(reference, inputs))


@pytest.mark.parametrize("tied", [False, True])
def test_every_rank_has_the_rows_of_a_rerankers_tokens(tmp_path, tied):
    reference = save_reranker(tmp_path, tie_word_embeddings=tied)
    ids = reference.preprocess([("Why?", "So.")])["input_ids"][0].tolist()
    expected = reference.predict([("Why?", "So.")], prompt="", activation_fn=lambda x: x)
    request = SequenceRequest("a", ids, 0, pooled_from=len(ids) - 1)
    with start_ranks(tmp_path, "tp2", runner="pooling", **LIMITS) as ranks:
        [[logits]] = ranks.on_leaders(run_pooled, [[request]])
    assert_close(logits, expected, atol=5e-4)
