"""Readies a rank to swap pages with the ranks of other groups."""

import logging
from dataclasses import dataclass
from hashlib import blake2b

from moesaic.checkpoint.revision import of_drafter, pinned_files
from moesaic.core.loans import RankMemory
from moesaic.core.settings import Settings
from moesaic.parallel.topology import Topology
from moesaic.runner.copier import Copier
from moesaic.runner.page_layout import pieces_of
from moesaic.runner.runner import Runner
from moesaic.runner.transport import Transport

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Transfers:
    transport: Transport
    memories: list[RankMemory]  # of the shard's ranks
    page_format: str  # equal only where pages mean the same


def start_transfers(
    runner: Runner, copier: Copier, settings: Settings, topology: Topology, revision: str
) -> Transfers:
    """All the ranks of a group call this together, once their host tiers have begun to pin."""
    if any(kind.unscaled for kind in runner.caches.paged):
        logger.warning(
            "The checkpoint has no scales for an FP8 cache. Groups with roles must have the same, "
            "so they fit none and use 1. Check the model's answers."
        )
    copier.memory.wait()  # other ranks can read only what was registered
    pieces, info = pieces_of(runner, copier), topology.rank_info
    transport = Transport(copier.memory, pieces, runner.model.part, info.host)
    agent, addresses = transport.memory
    said = topology.share("host memory", [agent.hex(), addresses])
    first = info.rank - topology.shard.rank
    memories = [
        RankMemory(bytes.fromhex(agent), at) for agent, at in said[first:][: topology.layout.tp]
    ]
    drafter = of_drafter(settings)
    meaning = (
        (revision, settings.load_format == "dummy"),
        drafter and sorted(pinned_files(drafter).items()),
        (settings.quantization, settings.kv_cache_dtype, str(runner.model.embedding.dtype)),
        [kind.scales for kind in runner.caches.paged],
        [group.window for group in runner.capacity.page_groups],
        pieces,  # the drafter's too
    )
    return Transfers(
        transport, memories, blake2b(repr(meaning).encode(), digest_size=12).hexdigest()
    )
