"""`moesaic tune`: finds the experts' quickest tile sizes for this GPU, and keeps them."""

import argparse
import os

from moesaic.core.errors import StartupError
from moesaic.core.quantization import ON_LOAD, PLAIN
from moesaic.host.kernel_cache import FOLDER_VARIABLE

_JOB_BYTES = 2 << 30  # of the GPU's memory: a layer's experts, and a CUDA context


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quantization",
        type=str.lower,
        choices=tuple(ON_LOAD),
        help="Tune the kernels for weights of this format. Default: those for 16-bit weights.",
    )


def run(args: argparse.Namespace) -> int:
    import torch

    from moesaic.kernels.backends import require_kernels
    from moesaic.kernels.tuned_tiles import tuned_file, write_tuned

    if not torch.cuda.is_available():
        raise StartupError("Tuning needs the GPU that will serve, and torch finds none.")
    device, scheme = torch.device("cuda"), ON_LOAD.get(args.quantization, PLAIN)
    require_kernels(device)
    if (room := torch.cuda.mem_get_info()[0] // _JOB_BYTES) < 3:
        raise StartupError("Tuning needs an idle GPU, with 6 GiB free.")
    card, weight_bytes = torch.cuda.get_device_name(), int(scheme.weight_bytes(2))
    file = tuned_file(card, weight_bytes)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".partial").touch()
    except OSError as error:
        raise StartupError(f"{file.parent}: {error.strerror}. Set {FOLDER_VARIABLE}.") from None
    from moesaic.kernels.triton.tuning import tune

    print(f"Tuning for the {card}. Compiling comes first, and can take minutes.", flush=True)
    table, jobs = {}, min(len(os.sched_getaffinity(0)), room - 1, 12)
    for trial, tilings, best, shipped in tune(scheme, jobs):
        table[trial.most_pairs] = tilings
        print(f"{trial.tokens} tokens: {best:.0f} us a layer, from {shipped:.0f}", flush=True)
    write_tuned(card, weight_bytes, table)
    print(f"Wrote {file}. Ranks on such a card use it from their next start.")
    return 0
