"""Times what ends a step: the sampler, and the search for text drafts. It needs a GPU.

    python -m benchmarks.bench_picking

Random weights give flat logits, which are top-p's worst case. A trained model's are peaked.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from benchmarks.bench_products import microseconds
from moesaic.core.sequence import SamplingParams
from moesaic.core.step import (
    MAX_DRAFTS,
    MAX_REPLY_TOKENS,
    PAGE_SIZE,
    Capacity,
    DecodeRow,
    GraphMode,
    PageGrant,
    PageGroup,
    StepPlan,
    StepShape,
    pages_for,
)
from moesaic.kernels import ops
from moesaic.kernels.text_inputs import Texts
from tests.support.steps import filled_step, sampling_step

Cell = tuple[str, Callable[[], None]]

CHAT = SamplingParams(temperature=0.7, top_k=20, top_p=0.8)
SAMPLINGS = {
    "greedy": SamplingParams(temperature=0),
    "chat": CHAT,
    "chat, presence penalty": replace(CHAT, presence_penalty=1.5),
    "top-p": SamplingParams(top_p=0.95),
    "top-k 1000": SamplingParams(top_k=1000),
}


def samplings(rows: int, vocab: int, device: torch.device) -> Iterator[Cell]:
    for shape, spread in (("flat", 1), ("peaked", 6)):
        padded = spread * torch.randn(rows, vocab + -vocab % 64, device=device).bfloat16()
        for name, params in SAMPLINGS.items():
            step = sampling_step([replace(params, seed=row) for row in range(rows)], vocab, device)
            sampled = torch.zeros(rows, dtype=torch.int64, device=device)
            launch = partial(ops.sample, sampled, padded[:, :vocab], 1.0, *step)
            yield f"{rows} rows, {shape}, {name}", launch


def searches(streams: int, context: int, device: torch.device) -> Iterator[Cell]:
    width, slots = pages_for(context), range(streams)
    capacity = Capacity(streams, 512, context, (PageGroup(streams * width),), 0, MAX_DRAFTS)
    grants = tuple(PageGrant(slot, 0, range(slot * width, (slot + 1) * width)) for slot in slots)
    plan = StepPlan(decodes=tuple(map(DecodeRow, slots)), grants=grants)
    shape, lengths = StepShape(GraphMode.DECODE, streams), dict.fromkeys(slots, context - 1)
    inputs, _, state = filled_step(plan, shape, device, capacity, lengths=lengths)
    state.next_tokens.zero_()
    strengths = torch.zeros(streams, dtype=torch.int64, device=device)
    for name, lowest, earlier in (
        ("no match", 1, 0),
        ("no match, a salt's replies full", 1, MAX_REPLY_TOKENS),
        ("all matches", 0, 0),
    ):
        full = partial(torch.full, dtype=torch.int32, device=device)
        spans = torch.tensor([(0, earlier)] * streams, dtype=torch.int32, device=device)
        texts = Texts(full((streams * width, PAGE_SIZE), lowest), full((earlier + 1,), 1), spans)
        launch = partial(ops.draft_from_text, strengths, state, texts, inputs)
        yield f"{streams} texts of {context}, {name}", launch


def cells(device: torch.device, vocab: int, work: Sequence[tuple[int, int]]) -> Iterator[Cell]:
    for rows in dict.fromkeys(streams for streams, _ in work):
        yield from samplings(rows, vocab, device)
    for streams, context in work:
        yield from searches(streams, context, device)


def main() -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    work = [(1, 1024), (1, 200_000), (4, 200_000), (64, 1024), (256, 4096)]
    for name, launch in cells(torch.device("cuda"), 151_669, work):  # Qwen3's real tokens
        print(f"{name:56}{microseconds([launch] * 16):8.1f} µs", flush=True)


if __name__ == "__main__":
    main()
