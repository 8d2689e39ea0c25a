"""Warm-up, which builds every kernel and captures every graph that serving will run."""

import logging
import time
from dataclasses import dataclass, replace

import torch

from moesaic.core.errors import StartupError
from moesaic.core.sequence import Image, SamplingParams
from moesaic.core.step import (
    Capacity,
    DecodeRow,
    Encode,
    GraphMode,
    ImageCapacity,
    Merge,
    PageGrant,
    PrefillRow,
    Score,
    SlotSetup,
    StepPlan,
    StepShape,
    pages_for,
)
from moesaic.graphs.buckets import Buckets
from moesaic.kernels.prompt_routes import LONG_CONTEXT, SHORT_CHUNK
from moesaic.runner.budget import used_gpu_bytes
from moesaic.runner.cache_ranges import fit_cache_scales
from moesaic.runner.footprint import GIB
from moesaic.runner.image_encoder import ImageEncoder
from moesaic.runner.runner import Runner

logger = logging.getLogger(__name__)

_EVERY_OPTION = SamplingParams(
    top_k=2, top_p=0.9, min_p=0.01, presence_penalty=1, logit_bias=((0, 1),), logprobs=1
)


@dataclass(frozen=True, slots=True)
class WarmupReport:
    kernel_seconds: float
    capture_seconds: float
    capture_bytes: int  # on a GPU: the graphs' pool, and the driver's copy of them


def warm_up(runner: Runner, buckets: Buckets, *, fits_scales: bool = True) -> WarmupReport:
    """Build kernels and capture graphs by launching plans. They write to page 0, still unowned."""
    on_gpu = runner.device.type == "cuda"
    started = time.perf_counter()
    if on_gpu:  # the CPU compiles nothing
        _build_kernels(runner)
    if fits_scales:
        fit_cache_scales(runner)
    built, used = time.perf_counter(), used_gpu_bytes(runner.device)

    plans, shapes = [], buckets.shapes
    for shape in shapes:
        decodes = shape.num_tokens if shape.mode is GraphMode.DECODE else 0
        plans.append(_plan(runner.capacity, decodes, shape.num_tokens - decodes))
    has_passes = runner.drafter is not None and runner.drafter.passes(1)
    for shares, sizes in ((False, buckets.draft), (True, buckets.sharing_draft)):
        for sequences in reversed(sizes if has_passes else ()):
            plans.append(_plan(runner.capacity, sequences, 0, drafts=1))
            shapes.append(buckets.fit([plans[-1].demand._replace(shares=shares)]))
    for done, (plan, shape) in enumerate(zip(plans, shapes, strict=True)):
        if done % 16 == 0:
            logger.info("Capturing graphs: %d of %d", done, len(shapes))
        if on_gpu:  # cuBLAS loads a kernel for this very size
            eager = _eagerly(plan, shape.shares)
            _run(runner, plan, replace(eager, drafts=shape.drafts, adapted=shape.adapted))
        _run(runner, plan, shape, capture=True)
        if on_gpu:  # the first replay uploads the graphs
            _run(runner, plan, shape)
    if runner.encoder and (images := runner.capacity.images):
        _capture_tower(runner.encoder, images, buckets.patches, on_gpu)
    report = WarmupReport(
        built - started, time.perf_counter() - built, used_gpu_bytes(runner.device) - used
    )
    if shapes:
        memory = f" and {report.capture_bytes / GIB:.2f} GiB" if on_gpu else ""
        logger.info("Captured %d buckets in %.1f s%s", len(shapes), report.capture_seconds, memory)
    return report


def _build_kernels(runner: Runner) -> None:
    """Run each phase at sizes that halve down to 1. The largest step sets the allocator's peak."""
    capacity, attention = runner.capacity, runner.caches.backend_names
    logger.info(
        "Building kernels, with %s attention. Later starts will find them built.", attention
    )
    most_decodes = capacity.max_sequences - 1
    room = min(capacity.max_step_tokens - most_decodes, capacity.max_model_len)
    plans = [_plan(capacity, 0, size) for size in _halving(capacity.max_step_tokens)]
    plans += [_plan(capacity, size, 0) for size in _halving(capacity.max_rows)]
    if capacity.max_drafting:
        sequences = _halving(capacity.max_drafting)
        plans += [_plan(capacity, n, 0, drafts=1) for n in sequences]
        plans += [_plan(capacity, n, 0, capacity.drafts_that_fit(n)) for n in sequences]
    plans += [_plan(capacity, most_decodes, room), StepPlan()]
    plans.append(replace(_plan(capacity, 0, 1), scores=(Score(0, [0], 1),), guided=(0,)))
    if runner.caches.recurrent:  # its prefill has other tiles for many prompts
        plans.append(_plan(capacity, 0, capacity.max_sequences, prompt_len=1))
    if images := capacity.images:
        # A first and a last layer reach an image's peak. All of them could take seconds.
        largest, depth = images.max_patches, images.vision.depth
        plans += [StepPlan(encode=_blank(images, largest, n, n + 1)) for n in (0, depth - 1)]
        plans.append(replace(_plan(capacity, 0, 1), merges=(Merge(0, 0, 1, [0]),)))
    plans += [_after_a_long_context(capacity, size) for size in (1, SHORT_CHUNK)]
    steps = [(plan, _eagerly(plan)) for plan in plans]
    # Tiles have one set of kernels for few tokens, and one for many.
    sharing = [_plan(capacity, size, 0) for size in (1, capacity.max_sequences)]
    if capacity.max_drafting:
        sharing += [_plan(capacity, size, 0, drafts=1) for size in (1, capacity.max_drafting)]
    steps += [(plan, _eagerly(plan, shares=True)) for plan in sharing]
    if capacity.pools:
        steps = [(plan, shape) for plan, shape in steps if not (plan.decodes or plan.scores)]
    if runner.adapters is not None:
        steps += [(plan, replace(shape, adapted=True)) for plan, shape in steps if not plan.encode]
    for done, (plan, shape) in enumerate(steps):
        if done % 6 == 0:
            logger.info("Building kernels: %d of %d sizes", done, len(steps))
        try:
            _run(runner, plan, shape)
        except (RuntimeError, OSError) as error:
            if not any(tool in str(error).lower() for tool in ("nvcc", "ninja")):
                raise
            raise StartupError(
                "FlashInfer could not build its kernels. It needs ninja, and the nvcc of a CUDA "
                f"toolkit that matches torch, on PATH or under CUDA_HOME. {str(error)[-2000:]}"
            ) from None


def _capture_tower(
    encoder: ImageEncoder, capacity: ImageCapacity, sizes: tuple[int, ...], on_gpu: bool
) -> None:
    for patches in reversed(sizes):
        work = _blank(capacity, patches, 0, capacity.vision.depth)
        if on_gpu:  # eagerly, for cuBLAS
            encoder.encode(work._replace(end_layer=1))
            encoder.encode(work._replace(first_layer=work.end_layer - 1))
        encoder.encode(work, capture=True)
        if on_gpu:
            encoder.encode(work)


def _blank(capacity: ImageCapacity, patches: int, first_layer: int, end_layer: int) -> Encode:
    tokens = patches // capacity.vision.patches_per_token
    image = Image(0, 1, tokens, b"", bytes(patches * capacity.vision.patch_bytes))
    return Encode(first_layer, end_layer, [(image, [0] * pages_for(tokens))])


def _halving(largest: int) -> list[int]:
    return [largest] + [1 << power for power in reversed(range((largest - 1).bit_length()))]


def _eagerly(plan: StepPlan, shares: bool = False) -> StepShape:
    return Buckets().fit([plan.demand._replace(tokens=max(plan.num_tokens, 1), shares=shares)])


def _after_a_long_context(capacity: Capacity, tokens: int) -> StepPlan:
    """Return a dummy plan of one chunk, whose keys are split if the context can be that long."""
    plan = _plan(capacity, 0, min(tokens, capacity.max_step_tokens, capacity.max_model_len))
    [row] = plan.prefills
    length = min(LONG_CONTEXT + len(row.token_ids), capacity.max_model_len)
    return replace(
        plan,
        prefills=(row._replace(start=length - len(row.token_ids)),),
        grants=tuple(grant._replace(pages=[0] * pages_for(length)) for grant in plan.grants),
    )


def _plan(
    capacity: Capacity,
    decodes: int,
    prefill_tokens: int,
    drafts: int = 0,
    prompt_len: int | None = None,
) -> StepPlan:
    """Return a dummy plan. Where drafts allow more rows than slots, some rows share a slot."""
    slots = [row % capacity.max_sequences for row in range(decodes)]
    prompt_len = prompt_len or capacity.max_model_len
    prefills = tuple(
        PrefillRow(slot, 0, [0] * min(prompt_len, prefill_tokens - first), True)
        for slot, first in enumerate(range(0, prefill_tokens, prompt_len), decodes)
    )
    lengths = [1] * len(set(slots)) + [len(row.token_ids) for row in prefills]
    return StepPlan(
        decodes=tuple(map(DecodeRow, slots)),
        prefills=prefills,
        setups=tuple(
            SlotSetup(slot, SamplingParams() if slot else _EVERY_OPTION, 0, [0], [], slot)
            for slot in range(len(lengths))
        ),
        grants=tuple(
            PageGrant(slot, 0, [0] * pages_for(length), group)
            for slot, length in enumerate(lengths)
            for group in range(len(capacity.page_groups))
        ),
        drafts=drafts,
    )


def _run(runner: Runner, plan: StepPlan, shape: StepShape, *, capture: bool = False) -> None:
    torch.zero_(runner.slots.state.lengths)  # so that every decode row runs position 0
    runner.launch(plan, shape, capture=capture).result.wait()
