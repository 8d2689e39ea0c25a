import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from moesaic.core.rank_info import RankInfo
from moesaic.core.sequence import Image, SamplingParams
from moesaic.core.step import (
    CopyState,
    DecodeRow,
    Encode,
    GraphMode,
    Merge,
    PageGrant,
    PrefillRow,
    Score,
    SlotSetup,
    Snapshot,
    StepPlan,
    StepShape,
)
from moesaic.parallel.agree import announce, await_step
from moesaic.parallel.links import Link, connect, listen


@pytest.mark.parametrize("seed", [0, -(2**63), 2**64 - 1])
def test_a_follower_gets_the_leaders_plan(seed):
    sampling = SamplingParams(seed=seed, presence_penalty=0.5, logit_bias=((3, -1.0),), logprobs=2)
    long = tuple(range(300_000))  # more than a socket holds
    plan = StepPlan(
        decodes=(DecodeRow(4), DecodeRow(0)),
        prefills=(PrefillRow(1, 16, (5, 6), False),),
        setups=(SlotSetup(1, sampling, 2, long, (9,), 5, (Image(3, 2, 2, b"digest"),)),),
        grants=(PageGrant(1, 0, (7, 8)), PageGrant(1, 3, (2,), group=1)),
        snapshots=(Snapshot(4, 48, 3),),
        drafts=2,
        draft_counts=(0, 2),
        commands=(CopyState(0, 5),),
        scores=(Score(1, (6,), 2),),
        guided=(0,),
        encode=Encode(0, 2, ((Image(3, 2, 2, b"digest", b"\xff" * 9), (4,)),)),
        merges=(Merge(3, 0, 2, (4,)),),
    )
    shape = StepShape(GraphMode.PIECEWISE, 8, 3, StepShape(GraphMode.DECODE, 2), 1)
    left, right = socket.socketpair()
    with left, right, ThreadPoolExecutor() as pool:
        received = pool.submit(await_step, Link(right, 0).receive)
        announce(plan, shape, [Link(left, 1)])
        assert received.result() == (plan, shape)
        left.close()
        with pytest.raises(ConnectionError, match="Rank 0 has closed"):
            await_step(Link(right, 0).receive)


def test_a_stray_connection_is_not_taken_for_a_rank():
    with listen("127.0.0.1") as listener, ThreadPoolExecutor() as pool:
        addresses = [listener.getsockname()]

        def join(rank):
            return connect(RankInfo(rank, secret=b"ours"), listener, addresses, range(2), range(1))

        leader = pool.submit(join, 0)
        for hello in (b"", b"GET / HTTP/1.1\r\n", b"else\0\0\0\1"):
            with socket.create_connection(addresses[0]) as stray:
                stray.sendall(hello)
        follower = join(1)
        [link] = leader.result().followers
        link.send(b"step")
        assert follower.leader.receive() == b"step"
