"""Times one layer's attention by each of its routes, in microseconds, and checks that they agree.

python -m benchmarks.bench_attention [decodes] [prompts]

"default" is what serving does. Where another column is clearly lower, change the constant that
names that route: `LEAST_SAVING` in scheduling/shared_prefixes.py, the tilings in
kernels/triton/tiles.py, or the rules in kernels/prompt_routes.py. Run `moesaic precompile` first.
On the CPU, contexts are 64 times shorter and the times mean nothing.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count, islice
from unittest import mock

import numpy as np
import torch

from moesaic.core.step import (
    PAGE_SIZE,
    Capacity,
    DecodeRow,
    GraphMode,
    PageGrant,
    PageGroup,
    PrefillRow,
    SharedPrefix,
    StepPlan,
    StepShape,
    pages_for,
)
from moesaic.graphs.cuda import CudaRecorder
from moesaic.kernels import attention
from moesaic.kernels.backends import choose_attention
from moesaic.kernels.inputs import FP8, KvCache, Latents
from moesaic.kernels.latent_attention import LatentBackend
from moesaic.models.spec import AttentionSpec, CacheScales, LatentSpec, RopeSpec
from tests.support.steps import filled_step, relative_error

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = torch.device("cuda" if ON_GPU else "cpu"), torch.bfloat16
SHORTER, LAYERS = (1, 4) if ON_GPU else (64, 1)  # so that no cache is still in L2 when next read


def grouped(heads: int, kv_heads: int, size: int) -> AttentionSpec:
    return AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=size, scale=size**-0.5, rope=None)


MODELS = {
    "Qwen3.5-35B": grouped(16, 2, 256),
    "Qwen3-30B": grouped(32, 4, 128),
    "Llama-8B": grouped(32, 8, 128),
    "DeepSeek at tp8": LatentSpec(
        heads=16,
        query_rank=1536,
        rank=512,
        nope_dim=128,
        value_dim=128,
        scale=0.07,
        rope=RopeSpec(dim=64, theta=1e4),
        interleaved=True,
    ),
}
DECODES = [  # a model, sequences, their context, how much of it they share, and their drafts
    *(("Qwen3.5-35B", 1, context, 0, 3) for context in (1024, 30_000)),
    ("Qwen3.5-35B", 1, 30_000, 0, 15),
    ("Qwen3.5-35B", 64, 1024, 0, 3),
    *(("Qwen3-30B", sequences, 1024, 0, 3) for sequences in (1, 64)),
    *(("Qwen3-30B", 8, shared + 256, shared, 0) for shared in (1024, 4096)),
    *((model, 64, 16_704, 16_384, 0) for model in ("Qwen3-30B", "Llama-8B", "DeepSeek at tp8")),
    ("DeepSeek at tp8", 1, 30_000, 0, 3),
]
PROMPTS = [  # rows, each one's tokens, and its length with them
    *((1, tokens, tokens) for tokens in (2048, 4096, 8192)),
    (1, 8192, 24_576),
    *((1, tokens, 80_000) for tokens in (16, 256, 600, 2048)),
    (1, 256, 4096),
    (8, 256, 8192),
]


def microseconds(run: Callable[[], None], *, in_graph: bool) -> float:
    run()
    if ON_GPU and in_graph:
        recorded = run
        run = CudaRecorder().capture(lambda _: recorded())
        run()
    module, repeats = torch.get_device_module(DEVICE), (50 if in_graph else 3) if ON_GPU else 1
    module.synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        run()
    module.synchronize()
    return 1e6 * (time.perf_counter() - began) / repeats / LAYERS


def step_of(lengths: list[int], shared: int, **rows):
    """Return a capacity, and the step's inputs and host rows. Pages are shuffled."""
    stem = shared // PAGE_SIZE
    total = stem + sum(pages_for(length) - stem for length in lengths)
    free = iter(np.random.default_rng(0).permutation(total).tolist())
    common = list(islice(free, stem))
    grants = tuple(
        PageGrant(slot, 0, common + list(islice(free, pages_for(length) - stem)))
        for slot, length in enumerate(lengths)
    )
    plan = StepPlan(grants=grants, **rows)
    capacity = Capacity(len(lengths), 8192, 81_920, (PageGroup(total),), max_drafts=15)
    shape = StepShape(GraphMode.EAGER, plan.num_tokens, shares=bool(shared))
    cached = dict(zip(count(), (length - 1 - plan.drafts for length in lengths)))
    return capacity, *filled_step(plan, shape, DEVICE, capacity, lengths=cached)[:2]


def layers_of(spec, capacity: Capacity, *, fp8: bool) -> list:
    def pages(*entry: int) -> torch.Tensor:
        shape = (capacity.page_groups[0].num_pages, PAGE_SIZE, *entry)
        return torch.randn(shape, dtype=DTYPE, device=DEVICE).to(FP8 if fp8 else DTYPE)

    if isinstance(spec, LatentSpec):
        shape = (spec.heads, spec.nope_dim + spec.value_dim, spec.rank)
        expansion = torch.randn(shape, dtype=DTYPE, device=DEVICE) / spec.rank**0.5
        return [Latents(pages(spec.cached_size), expansion, None) for _ in range(LAYERS)]
    entry, scales = (spec.kv_heads, spec.head_dim), CacheScales(1.0, 1.0) if fp8 else None
    return [KvCache(pages(*entry), pages(*entry), scales=scales) for _ in range(LAYERS)]


def compare(title: str, spec, step, routes: dict[str, list], *, fp8: bool = False) -> None:
    """Print a line. Each route is a list of patches, as a dotted name and its value."""
    capacity, inputs, host = step
    layers, decodes = layers_of(spec, capacity, fp8=fp8), host.num_decodes > 0
    shape = (len(inputs.token_ids), spec.heads)
    query = torch.randn((*shape, spec.head_dim), dtype=DTYPE, device=DEVICE)
    results, cells = [], []
    for name, patches in routes.items():
        results.append(out := query.new_empty((*shape, spec.value_dim)))
        with ExitStack() as patched:
            for target, value in patches:
                patched.enter_context(mock.patch(f"moesaic.kernels.{target}", value))
            if isinstance(spec, LatentSpec):
                backend = LatentBackend(spec, capacity, DEVICE, DTYPE)
            else:
                backend = choose_attention(spec, capacity, DEVICE, DTYPE, fp8_cache=fp8)
            backend.prepare(inputs, host)
            attend = backend.decode if decodes else backend.prefill

            def run(attend=attend, out=out) -> None:
                for layer in layers:
                    attend(out, query, layer)

            cells.append(f"{name} {microseconds(run, in_graph=decodes):.1f}")
        if not relative_error(out, results[0]) < 0.02:
            cells[-1] += " WRONG"
    print(f"{title}: {', '.join(cells)}", flush=True)


def decodes() -> None:
    routes = {
        "default": [],
        "token by token": [("tile_plan.TilePlanner.for_decodes", mock.Mock(return_value=None))],
    }
    if ON_GPU:
        from moesaic.kernels.triton.tiles import choose_tiled_tilings

        def twice_the_pieces(*args):
            wide, narrow = tilings = choose_tiled_tilings(*args)
            return tilings._make(x._replace(programs=2 * x.programs) for x in (wide, narrow))

        def half_the_pieces(*args):
            tilings = choose_tiled_tilings(*args)
            return tilings._replace(narrow=tilings.narrow._replace(programs=132))

        routes["twice the programs"] = [("triton.tiled.choose_tiled_tilings", twice_the_pieces)]
        routes["132 narrow programs"] = [("triton.tiled.choose_tiled_tilings", half_the_pieces)]
        routes["64 narrow queries"] = [("triton.tiles._NARROW_QUERIES", 64)]
    for model, sequences, context, shared, drafts in DECODES:
        title = f"{model}, {sequences} x {context}, {shared} shared, {drafts} drafts"
        shared, slots = shared // SHORTER, range(sequences)
        step = step_of(
            [context // SHORTER + 1 + drafts] * sequences,
            shared,
            decodes=tuple(map(DecodeRow, slots)),
            drafts=drafts,
            prefixes=(SharedPrefix(slots, shared),) * bool(shared),
        )
        compare(title, MODELS[model], step, routes)


def prompts() -> None:
    def splitting(all_rows: bool) -> tuple[str, object]:
        return "attention.short_chunks", lambda tokens, *_: np.full(len(tokens), all_rows)

    spec = MODELS["Qwen3-30B"]
    capacity = Capacity(1, 16, 16, (PageGroup(1),))
    built = choose_attention(spec, capacity, DEVICE, DTYPE, fp8_cache=False)
    print(f"Prompts of Qwen3-30B, by {built.name}:")
    routes = {"default": [], "split": [splitting(True)]}
    routes["Triton"] = [splitting(False), ("backends.suits_flashinfer", lambda *_: False)]
    if type(built) is not attention.PagedAttention:
        for name, gathers in (("gathered", True), ("paged", False)):
            rule = mock.Mock(return_value=gathers)
            routes[name] = [splitting(False), ("flashinfer.worth_gathering", rule)]
    for fp8 in (False, True):
        for rows, tokens, length in PROMPTS:
            title = f"{'FP8, ' * fp8}{rows} x {tokens} of {length}"
            tokens, length = (-(-size // SHORTER) for size in (tokens, length))
            chunks = (PrefillRow(n, length - tokens, [0] * tokens, True) for n in range(rows))
            step = step_of([length] * rows, 0, prefills=tuple(chunks))
            compare(title, spec, step, routes, fp8=fp8)
        routes.pop("paged", None)  # FlashAttention 3 cannot read FP8 pages


def main() -> None:
    parts = {"decodes": decodes, "prompts": prompts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=" or ".join(parts))
    with torch.inference_mode():
        for name in parser.parse_args().parts:
            parts[name]()


if __name__ == "__main__":
    main()
