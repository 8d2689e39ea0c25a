"""How large a rank's host tier is."""

import logging

from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.host.memory import GIB, MOST_USE, spare_for_each_rank, total_memory
from moesaic.runner.copier import Copier, pools_of
from moesaic.runner.runner import Runner

logger = logging.getLogger(__name__)

_MOST_TIMES_THE_CACHE = 8  # by default
_LEAST_FOR_TRANSFERS = GIB  # likewise


def tier_bytes(settings: Settings, ranks_on_node: int, *, on_gpu: bool) -> int:
    """Return the most that a rank may take, or raise if the size that was asked for cannot fit."""
    if (size := settings.kv_offloading_size) is None:
        wanted = on_gpu and settings.enable_prefix_caching
        share = settings.gpu_memory_utilization
        spare = spare_for_each_rank(ranks_on_node, share) if wanted else 0
        return max(spare, _LEAST_FOR_TRANSFERS) if settings.prefill_groups else spare
    nbytes, total = int(size * GIB / settings.tensor_parallel_size), total_memory()
    if nbytes * ranks_on_node > MOST_USE * total:
        raise StartupError(
            f"--kv-offloading-size {size:g} needs {nbytes * ranks_on_node / GIB:.1f} GiB on this "
            f"node, over {MOST_USE:.0%} of the {total / GIB:.1f} GiB that it or its container "
            "has. Lower it. The size is for each shard."
        )
    return nbytes


def start_tier(runner: Runner, settings: Settings, nbytes: int) -> Copier | None:
    asked = settings.kv_offloading_size is not None
    if not nbytes:
        if not asked and settings.enable_prefix_caching and runner.device.type == "cuda":
            logger.info("There is no host tier, since the host has too little memory to spare.")
        return None
    pools = pools_of(runner.caches, runner.capacity)
    if not asked:
        cache = sum(len(each.parts[0]) * each.page_bytes for each in pools)
        nbytes = min(nbytes, _MOST_TIMES_THE_CACHE * cache)
    copier = Copier(pools, nbytes)
    logger.info(
        "The host tier will hold %s tokens, in %.2f GiB for each rank (--kv-offloading-size).",
        f"{copier.cache_tokens:,}",
        nbytes / GIB,
    )
    return copier
