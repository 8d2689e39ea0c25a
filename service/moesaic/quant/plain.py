"""Unquantised weights: one element for each, in the model's type."""

from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.core.quantization import PLAIN, Scheme
from moesaic.kernels import ops
from moesaic.kernels.expert_inputs import ExpertExtras
from moesaic.models.spec import Activation
from moesaic.parallel.dispatch import RoutedTokens
from moesaic.quant.interface import Index, Params, Region, Shape, Source, TensorFiles, WeightFormat

FLOAT_TYPES = frozenset({"F16", "BF16", "F32", "F64"})


class StoredFloats(NamedTuple):
    files: TensorFiles
    name: str
    shape: Shape

    @property
    def scheme(self) -> Scheme:
        return PLAIN

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    def check(self) -> None:
        self.files.require(self.name, self.shape, FLOAT_TYPES)

    def read(self, index: Index, device: torch.device) -> Tensor:
        return self.files.read(self.name, index)


class Plain(WeightFormat):
    scheme = PLAIN

    def __init__(self, row_unit: int = 1) -> None:
        """Rows share nothing, so any cut will do."""

    def declare(self, shape: Shape) -> dict[str, Tensor]:
        return {"weight": torch.empty(shape, dtype=torch.bfloat16, device="meta")}

    def load(self, params: Params, into: Region, source: Source, part: Region) -> None:
        weight = params["weight"]
        weight[into.slices].copy_(source.read(part.slices, weight.device))

    def linear(self, out: Tensor, x: Tensor, params: Params, bias: Tensor | None) -> None:
        ops.linear(out, x, params["weight"], bias)

    def activated_linear(
        self, out: Tensor, x: Tensor, params: Params, bias: Tensor | None, activation: Activation
    ) -> None:
        if bias is None:
            ops.activated_linear(out, x, params["weight"], activation)
        else:
            super().activated_linear(out, x, params, bias, activation)

    def experts(
        self,
        out: Tensor,
        tokens: RoutedTokens,
        gate_up: Params,
        down: Params,
        spread: int,
        extras: ExpertExtras,
    ) -> None:
        x, ids, weights, _ = tokens
        ops.run_experts(out, x, ids, weights, gate_up["weight"], down["weight"], spread, extras)
