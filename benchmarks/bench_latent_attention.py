"""Times a layer's decode attention at DeepSeek's sizes: as we run it, and as FlashInfer plans it.

It fails if at 128 heads ours takes over 10% longer.
"""

from collections.abc import Callable

import flashinfer
import torch
import triton

from moesaic.core.step import PAGE_SIZE
from moesaic.graphs.cuda import CudaRecorder
from moesaic.kernels import flashinfer as bindings
from moesaic.kernels import ops
from moesaic.kernels.wide_latents import WIDE_HEADS

RANK, ROTARY, SCALE = 512, 64, 0.07
LAYERS = 4  # so that no cache is still in L2 when it is next read
_EVEN = [(1, 1088), (64, 1088), (256, 1088), (128, 2000), (256, 2000), (1, 32768), (64, 8192)]
CASES = {f"{streams} x {context}": [context] * streams for streams, context in _EVEN}
CASES["63 x 1088 and 1 x 131072"] = [1088] * 63 + [131072]


def microseconds(attend: Callable[[torch.Tensor], None], caches: torch.Tensor) -> float:
    attend(caches[0])
    replay = CudaRecorder().capture(lambda _: [attend(cache) for cache in caches])
    return 1e3 * triton.testing.do_bench(replay, warmup=2, rep=10, return_mode="median") / LAYERS


def compare(heads: int, contexts: list[int]) -> tuple[float, float]:
    streams, pages = len(contexts), [context // PAGE_SIZE for context in contexts]
    with torch.device("cuda"):
        caches = torch.randn((LAYERS, sum(pages), PAGE_SIZE, RANK + ROTARY), dtype=torch.bfloat16)
        query = tuple(torch.randn(streams, heads, n, dtype=caches.dtype) for n in (RANK, ROTARY))
        shuffled, counts = torch.randperm(sum(pages)).int(), torch.tensor(contexts)
        table = torch.nn.utils.rnn.pad_sequence(shuffled.split(pages), batch_first=True)
        rows = (table, torch.arange(streams), counts)
        starts = torch.arange(streams + 1).int(), torch.tensor([0, *pages]).cumsum(0).int()
        workspace = torch.empty(128 << 20, dtype=torch.uint8)
    mla = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
    mla.plan(
        metadata=flashinfer.mla.MLAPlanMetadata.csr(*starts, shuffled, counts.int()),
        num_heads=heads,
        head_dim_ckv=RANK,
        head_dim_kpe=ROTARY,
        page_size=PAGE_SIZE,
        causal=True,
        sm_scale=SCALE,
        q_data_type=caches.dtype,
        kv_data_type=caches.dtype,
        query_layout="split",
    )
    ours, theirs = torch.empty_like(query[0]), torch.empty_like(query[0])
    attend = ops.latent_attention
    if heads in WIDE_HEADS:  # its plan is written in the first call, as FlashInfer's was above
        attend = bindings.wide_latents(workspace, heads, caches.dtype)
    times = (
        microseconds(lambda cache: attend(ours, *query, cache, *rows, None, SCALE), caches),
        microseconds(lambda cache: mla.run(query=query, kv_cache=cache, out=theirs), caches),
    )
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0.02)
    return times


def main() -> None:
    bindings._prepare_to_load(torch.device("cuda"))
    slower = []
    for heads in (16, 64, 128):
        for name, contexts in CASES.items():
            ours, theirs = compare(heads, contexts)
            print(f"{heads} heads, {name}: {ours:.1f} us, FlashInfer {theirs:.1f}")
            slower += [name] * (heads == 128 and ours > 1.1 * theirs)
    if slower:
        raise SystemExit(f"At 128 heads, over 10% slower than FlashInfer: {slower}")


if __name__ == "__main__":
    main()
