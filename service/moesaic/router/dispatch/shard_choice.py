"""The rule that weighs a shard's expected prefix hit against its load."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from moesaic.core.shard import ShardKey
from moesaic.router.dispatch.prefixes import BLOCK_TOKENS, Match

_SLACK = 4  # sequences, or branches, by which a shard with any hit may lead
_TOKENS_A_SEQUENCE = 2048  # of a hit, that raise its lead by one
_TOKENS_A_BRANCH = 4096


class Candidate(NamedTuple):
    key: ShardKey
    load: int  # open sequences, of all routers
    room: int  # sequences that could start without queueing for a slot
    hit: int  # tokens of the request's prompts


def hit_worth_following(matches: Iterable[Match]) -> int:
    """Count the tokens that hit, but not a prefix that many have branched from.

    That is a system prompt or a document, and not a chat's own history. Following it would pile all
    chats into one cache, even when they pause too long to show as load. So other shards get a copy.
    """
    return sum(
        tokens for tokens, branches in matches if branches < _SLACK + tokens // _TOKENS_A_BRANCH
    )


def choose_shard(candidates: Sequence[Candidate], sequences: int) -> ShardKey:
    """The key of the shard for a request of this many sequences. The first of equals wins."""
    candidates = (
        [shard for shard in candidates if shard.room >= sequences]
        or [shard for shard in candidates if shard.room > 0]
        or candidates
    )
    # The busiest shard sets its group's pace, so only a long prefill is worth more than this.
    idlest = min(candidates, key=lambda shard: (shard.load, -shard.hit))
    limit = idlest.load + max(_SLACK, idlest.load // 4)
    within = [
        shard
        for shard in candidates
        if shard.load <= limit + (shard.hit - idlest.hit) // _TOKENS_A_SEQUENCE
    ]
    # There, each block of a hit makes up for one open sequence.
    return min(within, key=lambda shard: (shard.load * BLOCK_TOKENS - shard.hit, -shard.hit)).key
