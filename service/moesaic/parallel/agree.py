"""Settles how a step runs, and tells a shard's other ranks."""

import struct
from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter

import msgpack

from moesaic.core.sequence import SamplingParams
from moesaic.core.step import (
    Admission,
    DecodeRow,
    GraphMode,
    PageGrant,
    PrefillRow,
    StepPlan,
    StepShape,
)
from moesaic.graphs.buckets import Buckets
from moesaic.parallel.links import Link

_CLAIM = struct.Struct("!I?")  # a shard's tokens, and whether it prefills
_sampling_values = attrgetter(*(field.name for field in fields(SamplingParams)))


def agree(plan: StepPlan, buckets: Buckets, peers: Sequence[Link] = ()) -> StepShape | None:
    """Return the one shape that fits every shard's plan, or None if all are empty.

    Every leader sends one claim to each peer and reads one from each, so a claim also wakes them.
    """
    own = (plan.num_tokens, bool(plan.prefills))
    for peer in peers:
        peer.send(_CLAIM.pack(*own))
    tokens, prefills = zip(own, *(_CLAIM.unpack(peer.receive()) for peer in peers), strict=True)
    return buckets.shape_for(max(tokens), decode_only=not any(prefills)) if any(tokens) else None


def announce(plan: StepPlan, shape: StepShape, followers: Sequence[Link]) -> None:
    if not followers:
        return
    admissions = [
        # A rank reads these tokens only for penalties, and they can be many.
        (slot, _sampling_values(params), choice, *(ids if params.has_penalties else ((), ())))
        for slot, params, choice, *ids in plan.admissions
    ]
    decodes = [row.slot for row in plan.decodes]
    step = (shape.mode, shape.num_tokens, decodes, plan.prefills, admissions, plan.grants)
    message = msgpack.packb(step, default=list)
    for follower in followers:
        follower.send(message)


def await_step(leader: Link) -> tuple[StepPlan, StepShape]:
    message = msgpack.unpackb(leader.receive(), use_list=False)
    mode, num_tokens, decodes, prefills, admissions, grants = message
    plan = StepPlan(
        tuple(map(DecodeRow, decodes)),
        tuple(map(PrefillRow._make, prefills)),
        tuple(
            Admission(slot, SamplingParams(*params), *rest) for slot, params, *rest in admissions
        ),
        tuple(map(PageGrant._make, grants)),
    )
    return plan, StepShape(GraphMode(mode), num_tokens)
