"""Measures what an FP8 cache costs a trained model whose checkpoint has no scales.

python -m benchmarks.bench_fp8_cache HuggingFaceTB/SmolLM2-135M-Instruct

It scores prose from Python's language reference, and Python code. The shares of stored numbers that
are clipped, or too small for FP8's full precision, are those of the worst layer.
"""

import argparse
import inspect
import json
import math
from contextlib import nullcontext
from pydoc_data.topics import topics
from statistics import fmean
from unittest import mock

import torch
import transformers

from moesaic.checkpoint.hub import locate_model
from moesaic.core.settings import Settings
from moesaic.core.step import pages_for
from moesaic.kernels.inputs import FP8, FP8_MAX
from tests.support.engines import generate, tiny_engine


def measure(folder, texts: list[list[int]], device: str, cache: str) -> dict[str, object]:
    limits = {"max_model_len": len(texts[0]) + 1, "max_num_seqs": len(texts), "enforce_eager": True}
    with (
        mock.patch("moesaic.runner.warmup.fit_cache_scales")
        if cache == "fp8, scales of 1"
        else nullcontext()
    ):
        kind = "auto" if cache == "unquantised" else "fp8"
        engine = tiny_engine(
            folder, device, dtype="auto", kv_cache_dtype=kind, gpu_memory_utilization=0.9, **limits
        )
    results = generate(engine, texts, 1, prompt_logprobs=0)
    mean = fmean(each.sampled for result in results for each in result.prompt_logprobs)
    figures: dict[str, object] = {"cache": cache, "perplexity": round(math.exp(-mean), 3)}
    if kind == "fp8":
        used = sum(pages_for(len(text)) for text in texts)  # a fresh pool gives out its first
        stored = [pages[:used].float().abs() for pages in engine.rank.runner.caches.pages]
        least = torch.finfo(FP8).smallest_normal
        figures |= {
            "largest": max(float(each.max()) for each in stored),
            "clipped": max(float((each == FP8_MAX).float().mean()) for each in stored),
            "subnormal": round(max(float((each < least).float().mean()) for each in stored), 4),
        }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=1024, help="of each text, in whole pages")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    folder = locate_model(Settings(model=args.model), with_weights=True)
    encode = transformers.AutoTokenizer.from_pretrained(folder).encode
    sources = topics["execmodel"] + topics["objects"], inspect.getsource(argparse)
    texts = [encode(source[: 8 * args.tokens])[: args.tokens] for source in sources]
    for cache in ("unquantised", "fp8, scales of 1", "fp8"):
        print(json.dumps(measure(folder, texts, args.device, cache)), flush=True)


if __name__ == "__main__":
    main()
