"""The all-to-all's workspace holds every step, and ranks that cannot share theirs are told why."""

from functools import partial

import pytest

from moesaic.core.sequence import SequenceRequest
from moesaic.core.step import StepResult
from moesaic.graphs.buckets import Buckets
from moesaic.parallel.agree import agree
from moesaic.scheduling.scheduler import Scheduler
from tests.support import fake_flashinfer
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.ranks import RankError, start_ranks

DRAFTS = 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_checkpoint("granitemoe", tmp_path_factory.mktemp("model"))


def workspace_and_capacity(rank, _):
    return rank.runner._dispatcher._exchange._max_r, rank.memory.capacity


def test_256_sequences_that_may_draft_fit_beside_chunks_of_512(folder):
    """Drafts count against a step's tokens, so a full batch drafts less and needs no more room."""
    options = {"max_num_batched_tokens": 512, "max_num_seqs": 256, "kv_cache_tokens": 65536}
    options |= {"speculative_tokens": DRAFTS, "speculative_method": "ngram", "enforce_eager": True}
    with start_ranks(folder, "dp2+ep", set_up=fake_flashinfer.install, **options) as ranks:
        [(workspace, capacity)] = set(ranks.on_all(workspace_and_capacity))
    scheduler, plans = Scheduler(capacity, prefix_caching=False), []
    for name in range(300):
        scheduler.add(SequenceRequest(str(name), [1] * 20, 60))
    while plan := scheduler.plan(DRAFTS):
        plans.append(plan)
        scheduler.commit(StepResult([1] * plan.num_rows, {}))
    assert not scheduler.has_work
    assert max(len(plan.decodes) for plan in plans) == 256
    assert any(plan.drafts == DRAFTS and plan.prefills for plan in plans)
    for buckets in (Buckets(), Buckets.covering(capacity)):
        assert max(agree(plan, buckets).num_tokens for plan in plans) == workspace == 512


def test_ranks_that_cannot_share_handles_are_told_the_cause_and_the_remedy(folder):
    set_up = partial(fake_flashinfer.install, failing_stage="open")
    message = r"rank 1 \(RuntimeError: no link\).*handles to GPU memory.*ranks in one container"
    with (
        pytest.raises(RankError, match=f"StartupError: --all2all-backend flashinfer .*{message}"),
        start_ranks(folder, "dp2+ep", set_up=set_up, all2all_backend="flashinfer"),
    ):
        pass
