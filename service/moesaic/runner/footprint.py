"""How many bytes each part of a rank takes, by arithmetic on the model's spec."""

from moesaic.checkpoint.adapter_layout import AdapterLayout
from moesaic.core.layout import Layout
from moesaic.core.step import PAGE_SIZE, Capacity, ImageCapacity, pages_for
from moesaic.graphs.buckets import Buckets
from moesaic.kernels.latent_attention import scratch_bytes
from moesaic.kernels.prompt_routes import gathered_bytes, suits_flashinfer
from moesaic.layers import compressed_pages
from moesaic.layers.moe import MAX_EXPERT_ROWS
from moesaic.layers.vision.layer import MAX_MLP_ROWS, padded_inner
from moesaic.models.spec import (
    STREAMS,
    AttentionSpec,
    BlockSpec,
    CompressedSpec,
    DrafterSpec,
    LatentSpec,
    ModelSpec,
    Part,
)
from moesaic.parallel.collectives import most_fused_tokens
from moesaic.parallel.dispatch import MAX_FIXED_R
from moesaic.runner.text_drafter import REPLY_BYTES

MIB, GIB = 1 << 20, 1 << 30
# The CUDA context, kernels' code, and the workspaces of cuBLAS and FlashInfer.
CUDA_RUNTIME_BYTES = 1280 * MIB
# What the driver keeps for one layer of one bucket's graphs.
_GRAPH_BYTES_PER_LAYER = 256 << 10
# The allocator rounds blocks up, and cannot use every gap.
_ALLOCATOR_SLACK = 1.5
# Estimates: a communicator's channels, and the buffers for sending to one more rank.
_NCCL_BYTES, _NCCL_BYTES_PER_PEER = 768 * MIB, 32 * MIB


def routing_bytes(spec: ModelSpec) -> int:
    """Return the size of a token's expert ids and weights."""
    return 8 * spec.moe.routing.top_k if spec.moe else 0


def fixed_parts(
    spec: ModelSpec,
    layout: Layout,
    weights: int,
    capacity: Capacity,
    buckets: Buckets,
    itemsize: int,
    on_gpu: bool,
) -> dict[str, int]:
    """Return the bytes of all but the KV cache and the states, which share what is left."""
    part, hidden = spec.part(layout), spec.hidden_size
    kinds = {each.op.kind.shard(part) for each in spec.running_sublayers}
    costs = [kind.cost(spec.usage(itemsize)) for kind in kinds]
    rows, tokens = capacity.max_rows, capacity.max_step_tokens
    vocab = 0 if spec.pooling else part.padded_vocab_size(spec.vocab_size)

    # Sublayers side by side have three inputs, and one more result.
    streams = 3 + 4 * any(each.beside for each in spec.sublayers)
    streams += (STREAMS + 1) * bool(spec.streams)  # with the sums that mix them
    layer_inputs = 2 * spec.num_layers * spec.layer_input.width if spec.layer_input else 0

    scratch = on_gpu * max((each.scratch_bytes for each in spec.quantization.schemes), default=0)

    def activations(tokens: int, rows: int, float_copies_of_logits: int) -> int:
        routed = min(_received(layout, tokens), MAX_EXPERT_ROWS)
        widest = max(max(tokens * c.activations, routed * c.expert_activations) for c in costs)
        widest += int(widest * max((s.scratch_share for s in spec.quantization.schemes), default=0))
        logits = (
            rows * vocab * (4 * float_copies_of_logits + (2 * itemsize if layout.tp > 1 else 0))
        )
        values = widest + tokens * (streams * hidden + layer_inputs)
        return int(_ALLOCATOR_SLACK * (values * itemsize + logits)) + scratch

    parts = {
        "weights": weights,
        "buffers": tokens * (2 * hidden + sum(cost.buffers for cost in costs)) * itemsize
        + capacity.max_sequences * vocab * 8  # penalties and biases
        + rows * vocab * itemsize  # logits
        + rows * vocab // 4  # masks
        + capacity.max_model_len * sum(rope.dim for rope in spec.ropes) * 4  # rotary tables
        + rows * pages_for(capacity.max_model_len) * 4 * len(capacity.page_groups),
        "activations": activations(tokens, capacity.sampled_at_once, 3),
    }
    if pooling := spec.pooling:  # in float32: totals and results, and the copies that are pooled
        parts["weights"] += sum(4 * (each.inputs + 1) * each.outputs for each in pooling.dense)
        parts["buffers"] += 32 * capacity.max_sequences * max(hidden, pooling.size)
        parts["activations"] += 0 if pooling.reads_one_token else 8 * tokens * hidden
    if capacity.max_drafts and not spec.runs_draft:
        parts["buffers"] += REPLY_BYTES
    for kind in kinds:
        if isinstance(kind, LatentSpec):  # its back end has scratch of its own
            static, passing = scratch_bytes(kind, capacity, itemsize, on_gpu=on_gpu)
            parts["buffers"] += static
            parts["activations"] += int(_ALLOCATOR_SLACK * passing)
        elif isinstance(kind, CompressedSpec):
            parts["buffers"] += compressed_pages.scratch_bytes(kind, capacity)
        elif isinstance(kind, AttentionSpec) and on_gpu and suits_flashinfer(kind, itemsize):
            parts["buffers"] += gathered_bytes(kind, capacity)
    if spec.drafts_from_streams:  # a step's are kept, and the head norms, copies and projects them
        parts["buffers"] += (tokens + capacity.max_sequences) * STREAMS * hidden * itemsize
        parts["activations"] += 3 * tokens * STREAMS * hidden * itemsize
    if spec.drafter:
        parts["drafter"] = _drafter_bytes(
            spec.drafter.shard(part), part, capacity, itemsize, on_gpu
        )
    for op in (each.op for each in spec.running_sublayers):
        if isinstance(op, LatentSpec) and (indexer := op.own_indexer):  # its unfinished pools
            members = capacity.max_sequences * indexer.ring_size(capacity.max_drafts)
            parts["buffers"] += members * 2 * indexer.head_dim * itemsize
    if images := capacity.images:
        parts["images"] = _image_bytes(images, max(buckets.patches, default=0), hidden, itemsize)
        # A step's features, and their copy on the way there.
        parts["images"] += 2 * len(images.vision.tapped_layers) * tokens * hidden * itemsize
    if layout.sends_tokens:
        # Tokens and results, and the collective dispatcher's packed copy of each. Either
        # dispatcher must fit, since the choice comes later.
        token_bytes = spec.routed_size * itemsize + routing_bytes(spec)
        parts["all-to-all"] = 4 * _received(layout, tokens) * token_bytes
    if layout.balances and (moe := spec.moe):  # one layer's experts, on their way in
        held = layout.experts_per_rank(moe.routing.experts)
        parts["expert moves"] = held * max(cost.expert_weights for cost in costs) * itemsize
    if on_gpu:
        parts["CUDA runtime"] = CUDA_RUNTIME_BYTES
        if layout.size > 1:
            communicators = 2 if layout.tp > 1 and layout.dp > 1 else 1
            peers = (layout.size if layout.sends_tokens else layout.tp) - 1
            parts["NCCL"] = communicators * _NCCL_BYTES + peers * _NCCL_BYTES_PER_PEER
            # The fused all-reduce has four buffers, each with room for every rank's part.
            parts["NCCL"] += 4 * layout.tp * most_fused_tokens(layout.tp, hidden) * hidden * 2
        if shapes := buckets.shapes:
            pool = activations(
                shapes[0].num_tokens, max(buckets.decode + buckets.verify, default=0), 2
            )
            drafting = len(buckets.draft) + len(buckets.sharing_draft)
            layers = len(shapes) * spec.num_layers + drafting
            layers += drafting * (spec.drafter.model.num_layers if spec.drafter else 0)
            layers += len(buckets.patches) * (spec.vision.depth if spec.vision else 0)
            parts["graphs"] = pool + layers * _GRAPH_BYTES_PER_LAYER
    return parts


def nccl_ep_bytes(
    spec: ModelSpec, layout: Layout, capacity: Capacity, itemsize: int, *, twins: bool
) -> int:
    """It has a communicator, two banks of two buffers, and each batch's inbox and results."""
    places = layout.size * min(layout.tokens_per_rank(capacity.max_step_tokens), MAX_FIXED_R)
    return _NCCL_BYTES + (6 + 2 * twins) * places * spec.routed_size * itemsize


def adapter_scratch(
    adapters: AdapterLayout,
    spec: ModelSpec,
    layout: Layout,
    capacity: Capacity,
    buckets: Buckets,
    itemsize: int,
) -> int:
    """Return what a step with adapters adds: shrunk rows, and experts' pairs before activation."""
    total, top_k = 0, spec.moe.routing.top_k if spec.moe else 0
    for tokens in (capacity.max_step_tokens, max(buckets.piecewise, default=0)):  # eager, graphs
        rows = min(_received(layout, tokens), MAX_EXPERT_ROWS)
        sizes = [4 * max(4 * tokens, 4096) * site.most_rows for site in adapters.dense.each]
        for site in adapters.experts.each[::2]:  # gate and up. FP8 tokens are widened first.
            _, outputs, inputs = site.shape
            sizes.append(rows * (top_k * (outputs * itemsize + 4 * site.most_rows) + 8 * inputs))
        total += int(_ALLOCATOR_SLACK * max(sizes))
    return total


def _received(layout: Layout, tokens: int) -> int:
    return layout.size * layout.tokens_per_rank(tokens) if layout.sends_tokens else tokens


def _drafter_bytes(
    own: DrafterSpec, part: Part, capacity: Capacity, itemsize: int, on_gpu: bool
) -> int:
    """Return what a drafter takes besides weights and pages: buffers, and its peak in a pass."""
    model, rows, tokens = own.model, capacity.max_drafting, capacity.max_step_tokens
    hidden, attention, run = model.hidden_size, own.attentions[0], rows * own.tokens_a_pass
    logits = run * model.vocab_size * part.layout.tp
    static = tokens * (len(own.taps) + 2) * hidden + run * (hidden + 2 * attention.key_size)
    static += logits * isinstance(own.design, BlockSpec)
    widest = max(each.op.cost(model.usage(itemsize)).activations for each in model.sublayers)
    passing = run * (widest + 4 * hidden) + 3 * rows * own.target_vocab_size
    passing += 2 * logits * (part.layout.tp > 1)  # to gather them
    copies = _ALLOCATOR_SLACK * (1 + on_gpu)  # the graphs' pool has its own
    angles = capacity.max_model_len * attention.head_dim * 4
    return int((static + copies * passing) * itemsize) + angles


def _image_bytes(images: ImageCapacity, graphs: int, hidden: int, itemsize: int) -> int:
    """Return what images take: the cache, static buffers, and the eager and graph peaks."""
    vision = images.vision
    mlp = (2 + vision.gated) * padded_inner(vision) * itemsize

    def peak(patches: int) -> float:
        angles = 6 * vision.width // vision.heads
        wide = patches * (4 * vision.width * itemsize + angles)
        return _ALLOCATOR_SLACK * max(wide, min(patches, MAX_MLP_ROWS) * (mlp + 4 * vision.width))

    static = images.max_patches * (vision.width * itemsize + vision.patch_bytes + 40)
    static += images.num_pages * PAGE_SIZE * hidden * itemsize * (1 + len(vision.tapped_layers))
    return int(static + peak(images.max_patches) + peak(graphs))
