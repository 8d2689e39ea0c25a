"""Gives an FP8 cache the scales that its checkpoint lacks, by measuring what a prompt stores.

Keys and values are projections of normed states, so their size depends on the layer far more than
on the text. FP8's normal numbers span a factor of 28,672, which leaves room on both sides.
"""

import math
import random

import torch
from torch import Tensor

from moesaic.core.sequence import SamplingParams
from moesaic.core.step import PAGE_SIZE, PageGrant, PrefillRow, SlotSetup, StepPlan, pages_for
from moesaic.graphs.buckets import Buckets
from moesaic.kernels.inputs import FP8_MAX
from moesaic.models.spec import CacheScales
from moesaic.runner.runner import Runner

HEADROOM = 16  # what is clipped is at least this many times the largest that was measured
_TOKENS = 128
_LESS_THAN_ANY = 2.0**-12  # a new scale, over one that left only zeros


def fit_cache_scales(runner: Runner) -> None:
    """Run random tokens through the first pages, still unowned. All ranks do so together."""
    layers = [(kind, n) for kind in runner.caches.paged for n in kind.unscaled]
    if not layers:
        return
    plan, used = _random_prompt(runner)
    # The first round may clip, or store only zeros. The second measures under its scales.
    for if_zero in (_LESS_THAN_ANY, 1 / _LESS_THAN_ANY):
        stored = [[pages[:used].zero_() for pages in kind.stored(n)] for kind, n in layers]
        runner.launch(plan, Buckets().fit([plan.demand])).result.wait()
        for (kind, n), parts in zip(layers, stored, strict=True):
            old = kind.scales[n]
            assert old is not None
            keys, values = (_correction(part) or if_zero for part in (parts[0], parts[-1]))
            kind.rescale(n, CacheScales(old.keys * keys, old.values * values))


def _correction(stored: Tensor) -> float | None:
    """Return a power of two, which changes how no normal number is rounded."""
    peak = float(torch.nan_to_num(stored.float()).abs().max())
    return 2.0 ** math.ceil(math.log2(peak * HEADROOM / FP8_MAX)) if peak else None


def _random_prompt(runner: Runner) -> tuple[StepPlan, int]:
    """Return its plan, and how many pages it fills."""
    capacity, groups = runner.capacity, runner.capacity.page_groups
    room = min(group.num_pages for group in groups) * PAGE_SIZE
    tokens = min(_TOKENS, capacity.max_step_tokens, capacity.max_model_len, room)
    prompt, pages = random.Random(0).choices(range(runner.real_tokens), k=tokens), pages_for(tokens)
    plan = StepPlan(
        prefills=(PrefillRow(0, 0, prompt, True),),
        setups=(SlotSetup(0, SamplingParams(), 0, prompt, []),),
        grants=tuple(PageGrant(0, 0, range(pages), group) for group in range(len(groups))),
    )
    return plan, pages
