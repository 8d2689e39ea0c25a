"""Which prompts go to a prefill shard, and what a request is there and after it."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from moesaic.core.sequence import SequenceRequest
from moesaic.core.shard import ShardInfo, ShardKey
from moesaic.router.dispatch.connection import ShardConnection

logger = logging.getLogger(__name__)

Shards = Mapping[ShardKey, ShardConnection]


def decoding(shards: Shards) -> Shards:
    """Return those that run whole requests. Prefill shards do while there is no other."""
    return {key: shard for key, shard in shards.items() if shard.info.role != "prefill"} or shards


def can_swap(first: ShardInfo, second: ShardInfo) -> bool:
    return first.page_format == second.page_format != ""


def uncached_tokens(shard: ShardConnection, blocks: Iterable[Sequence[int]]) -> int:
    """Guess the most that a shard would compute of one of these prompts, in whole blocks."""
    missing = ((keys[-1] >> 32) - shard.prefixes.match(keys).tokens for keys in blocks if keys)
    return max(missing, default=0)


def until_handover(request: SequenceRequest) -> SequenceRequest:
    """Leave it room for one token more than a prefill shard samples, whose context may be short."""
    most = min(request.max_tokens, len(request.output_ids) + 2)
    least = min(request.min_tokens, most)
    return replace(request, hands_over=True, max_tokens=most, min_tokens=least)


def warn_if_apart(key: ShardKey, info: ShardInfo, others: Shards) -> None:
    """Say so if a new group has no partner in the other role."""
    opposite = [each.info for each in others.values() if each.info.role not in ("", info.role)]
    if info.role and opposite and not key.shard and not any(can_swap(info, x) for x in opposite):
        logger.warning(
            "A %s group can swap pages with no group of the other role, so decode groups compute "
            "their own prompts. Unless an update is under way, compare their logs: they differ in "
            "weights, types or drafts, which --speculative-method settles.",
            info.role,
        )
