"""Times matrix products in each weight format, and gives each cell's share of its floor.

    python -m benchmarks.bench_products 32B configs/deepseek-v3 5120x2880 --tp 1 8 --formats fp8

A model is a folder with a config.json, or a dense size. HEIGHTxDEPTH is one matrix, and
EXPERTSxTOP_KxHIDDENxWIDTH one layer of experts. Each cell is a CUDA graph of launches that rotate
through 1 GiB of weights, so that the L2 cache holds none. It needs a GPU.

Verify rows choose many of the same experts. To time that, and each way of running a few tokens:

    python -m benchmarks.bench_products 256x8x2048x512 --tokens 2 4 8 --shared 0.4 --experts grouped
"""

import argparse
import json
import math
import multiprocessing
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.checkpoint.config import read_config
from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.quantization import BLOCK_FP8, MXFP4, NVFP4, PLAIN, ROW_FP8, int4
from moesaic.kernels.expert_inputs import ExpertExtras
from moesaic.layers.decoder import Decoder
from moesaic.layers.linear import Linear
from moesaic.layers.mlp import Mlp
from moesaic.models.spec import SWIGLU, Activation
from moesaic.parallel.dispatch import RoutedTokens
from moesaic.quant.formats import format_for
from moesaic.quant.interface import Index, Params, Region, Shape, WeightFormat

FORMATS = {
    "bf16": PLAIN,
    "fp8": BLOCK_FP8,
    "fp8-row": ROW_FP8,
    "int4": int4(128, zero_points=False),
    "awq": int4(128, zero_points=True),
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
}
DENSE = {  # the width, the MLP's width, and the query and key heads, of 128 each
    "4B": (2560, 9728, 32, 8),
    "7B": (3584, 18944, 28, 4),
    "8B": (4096, 14336, 32, 8),
    "14B": (5120, 17408, 40, 8),
    "32B": (5120, 25600, 64, 8),
    "70B": (8192, 28672, 64, 8),
}
VOCABULARY = 151936
ROTATED_BYTES, MOST_LAUNCHES = 1 << 30, 64
MOST_STACK_WEIGHTS = 1 << 30  # a larger layer is timed with fewer experts
EXPERT_RULES: dict[str, dict[str, float]] = {  # what each changes in `tiles`
    "shipped": {},
    "apart": {"FEWEST_SHARING_TOKENS": math.inf},  # each pair reads its expert in its own time
    "pairs": {"MOST_VECTOR_PAIRS": 1},
    "grouped": {"MOST_VECTOR_PAIRS": 0},
}


class Product(NamedTuple):
    """A linear layer, an MLP's first product with its activation, or a layer of experts."""

    width: int  # of the result, or between the experts' products
    depth: int
    activation: Activation | None = None
    experts: int = 0
    top_k: int = 1

    def __str__(self) -> str:
        if self.experts:
            return f"{self.experts}x{self.top_k}x{self.depth}x{self.width}"
        return "{}x{}".format(*self.shapes[0]) + " activated" * bool(self.activation)

    @property
    def shapes(self) -> list[Shape]:
        height = self.width * (self.activation.projections if self.activation else 1)
        if not self.experts:
            return [(height, self.depth)]
        fitting = MOST_STACK_WEIGHTS // ((height + self.width) * self.depth)
        count = min(self.experts, max(fitting, 4 * self.top_k))
        return [(count, height, self.depth), (count, self.depth, self.width)]


class Cell(NamedTuple):
    product: str
    format: str
    tokens: int
    microseconds: float
    floor: float

    @property
    def share(self) -> float:
        return self.floor / self.microseconds


def products_of(name: str, tp: int) -> Iterator[Product]:
    if name in DENSE:
        hidden, width, heads, kv_heads = DENSE[name]
        queries, keys = (128 * math.ceil(count / tp) for count in (heads, kv_heads))
        width = 128 * math.ceil(width / 128 / tp)
        yield from (Product(queries + 2 * keys, hidden), Product(hidden, queries))
        yield from (Product(width, hidden, SWIGLU), Product(hidden, width))
        yield Product(VOCABULARY // tp, hidden)
    elif re.fullmatch(r"\d+x\d+", name):
        height, depth = map(int, name.split("x"))
        yield Product(height, depth)
    elif re.fullmatch(r"\d+(x\d+){3}", name):
        experts, top_k, hidden, width = map(int, name.split("x"))
        yield Product(width, hidden, SWIGLU, experts, top_k)
    else:
        yield from _in_model(Path(name), tp)


def _in_model(folder: Path, tp: int) -> Iterator[Product]:
    spec = read_config(folder)
    spec.check_layout(Layout(tp))
    model = Decoder(spec, spec.part(Layout(tp), 0))
    modules = list(model.stack.modules())
    activations = {each.gate_up: each.activation for each in modules if isinstance(each, Mlp)}
    for each in modules:
        if isinstance(each, Linear):
            activation, (height, depth) = activations.get(each), each.shape
            yield Product(
                height // (activation.projections if activation else 1), depth, activation
            )
    for moe in model.each_moe():
        count, hidden, width = moe.experts.down.shape
        yield Product(width, hidden, moe.experts.activation, count, moe.router.spec.top_k)
    yield Product(len(model.vocab), spec.hidden_size)


class _Random(NamedTuple):
    shape: Shape

    def read(self, index: Index, device: torch.device) -> Tensor:
        shape = torch.empty(self.shape, device="meta")[index].shape
        return torch.randn(shape, device=device) * self.shape[-1] ** -0.5


def _random_matrix(format: WeightFormat, shape: Shape, device: torch.device) -> Params:
    """Zeros would be quicker than real weights. All the matrices of a stack are the same."""
    params = {name: torch.empty_like(x, device=device) for name, x in format.declare(shape).items()}
    first, (rows, columns) = (0,) * (len(shape) - 2), shape[-2:]
    for top in range(0, rows, 8192):
        part = Region(first, range(top, min(top + 8192, rows)), range(columns))
        format.load(params, part, _Random(shape), part)
    for tensor in params.values() if first else ():
        tensor[1:] = tensor[:1]
    return params


def random_routes(
    tokens: int, experts: int, top_k: int, shared: float, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return weights and ids. Each token keeps the part `shared` of the last one's experts."""
    scores, kept = torch.rand(tokens, experts), round(shared * top_k)
    for token in range(1, tokens if kept else 0):
        scores[token, scores[token - 1].topk(top_k).indices[torch.randperm(top_k)[:kept]]] += 1
    weights, ids = scores.to(device).topk(top_k)
    return weights, ids


def _follow_rule(name: str) -> None:
    from moesaic.kernels.triton import tiles  # a CPU install has no Triton

    vars(tiles).update(EXPERT_RULES[name])


class Bench:
    """One product in one format, with enough copies of its weights to fill `rotated` bytes."""

    def __init__(self, product: Product, format: str, device: torch.device, rotated: int) -> None:
        self.product, self.name, self.device = product, format, device
        units = (product.width if product.activation else 0, 0)  # where a second piece starts
        formats = [format_for(FORMATS[format], unit) for unit in units]
        first = list(map(partial(_random_matrix, device=device), formats, product.shapes))
        self.format, self.bytes = formats[0], sum(x.nbytes for m in first for x in m.values())
        self.copies = [first] + [
            [{name: x.clone() for name, x in matrix.items()} for matrix in first]
            for _ in range(min(rotated // self.bytes, MOST_LAUNCHES - 1))
        ]

    def launches(
        self, tokens: int, shared: float = 0
    ) -> tuple[list[Callable[[], None]], float, float]:
        """Return a round of launches, and the bytes and operations that each needs at least."""
        width, depth, activation, experts, top_k = self.product
        x = torch.randn(tokens, depth, dtype=torch.bfloat16, device=self.device)
        out = x.new_empty((tokens, depth if experts else width))
        moved = x.nbytes + out.nbytes
        work = 2.0 * tokens * top_k * sum(math.prod(shape[-2:]) for shape in self.product.shapes)
        if activation and experts:
            count = self.product.shapes[0][0]
            turns = max(min(count // (tokens * top_k), MOST_LAUNCHES // len(self.copies)), 1)
            shares, ids = random_routes(tokens, count, top_k, shared, self.device)
            used, ids, extras = len(ids.unique()), ids.int(), ExpertExtras(activation)
            routes = [(ids + turn * count // turns) % count for turn in range(turns)]
            launches = [
                partial(self.format.experts, out, RoutedTokens(x, each, shares), *copy, 1, extras)
                for each in routes
                for copy in self.copies
            ]
            return launches, moved + self.bytes * used / count, work
        multiply: Callable[..., None] = self.format.linear
        if activation:
            multiply = partial(self.format.activated_linear, activation=activation)
        launches = [partial(multiply, out, x, matrix, None) for [matrix] in self.copies]
        return launches, moved + self.bytes, work

    def cell(self, tokens: int, ceilings: Sequence[float], shared: float) -> Cell:
        launches, moved, work = self.launches(tokens, shared)
        cost = self.format.scheme.arithmetic_cost
        floor = 1e-6 * max(moved / ceilings[0], work * cost / ceilings[1])
        enough = launches[: math.ceil(500 / floor)] if tokens >= 512 else launches
        return Cell(str(self.product), self.name, tokens, microseconds(enough), floor)


def microseconds(launches: Sequence[Callable[[], None]]) -> float:
    """Time one launch of a graph of them all. The current stream must not be the default one."""
    launches[0]()
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    graph.capture_begin()
    try:
        for launch in launches:
            launch()
    finally:
        graph.capture_end()
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return 1e3 * sorted(map(torch.cuda.Event.elapsed_time, events, events[1:]))[1] / len(launches)


def _bench(product: Product, format: str, rotated: int) -> Bench | None:
    torch.cuda.empty_cache()  # of the last graphs' pools too
    try:
        return Bench(product, format, torch.device("cuda"), rotated)
    except StartupError:  # the format cannot hold this shape
        return None


def _compile(tokens: Sequence[int], product: Product, format: str) -> None:
    """Leave the kernels in Triton's cache on disk."""
    if bench := _bench(product, format, 0):
        for count in _counts(product, tokens):
            bench.launches(count)[0][0]()


def _counts(product: Product, tokens: Sequence[int]) -> list[int]:
    """A head gets only each row's last token."""
    return [count for count in tokens if count * product.width <= 1 << 28]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", default=list(DENSE))
    add("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    add("--tp", nargs="+", type=int, default=[1])
    add("--tokens", nargs="+", type=int, default=[1, 2, 8, 16, 32, 64, 128, 256, 1024, 8192])
    add("--ceilings", nargs=2, type=float, default=[4.2, 790], metavar=("TB/S", "TFLOP/S"))
    add("--shared", type=float, default=0, help="the part of its experts that a token passes on")
    add("--experts", choices=EXPERT_RULES, default="shipped", help="how a few tokens run")
    add("--jobs", type=int, default=8, help="processes that compile first; 0 for none")
    add("--compile-only", action="store_true")
    add("--json", type=Path, help="append a line for each cell to this file")
    return parser.parse_args()


def main() -> None:
    options, products = _parse(), []
    for name, tp in ((name, tp) for name in options.models for tp in options.tp):
        try:
            products += products_of(name, tp)
        except StartupError as error:
            print(f"Left out {name} at tp {tp}: {error}")
    rows = [(each, format) for each in dict.fromkeys(products) for format in options.formats]
    _follow_rule(options.experts)
    if options.jobs:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(options.jobs, context, _follow_rule, (options.experts,)) as pool:
            list(pool.map(partial(_compile, options.tokens), *zip(*rows, strict=True)))
    if options.compile_only:
        return
    torch.cuda.set_stream(torch.cuda.Stream())
    print(f"{'µs, and % of the floor':34}" + "".join(f"{count:>13}" for count in options.tokens))
    cells: list[Cell] = []
    for product, format in rows:
        if bench := _bench(product, format, ROTATED_BYTES):
            counts = _counts(product, options.tokens)
            row = [bench.cell(n, options.ceilings, options.shared) for n in counts]
            times = "".join(f"{each.microseconds:9.1f} {100 * each.share:3.0f}" for each in row)
            print(f"{product!s:26}{format:8}{times}", flush=True)
            cells += row
            if options.json:
                with options.json.open("a") as file:
                    file.writelines(json.dumps(each._asdict()) + "\n" for each in row)
    print(
        "\nThe worst cells with a floor of 5 µs or more. Below that, the launch itself dominates."
    )
    for each in sorted((each for each in cells if each.floor >= 5), key=lambda x: x.share)[:15]:
        print(f"{each.product:26}{each.format:8}{each.tokens:5} tokens {each.share:5.0%}")


if __name__ == "__main__":
    main()
