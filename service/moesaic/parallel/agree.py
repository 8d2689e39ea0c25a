"""The two exchanges before a step: shards agree on its shape, and tell their other ranks."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import cache
from typing import Any

import msgpack

from moesaic.core.adapters import AdapterLoad
from moesaic.core.sequence import Image, SamplingParams
from moesaic.core.step import (
    CopyState,
    DecodeRow,
    Demand,
    Encode,
    GraphMode,
    Merge,
    PageGrant,
    PrefillRow,
    Reply,
    Score,
    SharedPrefix,
    SlotSetup,
    Snapshot,
    StepPlan,
    StepShape,
)
from moesaic.graphs.buckets import Buckets
from moesaic.parallel.links import Channel, Link

_CLAIM = struct.Struct("!I?BI??B")  # a shard's Demand and its vote. Any adapter loads follow.
_SAMPLING_FIELDS = [field.name for field in fields(SamplingParams)]
_PLAN_FIELDS = [field.name for field in fields(StepPlan)]


def agree(
    plan: StepPlan, buckets: Buckets, peers: Sequence[Channel] = (), vote: int = 0
) -> StepShape | None:
    """Return the one shape that fits every shard's plan, or None if all are empty.

    Every leader sends one claim to each peer and reads one from each, so a claim also wakes them.
    Each votes for a number of drafts in the next step, and the lowest wins.
    """
    claims, loads = [own := (*plan.demand, vote)], plan.adapter_loads
    for peer in peers:
        peer.send(_CLAIM.pack(*own) + (msgpack.packb(loads) if loads else b""))
    for message in (peer.receive() for peer in peers):
        claims.append(_CLAIM.unpack_from(message))
        if more := message[_CLAIM.size :]:
            loads += tuple(map(AdapterLoad._make, msgpack.unpackb(more)))
    demands = [Demand._make(claim[:-1]) for claim in claims]
    if not any(demand.tokens for demand in demands):
        return None
    next_drafts = min(claim[-1] for claim in claims)
    return replace(buckets.fit(demands), next_drafts=next_drafts, adapter_loads=loads)


def announce(plan: StepPlan, shape: StepShape, followers: Sequence[Link]) -> None:
    if not followers:
        return
    parts = {name: getattr(plan, name) for name in _PLAN_FIELDS}
    parts["decodes"] = [row.slot for row in plan.decodes]
    parts["setups"] = [_pack_setup(setup) for setup in plan.setups]
    # Most fields of most plans are empty, which is their default.
    parts = {name: part for name, part in parts.items() if part}
    message = msgpack.packb((_pack_shape(shape), parts), default=list)
    for follower in followers:
        follower.send(message)


def await_step(receive: Callable[[], bytes]) -> tuple[StepPlan, StepShape]:
    shape, parts = msgpack.unpackb(receive(), use_list=False)
    for name in parts.keys() & _ITEM_READERS:
        parts[name] = tuple(map(_ITEM_READERS[name], parts[name]))
    if "encode" in parts:
        parts["encode"] = _unpack_encode(*parts["encode"])
    return StepPlan(**parts), _unpack_shape(*shape)


def _pack_setup(setup: SlotSetup) -> dict[str, Any]:
    if not setup.sampling.has_penalties:  # nothing else reads the tokens, and they can be many
        setup = setup._replace(prompt_ids=(), output_ids=())
    sampling = {name: getattr(setup.sampling, name) for name in _SAMPLING_FIELDS}
    return setup._asdict() | {"sampling": sampling}


def _unpack_setup(parts: dict[str, Any]) -> SlotSetup:
    parts["sampling"] = SamplingParams(**parts["sampling"])
    parts["images"] = tuple(map(Image._make, parts["images"]))
    return SlotSetup(**parts)


def _unpack_encode(first_layer: int, end_layer: int, images: Any) -> Encode:
    images = tuple((Image._make(image), pages) for image, pages in images)
    return Encode(first_layer, end_layer, images)


_ITEM_READERS: dict[str, Callable[[Any], Any]] = {
    "decodes": cache(DecodeRow),  # making hundreds anew was most of a follower's time
    "prefills": PrefillRow._make,
    "prefixes": SharedPrefix._make,
    "setups": _unpack_setup,
    "replies": Reply._make,
    "grants": PageGrant._make,
    "commands": CopyState._make,
    "snapshots": Snapshot._make,
    "merges": Merge._make,
    "scores": Score._make,
    "adapter_loads": AdapterLoad._make,
}


def _pack_shape(shape: StepShape) -> tuple[Any, ...]:
    inner = shape.draft_shape and _pack_shape(shape.draft_shape)
    rest = shape.next_drafts, shape.shares, shape.adapted, shape.adapter_loads
    return shape.mode, shape.num_tokens, shape.drafts, inner, *rest


def _unpack_shape(mode: str, tokens: int, drafts: int, inner: Any, *rest: Any) -> StepShape:
    return StepShape(GraphMode(mode), tokens, drafts, inner and _unpack_shape(*inner), *rest)
