"""Settles how a step runs."""

from moesaic.core.step import StepPlan, StepShape
from moesaic.graphs.buckets import Buckets


def agree(plan: StepPlan, buckets: Buckets) -> StepShape:
    """Return the shape that every rank runs. A group of one shard has only its own plan to fit."""
    return buckets.shape_for(plan.num_tokens, decode_only=not plan.prefills)
