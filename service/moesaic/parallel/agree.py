"""Settles how a step runs, and tells a shard's other ranks."""

import struct
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache
from operator import attrgetter
from typing import Any

import msgpack

from moesaic.core.sequence import Image, SamplingParams
from moesaic.core.step import (
    Admission,
    DecodeRow,
    Demand,
    Encode,
    GraphMode,
    Merge,
    PageGrant,
    PrefillRow,
    Score,
    Snapshot,
    StepPlan,
    StepShape,
)
from moesaic.graphs.buckets import Buckets
from moesaic.parallel.links import Link

_CLAIM = struct.Struct("!I?BIB")  # a shard's Demand, and its vote
_sampling_values = attrgetter(*(field.name for field in fields(SamplingParams)))
_decode_row = cache(DecodeRow)  # making hundreds anew was most of a follower's time


def agree(
    plan: StepPlan, buckets: Buckets, peers: Sequence[Link] = (), vote: int = 0
) -> StepShape | None:
    """Return the one shape that fits every shard's plan, or None if all are empty.

    Every leader sends one claim to each peer and reads one from each, so a claim also wakes them.
    Each votes for a number of drafts in the next step, and the lowest wins.
    """
    own = (*plan.demand, vote)
    for peer in peers:
        peer.send(_CLAIM.pack(*own))
    claims = [own, *(_CLAIM.unpack(peer.receive()) for peer in peers)]
    demands = [Demand._make(claim[:-1]) for claim in claims]
    if not any(demand.tokens for demand in demands):
        return None
    return replace(buckets.fit(demands), next_drafts=min(claim[-1] for claim in claims))


def announce(plan: StepPlan, shape: StepShape, followers: Sequence[Link]) -> None:
    if not followers:
        return
    admissions = []
    for each in plan.admissions:
        if not each.sampling.has_penalties:  # nothing else reads the tokens, and they can be many
            each = each._replace(prompt_ids=(), output_ids=())
        admissions.append((each.slot, _sampling_values(each.sampling), *each[2:]))
    decodes = [row.slot for row in plan.decodes]
    rows = (decodes, plan.prefills, admissions, plan.grants, plan.snapshots, plan.drafts)
    extras = plan.encode, plan.merges, plan.scores, plan.guided
    message = msgpack.packb((_pack_shape(shape), *rows, *extras), default=list)
    for follower in followers:
        follower.send(message)


def await_step(leader: Link) -> tuple[StepPlan, StepShape]:
    message = msgpack.unpackb(leader.receive(), use_list=False)
    shape, decodes, prefills, admissions, grants, snapshots, drafts, *extras = message
    encode, merges, scores, guided = extras
    plan = StepPlan(
        tuple(map(_decode_row, decodes)),
        tuple(map(PrefillRow._make, prefills)),
        tuple(_unpack_admission(*each) for each in admissions),
        tuple(map(PageGrant._make, grants)),
        tuple(map(Snapshot._make, snapshots)),
        drafts,
        encode and _unpack_encode(*encode),
        tuple(map(Merge._make, merges)),
        tuple(map(Score._make, scores)),
        guided,
    )
    return plan, _unpack_shape(*shape)


def _unpack_admission(slot: int, params: Any, *rest: Any) -> Admission:
    admission = Admission(slot, SamplingParams(*params), *rest)
    return admission._replace(images=tuple(map(Image._make, admission.images)))


def _unpack_encode(first_layer: int, end_layer: int, images: Any) -> Encode:
    return Encode(first_layer, end_layer, tuple((Image(*each), pages) for each, pages in images))


def _pack_shape(shape: StepShape) -> tuple[Any, ...]:
    inner = shape.draft_shape and _pack_shape(shape.draft_shape)
    return shape.mode, shape.num_tokens, shape.drafts, inner, shape.next_drafts


def _unpack_shape(mode: str, tokens: int, drafts: int, inner: Any, next_drafts: int) -> StepShape:
    return StepShape(GraphMode(mode), tokens, drafts, inner and _unpack_shape(*inner), next_drafts)
