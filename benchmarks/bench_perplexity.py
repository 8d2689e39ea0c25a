"""Measures a trained model's perplexity in each weight format.

python -m benchmarks.bench_perplexity HuggingFaceTB/SmolLM2-135M-Instruct --group 64

Weights are rounded to the nearest value by compressed-tensors, with no calibration, so AWQ and GPTQ
stand only for their layouts. The text is from Python's language reference, as pydoc ships it.
"""

import argparse
import json
import math
import shutil
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import transformers

from moesaic.checkpoint.declaration import declare_model
from moesaic.checkpoint.hub import locate_model
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.core.settings import Settings
from tests.support import quantizers
from tests.support.engines import generate, tiny_engine

WINDOW = 512  # tokens that are scored together


def recipes(group: int) -> dict[str, quantizers.Recipe | None]:
    same = (
        "fp8-tensor",
        "ct-fp8-channel",
        "ct-fp8-block",
        "ct-nvfp4",
        "modelopt-nvfp4",
        "ct-mxfp4",
    )
    return {
        "unquantised": None,
        **{name: quantizers.RECIPES[name] for name in same},
        "ct-int4": quantizers.compressed({"": quantizers.int4(32)}),
        "awq": quantizers.awq_recipe(group),
        "gptq": quantizers.gptq_recipe(group),
    }


def measure(folder: Path, ids: list[int], device: str) -> dict[str, float]:
    """The size is that of a 16-bit model, though the CPU computes in float32."""
    texts = [ids[first : first + WINDOW] for first in range(0, len(ids), WINDOW)]
    limits = {"max_model_len": 2 * WINDOW, "max_num_batched_tokens": len(ids), "max_num_seqs": 8}
    engine = tiny_engine(
        folder, device, dtype="auto", enforce_eager=True, gpu_memory_utilization=0.9, **limits
    )
    results = generate(engine, texts, 1, prompt_logprobs=0)
    mean = fmean(each.sampled for result in results for each in result.prompt_logprobs)
    spec = engine.rank.runner.model.spec
    size = declare_model(spec, spec.part(), Checkpoint(folder)).weight_bytes(2)
    return {"perplexity": round(math.exp(-mean), 2), "weights_mib": round(size / 2**20)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--group", type=int, default=128, help="of AWQ and GPTQ")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--formats", nargs="+", choices=list(recipes(128)))
    args = parser.parse_args()
    original = locate_model(Settings(model=args.model), with_weights=True)
    text = topics["execmodel"] + topics["objects"] + topics["naming"]
    ids = transformers.AutoTokenizer.from_pretrained(original).encode(text)[: args.tokens]
    for name, recipe in recipes(args.group).items():
        if args.formats and name not in args.formats:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            folder = original
            if recipe:
                folder = Path(shutil.copytree(original, Path(scratch) / "model"))
                quantizers.quantize_checkpoint(folder, None, recipe)
            print(json.dumps({"format": name} | measure(folder, ids, args.device)), flush=True)


if __name__ == "__main__":
    main()
