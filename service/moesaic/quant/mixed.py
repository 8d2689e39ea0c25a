"""A fused matrix whose parts are stored in different schemes. Each keeps its own product."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from moesaic.core.quantization import Scheme
from moesaic.kernels.expert_inputs import ExpertExtras
from moesaic.parallel.dispatch import RoutedTokens
from moesaic.quant.interface import Params, Region, Shape, Source, WeightFormat


class Mixed(WeightFormat):
    def __init__(self, parts: Sequence[tuple[range, WeightFormat]]) -> None:
        """`parts` has each format's rows."""
        self._parts = parts
        self._names: list[dict[str, str]] = []  # of each part's tensors: its own, and the matrix's
        self.scheme = max((each.scheme for _, each in parts), key=lambda each: each.quantized)

    def shares(self) -> Mapping[Scheme, float]:
        rows: Counter[Scheme] = Counter()
        for own, format in self._parts:
            rows[format.scheme] += len(own)
        return {scheme: count / rows.total() for scheme, count in rows.items()}

    def declare(self, shape: Shape) -> dict[str, Tensor]:
        parts = [format.declare((len(rows), shape[1])) for rows, format in self._parts]
        self._names = [{name: f"{name}_{n}" for name in part} for n, part in enumerate(parts)]
        return {
            names[name]: tensor
            for names, part in zip(self._names, parts, strict=True)
            for name, tensor in part.items()
        }

    def parts(self, params: Params) -> Iterator[tuple[slice, WeightFormat, Params]]:
        for (rows, format), names in zip(self._parts, self._names, strict=True):
            own = {name: params[held] for name, held in names.items()}
            yield slice(rows.start, rows.stop), format, own

    def load(self, params: Params, into: Region, source: Source, part: Region) -> None:
        for rows, format, own in self.parts(params):
            if rows.start <= into.rows.start < rows.stop:
                within = range(into.rows.start - rows.start, into.rows.stop - rows.start)
                format.load(own, into._replace(rows=within), source, part)

    def linear(self, out: Tensor, x: Tensor, params: Params, bias: Tensor | None) -> None:
        for rows, format, own in self.parts(params):
            format.linear(out[:, rows], x, own, None if bias is None else bias[rows])

    def experts(
        self,
        out: Tensor,
        tokens: RoutedTokens,
        gate_up: Params,
        down: Params,
        spread: int,
        extras: ExpertExtras,
    ) -> None:
        raise NotImplementedError("One kernel reads all of a layer's experts")
