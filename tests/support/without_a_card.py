"""Compiles each Triton variant that an engine would launch, and runs the references.

    python -m tests.support.without_a_card FOLDER [SETTINGS_AS_JSON [PROCESSORS [CAPABILITY]]]

It prints the variants built in warm-up and after it. The interpreter accepts code that the compiler
refuses, and knows no variants.
"""

import json
import pkgutil
import re
import sys
from functools import wraps
from importlib import import_module
from inspect import isfunction
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from moesaic.kernels import cards, reference
from moesaic.kernels.disassembly import unwritten_descriptors
from moesaic.kernels.triton import compiler, tiles

compiled = {}
_HASTY = ("st.global", "cp.async.bulk.tensor")  # the latter moves tokens as well as weights


def compile_in_place_of_launching(capability, processors):
    tiles._generation, tiles.processors = lambda _: capability // 10, lambda _: processors
    cards.has_fp8 = lambda _: capability >= 89
    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    driver.set_active(card)
    run = JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only


def call_both(on_cpu, on_gpu):
    @wraps(on_cpu)
    def both(*args, **options):
        on_gpu(*args, **options)
        on_cpu(*args, **options)

    return both


def shadow_the_references():
    """Before `ops` is imported, since that binds them."""
    pairs = [  # all first, so that one reference calls another's plain form
        [import_module(f"moesaic.kernels.{kind}.{found.name}") for kind in ("reference", "triton")]
        for found in pkgutil.iter_modules(reference.__path__)
    ]
    for plain, fast in pairs:
        for name, function in list(vars(plain).items()):
            own = getattr(function, "__module__", "") == plain.__name__
            if own and isfunction(getattr(fast, name, None)):
                setattr(plain, name, call_both(function, getattr(fast, name)))


def writes_before_it_waits(kernel):
    """Only a kernel that overlaps those before it must wait for them."""
    before, wait, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
    return kernel.metadata.launch_pdl and (not wait or any(map(before.__contains__, _HASTY)))


def describe(kernel):
    """It scans again, since Triton's cache may have spared the compiler."""
    products = set(re.findall(r"\b(wgmma|tcgen05|mma\.sync)", kernel.asm["ptx"]))
    listing = compiler.disassemble(kernel.asm["cubin"]) if "wgmma" in products else ""
    return {
        "name": kernel.name,
        "module": kernel.src.fn.__module__.split(".")[3],
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "products": sorted(products),
        "hasty": writes_before_it_waits(kernel),
        # If ptxas cannot let products overlap, it waits after each.
        "waits": (listing.count("WARPGROUP.DEPBAR"), listing.count("HGMMA")),
        "unwritten": unwritten_descriptors(listing),
    }


def tile_as_on_a_gpu():
    """Take a card's tiles, and let a tiny model's contexts count as long."""
    from moesaic.kernels import attention, latent_attention, prompt_routes
    from moesaic.runner import warmup
    from moesaic.scheduling import shared_prefixes

    for module in (attention, latent_attention):

        def widths(spec, _, dtype, own=module.tile_widths):
            with mock.patch("torch.empty", lambda size, dtype, device: torch.zeros(size).to(dtype)):
                return own(spec, SimpleNamespace(type="cuda"), dtype)

        module.tile_widths = widths
    prompt_routes.LONG_CONTEXT = warmup.LONG_CONTEXT = 64
    shared_prefixes.LEAST_SAVING = shared_prefixes._LEAST_PAGES = 1


def main(folder, settings="{}", processors="1", capability="90"):
    """By default the card is a Hopper with so few processors that a tiny model fills it."""
    compile_in_place_of_launching(int(capability), int(processors))
    shadow_the_references()
    tile_as_on_a_gpu()
    from moesaic.bench.adapters import add_random_adapters
    from moesaic.core.sequence import SamplingParams
    from moesaic.runner import warmup
    from tests.support.engines import GREEDY, generate, random_prompts, tiny_engine

    def warm_up_as_on_a_gpu(runner, buckets, **options):
        with mock.patch.object(runner, "device", SimpleNamespace(type="cuda")):
            return warmup.warm_up(runner, buckets, **options)

    with (
        mock.patch("moesaic.engine.startup.warm_up", warm_up_as_on_a_gpu),
        mock.patch.object(warmup, "used_gpu_bytes", return_value=0),
    ):
        engine = tiny_engine(folder, load_format="dummy", dtype="bfloat16", **json.loads(settings))
    early = len(compiled)
    prompts = random_prompts([1, 2, 150, 17, 64, 33, 3], engine.info.vocab_size)
    penalized = SamplingParams(top_p=0.9, presence_penalty=1, logprobs=2)
    generate(engine, prompts, 20, [GREEDY, penalized] * 4)
    generate(engine, [prompts[2]], 5)
    generate(engine, [prompts[2][: 150 - 7 * n] + prompts[n][:20] for n in range(6)], 5)
    if engine.rank.adapters:
        [name] = add_random_adapters(engine, 1)
        generate(engine, [*prompts, prompts[2][::-1]], 8, adapter=name)
    variants = list(map(describe, compiled.values()))
    print(json.dumps({"early": variants[:early], "late": variants[early:]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
