"""The flags and the table of `moesaic plan`."""

import argparse
import json
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING

from moesaic.bench.workload import Workload
from moesaic.commands.arguments import count, positive, workload
from moesaic.commands.flags import add_settings_flags, settings_from_flags
from moesaic.core.errors import StartupError

if TYPE_CHECKING:
    from moesaic.bench.layouts import Estimate

# GiB that CUDA shows; then the measured bytes a second in a copy, and bfloat16 FLOP/s.
_CARDS = {"h100": (79.1, 3.0e12, 790e12), "h200": (139.8, 4.3e12, 790e12)}
_SETTINGS = (
    "revision",
    "hf_overrides",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "kv_cache_tokens",
    "enforce_eager",
    "state_slots",
    "speculative_tokens",
    "speculative_method",
    "speculative_model",
    "speculative_revision",
    "language_model_only",
    "max_image_tokens",
    "image_cache_tokens",
)
_SPREAD_SETTINGS = ("all2all_backend", "enable_eplb", "num_redundant_experts")
_MAX_GPUS = 1024
_COLUMNS: "dict[str, Callable[[Estimate], str]]" = {
    "layout": lambda each: each.layout,
    "groups": lambda each: str(each.groups),
    "weights GiB": lambda each: f"{each.weights_gib:.1f}",
    "cache GiB": lambda each: f"{each.cache_gib:.1f}",
    "total GiB": lambda each: f"{each.memory_gib:.1f}",
    "cache tokens": lambda each: f"{each.cache_tokens:,}",
    "context": lambda each: f"{each.context:,}",
    "all-to-all MB": lambda each: f"{each.all_to_all_bytes / 1e6:.1f}",
    "exchanges": lambda each: str(each.exchanges),
    "links ms": lambda each: f"{each.link_ms:.2f}",
    "floor ms": lambda each: f"{each.step_floor_ms:.2f}" if each.step_floor_ms else "-",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=_gpus, required=True, metavar="N", help="GPUs in all.")
    parser.add_argument(
        "--gpu", type=str.lower, choices=_CARDS, default="h100", help="The card. Default: h100."
    )
    parser.add_argument(
        "--gpu-memory", type=positive, metavar="GIB", help="Its memory, if not the usual."
    )
    parser.add_argument(
        "--gpus-per-node", type=count, default=8, metavar="N", help="Joined by NVLink. Default: 8."
    )
    parser.add_argument(
        "--work",
        type=workload,
        metavar="STREAMS:IN:OUT",
        help="Streams over all GPUs, and each one's tokens. Default: 16 a GPU, with 1024:128.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON, not a table.")
    add_settings_flags(parser, ("model", *_SETTINGS, *_SPREAD_SETTINGS))


def run(args: argparse.Namespace) -> int:
    # Any layout with spread experts, so that their settings are valid. Each row has its own.
    settings = settings_from_flags(args, data_parallel_size=2, enable_expert_parallel=True)
    import torch  # slow, and --help needs none of these

    from moesaic.bench.floors import Ceilings
    from moesaic.bench.layouts import Machines, estimate_layouts
    from moesaic.checkpoint.config import read_config
    from moesaic.checkpoint.drafter import locate_target
    from moesaic.engine.startup import choose_dtype

    named = settings.model
    settings, folder = locate_target(settings)
    spec = read_config(
        folder, settings.hf_overrides, language_model_only=settings.language_model_only
    )
    spec.context(settings.max_model_len)
    gib, copy_rate, flops = _CARDS[args.gpu]
    memory_bytes = int((args.gpu_memory or gib) * 2**30)
    machines = Machines(args.gpus, args.gpus_per_node, memory_bytes, Ceilings(copy_rate, flops))
    work = args.work or Workload(16 * args.gpus, 1024, 128)
    if work.adapters or work.rate:
        raise StartupError("`moesaic plan` models no adapters or rate. `moesaic bench` times them.")
    dtype = choose_dtype(settings, spec, torch.device("cuda"))
    estimates = estimate_layouts(spec, settings, dtype, machines, work)
    if args.json:
        layouts = [each._asdict() for each in estimates]
        print(json.dumps({"modelled": True, "work": work._asdict(), "layouts": layouts}))
        return 0
    print(f"{settings.model} on {args.gpus} x {args.gpu.upper()}. Modelled, not measured.\n")
    print(_table(estimates))
    print(
        "\nMemory and exchanges are a rank's. Cache tokens are over all GPUs. The last four\n"
        f"columns are a decode step's, with {work.streams} streams of {work.input_len} tokens in "
        f"and {work.output_len} out.\n"
        "The floor includes the links, and a dash means that the streams cannot all run at once."
    )
    print("\nThe first: moesaic serve", shlex.join([named, *_flags(args, estimates[0])]))
    return 0


def _table(estimates: "list[Estimate]") -> str:
    rows = [list(_COLUMNS), *([cell(each) for cell in _COLUMNS.values()] for each in estimates)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    )


def _flags(args: argparse.Namespace, estimate: "Estimate") -> list[str]:
    """The layout's flags, and the settings that it was planned with."""
    flags = estimate.flags.split()
    for name in _SETTINGS + _SPREAD_SETTINGS * ("--enable-expert-parallel" in flags):
        if value := getattr(args, name, None):
            flags += [f"--{name.replace('_', '-')}"] + [value] * (value is not True)
    return flags


def _gpus(text: str) -> int:
    if (gpus := count(text)) > _MAX_GPUS:
        raise argparse.ArgumentTypeError(f"at most {_MAX_GPUS} GPUs can be planned for")
    return gpus
