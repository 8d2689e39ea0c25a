"""Runs the vision tower, keeps its embeddings, and puts them among a step's own."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from moesaic.core.step import PAGE_SIZE, Encode, ImageCapacity, Merge
from moesaic.graphs.recorder import Call, Recorder
from moesaic.kernels.inputs import Dim, registry_of
from moesaic.kernels.patch_inputs import PatchInputs
from moesaic.layers.vision.tower import VisionTower
from moesaic.runner.host_copies import upload
from moesaic.runner.patches import cache_rows, lay_out

PATCH_REGISTRY = registry_of(PatchInputs)


class ImageEncoder:
    """The vision tower's runner and cache. It exchanges nothing, so shards need not agree on it."""

    def __init__(
        self, tower: VisionTower, capacity: ImageCapacity, recorder: Recorder, like: Tensor
    ) -> None:
        """`like` has the shape, type and device of the largest step's embeddings."""
        self._tower, self._config, self._recorder = tower, tower.config, recorder
        self.replays: dict[int, Call] = {}  # by number of patches
        taps = len(self._config.tapped_layers)
        self.cache = like.new_empty((1 + taps, capacity.num_pages * PAGE_SIZE + 1, like.shape[1]))
        self.features = like.new_zeros((taps, *like.shape))  # static, since graphs read it
        # Static, also because a large image waits here between steps.
        self._hidden = like.new_empty((capacity.max_patches, self._config.width))
        sizes = {Dim.PATCHES: capacity.max_patches, Dim.PIXELS: self._config.patch_bytes}
        self.whole = PatchInputs._make(
            like.new_empty(buffer.sizes(sizes), dtype=buffer.dtype)
            for buffer in PATCH_REGISTRY.values()
        )
        self._views = lru_cache(64)(lambda n: PatchInputs._make(each[:n] for each in self.whole))

    @torch.inference_mode()
    def encode(self, work: Encode, *, capture: bool = False) -> None:
        """Queue the work on the device, or record a graph of its size."""
        layers = range(work.first_layer, work.end_layer)
        patches = work.tokens * self._config.patches_per_token
        bucket = None
        if len(layers) == self._config.depth and not capture:
            bucket = min((size for size in self.replays if size >= patches), default=None)
        inputs = self._views(bucket or patches)
        if layers.start == 0:
            self._fill(inputs, work, patches)

        def run(_graph_break: object = None) -> None:
            self._tower(self.cache, self._hidden[: len(inputs.pixels)], inputs, layers)

        if capture:
            self.replays[patches] = self._recorder.capture(run)
        else:
            (self.replays[bucket] if bucket else run)()

    def merge(self, embeddings: Tensor, merges: Sequence[Merge]) -> None:
        """Put the images among a prefill step's embeddings, and rewrite its `features`."""
        if has_features := self._config.tapped_layers:
            self.features[:, : len(embeddings)].zero_()
        if not merges:
            return
        pairs = []
        for step_token, first, end, pages in merges:
            tokens = np.arange(first, end)
            pairs.append([tokens + step_token - first, cache_rows(pages, tokens)])
        values = np.concatenate(pairs, axis=1)
        upload(indices := embeddings.new_empty(values.shape, dtype=torch.int64), values)
        targets, rows = indices
        embeddings.index_copy_(0, targets, self.cache[0].index_select(0, rows))
        if has_features:
            self.features.index_copy_(1, targets, self.cache[1:].index_select(1, rows))

    def _fill(self, inputs: PatchInputs, work: Encode, patches: int) -> None:
        staged = [torch.empty_like(each, device="cpu", pin_memory=each.is_cuda) for each in inputs]
        fields = {name: each.numpy() for name, each in zip(PATCH_REGISTRY, staged, strict=True)}
        for name, buffer in PATCH_REGISTRY.items():
            fields[name][patches:] = buffer.padding
        first = 0
        for image, pages in work.images:
            lay_out(fields, first, image, pages, self._config)
            first += image.tokens * self._config.patches_per_token
        for target, source in zip(inputs, staged, strict=True):
            target.copy_(source, non_blocking=True)
