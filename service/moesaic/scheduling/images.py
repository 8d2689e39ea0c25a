"""The image planner, which decides when images are encoded and caches their embeddings.

Only one sequence with images is part-way through its prompt at a time. So an embedding need be held
only for the plan that reads it, and at most one image is half encoded.
"""

from collections import OrderedDict
from dataclasses import dataclass

from moesaic.cache.sequence import Sequence
from moesaic.core.sequence import Image
from moesaic.core.step import Encode, ImageCapacity, Merge, pages_for


@dataclass(slots=True)
class _Unfinished:
    """An image that is too large for a step. Each step takes it through some layers."""

    owner: Sequence
    pages: list[int]
    layers_done: int = 0


class ImagePlanner:
    def __init__(self, capacity: ImageCapacity) -> None:
        self.encoded = self.hits = 0
        self._capacity, self._vision = capacity, capacity.vision
        self._blank = list(reversed(range(capacity.num_pages)))
        self._cache: OrderedDict[bytes, list[int]] = OrderedDict()  # least recently used first
        self._unfinished: _Unfinished | None = None
        # Of the plan being made.
        self._read: set[bytes] = set()
        self._encode: Encode | None = None
        self._merges: list[Merge] = []

    def plan_chunk(self, sequence: Sequence, end: int, first_token: int) -> int:
        """Return how far towards `end` the sequence can run, from `first_token` of the step."""
        start = sequence.planned
        for image in sequence.request.images:
            if image.end <= start:
                continue
            if image.start >= end:
                break
            if image.digest in self._cache:
                self.hits += image.start >= start
                self._cache.move_to_end(image.digest)
            elif not self._plan_encode(sequence, image):
                return max(image.start, start)
            self._read.add(image.digest)
            first, last = max(image.start, start), min(image.end, end)
            pages = self._cache[image.digest]
            self._merges.append(
                Merge(first_token + first - start, first - image.start, last - image.start, pages)
            )
        return end

    def end_plan(self) -> tuple[Encode | None, tuple[Merge, ...]]:
        planned = self._encode, tuple(self._merges)
        self._read, self._encode, self._merges = set(), None, []
        return planned

    def vacate(self, sequence: Sequence) -> None:
        if self._unfinished and self._unfinished.owner is sequence:
            self._blank += self._unfinished.pages
            self._unfinished = None

    def clear(self) -> None:
        while self._cache:
            self._blank += self._cache.popitem()[1]

    def _plan_encode(self, sequence: Sequence, image: Image) -> bool:
        """Return whether its embeddings will be there in this step."""
        each, most = self._vision.patches_per_token, self._capacity.step_patches
        patches, planned = image.tokens * each, self._encode.tokens * each if self._encode else 0
        if patches > most:
            pages = None if self._encode else self._plan_layers(sequence, image, patches)
        elif planned + patches <= most and (pages := self._allocate(image)):
            earlier = self._encode.images if self._encode else ()
            self._encode = Encode(0, self._vision.depth, (*earlier, (image, pages)))
        else:
            pages = None
        if pages:
            self._cache[image.digest] = pages
            self.encoded += 1
        return bool(pages)

    def _plan_layers(self, sequence: Sequence, image: Image, patches: int) -> list[int] | None:
        """Return its pages if these layers are its last. One runs, however much it costs."""
        if self._unfinished is None:
            if (pages := self._allocate(image)) is None:
                return None
            self._unfinished = _Unfinished(sequence, pages)
        job, vision = self._unfinished, self._vision
        first, most = job.layers_done, self._capacity.step_patches
        budget = sum(vision.layer_cost(layer, most) for layer in range(vision.depth))
        for layer in range(first, vision.depth):
            budget -= vision.layer_cost(layer, patches)
            if budget < 0 and layer > first:
                break
            job.layers_done += 1
        image = image._replace(patches=b"") if first else image
        self._encode = Encode(first, job.layers_done, ((image, job.pages),))
        if job.layers_done < vision.depth:
            return None
        self._unfinished = None
        return job.pages

    def _allocate(self, image: Image) -> list[int] | None:
        count = pages_for(image.tokens)
        held = sum(len(self._cache[digest]) for digest in self._read)
        if count + held > self._capacity.num_pages:
            return None
        while len(self._blank) < count:  # what this plan reads was used last, so it stays
            self._blank += self._cache.popitem(last=False)[1]
        return [self._blank.pop() for _ in range(count)]
