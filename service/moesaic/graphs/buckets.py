"""The sizes that have graphs."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace

from moesaic.core.step import Capacity, Demand, GraphMode, ImageCapacity, StepShape

MAX_DECODE_BUCKET = 256
MAX_PIECEWISE_BUCKET = 2048
MAX_PATCH_BUCKET = 4096
# Fewer sizes than plain steps have, since padding rows reach no expert and no cache. A step with
# more rows is long enough to hide the launches of the piecewise graphs.
_VERIFY_SIZES = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, MAX_DECODE_BUCKET)


@dataclass(frozen=True, slots=True)
class Buckets:
    """The token counts that have graphs, ascending. With none, every step runs eagerly."""

    decode: tuple[int, ...] = ()
    piecewise: tuple[int, ...] = ()
    draft: tuple[int, ...] = ()
    patches: tuple[int, ...] = ()  # for the vision tower
    verify: tuple[int, ...] = ()  # for decodes with drafts or shared prefixes
    adapters: bool = False  # the model has a second graph of each size, for steps with them

    @classmethod
    def covering(cls, capacity: Capacity) -> "Buckets":
        drafting = min(capacity.max_drafting, MAX_DECODE_BUCKET)
        rows = min(max(capacity.max_verify_rows, capacity.max_sequences), MAX_DECODE_BUCKET)
        buckets = cls(
            decode=_sizes(1, min(capacity.max_sequences, MAX_DECODE_BUCKET)),
            piecewise=_sizes(8, min(capacity.max_step_tokens, MAX_PIECEWISE_BUCKET)),
            draft=_sizes(1, drafting) if drafting else (),
            patches=_patch_sizes(capacity.images) if capacity.images else (),
            verify=(*(size for size in _VERIFY_SIZES if size < rows), rows) if rows > 1 else (),
            adapters=capacity.adapter_slots > 0,
        )
        return replace(buckets, decode=(), verify=()) if capacity.pools else buckets

    @property
    def shapes(self) -> list[StepShape]:
        """The shapes to capture, largest first so that later graphs fit in the same memory."""
        shapes = [StepShape(GraphMode.DECODE, size) for size in self.decode]
        drafts, shares = (1, False) if self.draft else (0, True)  # either leads to the same graph
        shapes += [StepShape(GraphMode.DECODE, size, drafts, shares=shares) for size in self.verify]
        shapes += [StepShape(GraphMode.PIECEWISE, size) for size in self.piecewise]
        shapes += [replace(shape, adapted=True) for shape in shapes if self.adapters]
        return sorted(shapes, key=lambda shape: -shape.num_tokens)

    @property
    def sharing_draft(self) -> tuple[int, ...]:
        """The drafter's sizes for sequences with shared prefixes: every other one."""
        return self.draft[::-2][::-1]

    def shape_for(self, num_tokens: int, *, decode_only: bool, tiled: bool = False) -> StepShape:
        sizes = self.verify if tiled else self.decode
        if decode_only and (index := bisect_left(sizes, num_tokens)) < len(sizes):
            return StepShape(GraphMode.DECODE, sizes[index])
        if (index := bisect_left(self.piecewise, num_tokens)) < len(self.piecewise):
            return StepShape(GraphMode.PIECEWISE, self.piecewise[index])
        return StepShape(GraphMode.EAGER, num_tokens)

    def fit(self, demands: Iterable[Demand]) -> StepShape:
        """Return the one shape that fits every shard's plan."""
        most = Demand._make(map(max, zip(*demands, strict=True)))
        tiled = most.drafts > 0 or most.shares
        shape = self.shape_for(most.tokens, decode_only=not most.prefills, tiled=tiled)
        if most.prefills or most.shares or most.adapted:
            shape = replace(shape, prefills=most.prefills, shares=most.shares, adapted=most.adapted)
        if not most.drafts:
            return shape
        sizes = Buckets(decode=self.sharing_draft if most.shares else self.draft)
        draft_shape = replace(sizes.shape_for(most.drafting, decode_only=True), shares=most.shares)
        return replace(shape, drafts=most.drafts, draft_shape=draft_shape)


def _patch_sizes(capacity: ImageCapacity) -> tuple[int, ...]:
    vision, most = capacity.vision, min(capacity.step_patches, MAX_PATCH_BUCKET)
    unit = vision.patches_per_token
    if vision.sees_squares:
        unit *= vision.max_tokens
    return tuple(
        unit * size for size in _sizes(1, max(most // unit, 1)) if size * unit >= most / 32
    )


def _sizes(smallest: int, largest: int) -> tuple[int, ...]:
    """Double up to 8, go by eights to 64, then take four steps to each doubling."""
    sizes, size = [], smallest
    while size < largest:
        sizes.append(size)
        size += size if size < 8 else max(8, 1 << (size.bit_length() - 3))
    return (*sizes, largest)
