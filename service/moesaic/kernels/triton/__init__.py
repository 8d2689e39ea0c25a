"""Triton kernels. Each has the name and arguments of its reference, which documents it."""

from moesaic.kernels.triton import (
    attention,
    delta_decode,
    delta_prefill,
    dense,
    drafts,
    experts,
    four_bit,
    fp8,
    grouped_norm,
    indexer,
    latent,
    logits,
    placement,
    prompt_attention,
    qk_norm,
    residual,
    routing,
    sampling,
    step,
    streams,
    text_drafts,
    vision,
)
from moesaic.kernels.triton.compiler import guard_the_compiler

__all__ = [
    "attention",
    "delta_decode",
    "delta_prefill",
    "dense",
    "drafts",
    "experts",
    "four_bit",
    "fp8",
    "grouped_norm",
    "indexer",
    "latent",
    "logits",
    "placement",
    "prompt_attention",
    "qk_norm",
    "residual",
    "routing",
    "sampling",
    "step",
    "streams",
    "text_drafts",
    "vision",
]

guard_the_compiler()
