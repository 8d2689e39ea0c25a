"""The kernels, as layers call them: Triton on a GPU, and the reference on the CPU.

A kernel writes to its first arguments and returns nothing, and a recorder sees it as one call.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, ParamSpec

from torch.overrides import handle_torch_function, has_torch_function_unary

from moesaic.kernels import adapter_inputs
from moesaic.kernels.reference import (
    adapters,
    attention,
    compressed,
    dense,
    drafts,
    experts,
    four_bit,
    fp8,
    grouped_norm,
    indexer,
    latent,
    latent_work,
    logits,
    moves,
    pairs,
    placement,
    pools,
    qk_norm,
    residual,
    routing,
    sampling,
    step,
    streams,
    text_drafts,
    tiled,
    vision,
)
from moesaic.kernels.reference import block_attention as blocks
from moesaic.kernels.reference import compressed_attention as over_entries
from moesaic.kernels.reference import delta_decode as decode
from moesaic.kernels.reference import delta_prefill as prefill
from moesaic.kernels.reference import prompt_attention as prompts

if TYPE_CHECKING:
    from moesaic.kernels import triton

P = ParamSpec("P")


def _kernel(
    reference: Callable[P, None], find_on_gpu: Callable[[], Callable[P, None]]
) -> Callable[P, None]:
    @cache
    def on_gpu() -> Callable[P, None]:
        global triton  # imported on first use, since a CPU install has no Triton
        from moesaic.kernels import triton

        return find_on_gpu()

    @wraps(reference)
    def launch(*args: P.args, **kwargs: P.kwargs) -> None:
        written: Any = args[0][0] if isinstance(args[0], tuple) else args[0]
        if written.is_cuda:
            on_gpu()(*args, **kwargs)
        elif has_torch_function_unary(written):  # true while the CPU recorder is listening
            handle_torch_function(launch, (written,), *args, **kwargs)
        else:
            reference(*args, **kwargs)

    launch.is_kernel = True  # type: ignore[attr-defined]
    return launch


def opaque(function: Callable[P, None]) -> Callable[P, None]:
    """Make a kernel of a function that is the same on every device."""
    return _kernel(function, lambda: function)


linear = _kernel(dense.linear, lambda: triton.dense.linear)
activated_linear = _kernel(dense.activated_linear, lambda: triton.dense.activated_linear)
float32_linear = _kernel(dense.float32_linear, lambda: triton.dense.float32_linear)
linear_by_head = opaque(dense.linear_by_head)  # cuBLAS
quantize_rows = _kernel(fp8.quantize_rows, lambda: triton.fp8.quantize_rows)
fp8_linear = _kernel(fp8.fp8_linear, lambda: triton.fp8.fp8_linear)
four_bit_linear = _kernel(four_bit.four_bit_linear, lambda: triton.four_bit.four_bit_linear)
rms_norm = _kernel(dense.rms_norm, lambda: triton.dense.rms_norm)
add_rms_norm = _kernel(dense.add_rms_norm, lambda: triton.dense.add_rms_norm)
add_normed = _kernel(residual.add_normed, lambda: triton.residual.add_normed)
mix_streams = _kernel(streams.mix_streams, lambda: triton.streams.mix_streams)
share_out_latents = _kernel(
    latent_work.share_out_latents, lambda: triton.latent_work.share_out_latents
)
cap_logits = _kernel(logits.cap_logits, lambda: triton.logits.cap_logits)
rescore_best = _kernel(logits.rescore_best, lambda: triton.logits.rescore_best)
qk_mean_squares = _kernel(qk_norm.qk_mean_squares, lambda: triton.qk_norm.qk_mean_squares)
qk_normalize = _kernel(qk_norm.qk_normalize, lambda: triton.qk_norm.qk_normalize)
activate = _kernel(dense.activate, lambda: triton.dense.activate)
sigmoid_gate = _kernel(dense.sigmoid_gate, lambda: triton.dense.sigmoid_gate)
add_gated = _kernel(dense.add_gated, lambda: triton.dense.add_gated)
delta_prefill = _kernel(prefill.delta_prefill, lambda: triton.delta_prefill.delta_prefill)
delta_decode = _kernel(decode.delta_decode, lambda: triton.delta_decode.delta_decode)
gate_and_norm = _kernel(grouped_norm.gate_and_norm, lambda: triton.grouped_norm.gate_and_norm)
rotate_and_cache = _kernel(attention.rotate_and_cache, lambda: triton.attention.rotate_and_cache)
paged_attention = _kernel(attention.paged_attention, lambda: triton.attention.paged_attention)
prompt_attention = _kernel(
    prompts.prompt_attention, lambda: triton.prompt_attention.prompt_attention
)
block_attention = _kernel(blocks.block_attention, lambda: triton.block_attention.block_attention)
tiled_attention = _kernel(tiled.tiled_attention, lambda: triton.tiled.tiled_attention)
tiled_latent_attention = _kernel(
    tiled.tiled_latent_attention, lambda: triton.tiled.tiled_latent_attention
)
gather_pages = _kernel(prompts.gather_pages, lambda: triton.prompt_attention.gather_pages)
cache_latents = _kernel(latent.cache_latents, lambda: triton.latent.cache_latents)
latent_attention = _kernel(latent.latent_attention, lambda: triton.latent.latent_attention)
expanded_attention = _kernel(latent.expanded_attention, lambda: triton.latent.expanded_attention)
cache_index_keys = _kernel(indexer.cache_index_keys, lambda: triton.indexer.cache_index_keys)
choose_keys = _kernel(indexer.choose_keys, lambda: triton.indexer.choose_keys)
cache_shared_keys = _kernel(
    compressed.cache_shared_keys, lambda: triton.compressed.cache_shared_keys
)
compress = _kernel(compressed.compress, lambda: triton.compressed.compress)
shelve_entries = _kernel(compressed.shelve_entries, lambda: triton.compressed.shelve_entries)
compressed_attention = _kernel(
    over_entries.compressed_attention, lambda: triton.compressed_attention.compressed_attention
)
pool_keys = _kernel(pools.pool_keys, lambda: triton.pools.pool_keys)
list_members = _kernel(pools.list_members, lambda: triton.pools.list_members)
rotate_patches = _kernel(vision.rotate_patches, lambda: triton.vision.rotate_patches)
norm_and_rotate_patches = _kernel(
    vision.norm_and_rotate_patches, lambda: triton.vision.norm_and_rotate_patches
)
span_attention = _kernel(vision.span_attention, lambda: triton.vision.span_attention)
route = _kernel(routing.route, lambda: triton.routing.route)
route_by_token = _kernel(routing.route_by_token, lambda: triton.routing.route_by_token)
run_experts = _kernel(experts.run_experts, lambda: triton.experts.run_experts)
run_fp8_experts = _kernel(fp8.run_fp8_experts, lambda: triton.fp8.run_fp8_experts)
run_four_bit_experts = _kernel(
    four_bit.run_four_bit_experts, lambda: triton.four_bit.run_four_bit_experts
)
add_updates = _kernel(adapters.add_updates, lambda: triton.adapters.add_updates)
mark_routes = _kernel(adapters.mark_routes, lambda: triton.adapters.mark_routes)
tile_pairs = _kernel(adapters.tile_pairs, lambda: triton.adapters.tile_pairs)
fill_tiles = opaque(adapter_inputs.fill_tiles)
multiply_pairs = _kernel(pairs.multiply_pairs, lambda: triton.pairs.multiply_pairs)
sum_pairs = _kernel(pairs.sum_pairs, lambda: triton.pairs.sum_pairs)
address_experts = _kernel(placement.address_experts, lambda: triton.placement.address_experts)
claim_experts = _kernel(placement.claim_experts, lambda: triton.placement.claim_experts)
move_pages = _kernel(moves.move_pages, lambda: triton.moves.move_pages)
unpack_inputs = _kernel(step.unpack_inputs, lambda: triton.step.unpack_inputs)
locate_tokens = _kernel(step.locate_tokens, lambda: triton.step.locate_tokens)
embed = _kernel(step.embed, lambda: triton.step.embed)
advance = _kernel(step.advance, lambda: triton.step.advance)
sample = _kernel(sampling.sample, lambda: triton.sampling.sample)
pair_with_previous = _kernel(drafts.pair_with_previous, lambda: triton.drafts.pair_with_previous)
carry_hidden = _kernel(drafts.carry_hidden, lambda: triton.drafts.carry_hidden)
carry_page_ends = _kernel(drafts.carry_page_ends, lambda: triton.drafts.carry_page_ends)
note_draft = _kernel(drafts.note_draft, lambda: triton.drafts.note_draft)
note_tokens = _kernel(text_drafts.note_tokens, lambda: triton.text_drafts.note_tokens)
draft_from_text = _kernel(text_drafts.draft_from_text, lambda: triton.text_drafts.draft_from_text)
