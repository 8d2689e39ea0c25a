"""Times a layer's decode attention at DeepSeek's sizes: ours in Triton, and FlashInfer's MLA."""

from collections.abc import Callable

import flashinfer
import torch
import triton

from moesaic.core.step import PAGE_SIZE
from moesaic.graphs.cuda import CudaRecorder
from moesaic.kernels import flashinfer as bindings
from moesaic.kernels import ops

RANK, ROTARY, SCALE = 512, 64, 0.07
LAYERS = 4  # so that no cache is still in L2 when it is next read
CASES = [(1, 1088), (16, 1088), (64, 1088), (256, 1088), (1, 32768), (64, 8192)]


def microseconds(attend: Callable[[torch.Tensor], None], caches: torch.Tensor) -> float:
    attend(caches[0])
    replay = CudaRecorder().capture(lambda _: [attend(cache) for cache in caches])
    return 1e3 * triton.testing.do_bench(replay, warmup=2, rep=10, return_mode="median") / LAYERS


def compare(heads: int, streams: int, context: int, with_flashinfer: bool = True) -> list[float]:
    pages = context // PAGE_SIZE
    with torch.device("cuda"):
        size = (LAYERS, streams * pages, PAGE_SIZE, RANK + ROTARY)
        caches = torch.randn(size, dtype=torch.bfloat16)
        query = [torch.randn(streams, heads, n, dtype=caches.dtype) for n in (RANK, ROTARY)]
        table = torch.randperm(streams * pages).view(streams, pages).int()
        rows, counts = torch.arange(streams), torch.full((streams,), context)
        starts, workspace = (
            torch.arange(streams + 1).int(),
            torch.empty(128 << 20, dtype=torch.uint8),
        )
    ours, theirs = torch.empty_like(query[0]), torch.empty_like(query[0])
    times = [
        microseconds(
            lambda cache: ops.latent_attention(
                ours, *query, cache, table, rows, counts, None, SCALE
            ),
            caches,
        )
    ]
    if with_flashinfer:
        mla = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
        mla.plan(
            metadata=flashinfer.mla.MLAPlanMetadata.csr(
                starts, starts * pages, table.flatten(), counts.int()
            ),
            num_heads=heads,
            head_dim_ckv=RANK,
            head_dim_kpe=ROTARY,
            page_size=PAGE_SIZE,
            causal=False,
            sm_scale=SCALE,
            q_data_type=caches.dtype,
            kv_data_type=caches.dtype,
            query_layout="split",
        )
        times.append(
            microseconds(
                lambda cache: mla.run(query=tuple(query), kv_cache=cache, out=theirs), caches
            )
        )
        torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0.02)
    return times


def main() -> None:
    bindings._prepare_to_load(torch.device("cuda"))
    for heads in (16, 128):
        for streams, context in CASES:
            ours, theirs = compare(heads, streams, context)
            print(f"{heads} heads, {streams} x {context}: {ours:.1f} us, FlashInfer {theirs:.1f}")


if __name__ == "__main__":
    main()
