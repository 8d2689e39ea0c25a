"""What the FP8 (E4M3) formats share. They differ only in which weights have one scale."""

from collections.abc import Iterable

import torch
from torch import Tensor

from moesaic.core.errors import StartupError
from moesaic.core.quantization import FP8_BLOCK
from moesaic.kernels import ops
from moesaic.kernels.cards import has_fp8
from moesaic.kernels.expert_inputs import ExpertExtras
from moesaic.kernels.inputs import Fp8Matrix
from moesaic.kernels.token_formats import Fp8Tokens, TokenFormat
from moesaic.models.spec import Activation
from moesaic.parallel.dispatch import RoutedTokens
from moesaic.quant.interface import Index, Params, Shape, TensorFiles, WeightFormat, beside
from moesaic.quant.plain import FLOAT_TYPES

STORED_TYPE = "F8_E4M3"
SCALE_TYPES = FLOAT_TYPES | {"F8_E8M0", "U8"}  # the last two hold powers of two


class Fp8Tensors:
    """A checkpoint's FP8 weight, and the tensors of scales beside it.

    A static scale for the inputs is checked, and not applied. A GPU finds each token's own scale in
    the same time, and that never clips.
    """

    usual_scales: str  # the name to ask for, if there is none

    def __init__(self, files: TensorFiles, name: str, shape: Shape) -> None:
        self.files, self.name, self.shape = files, name, shape
        found = self._present(("weight_scale_inv", "weight_scale", "scale", "scale_inv"))
        self.scales = found[0] if found else beside(name, self.usual_scales)
        self._input_scales = self._present(("input_scale", "activation_scale"))

    def _present(self, suffixes: Iterable[str]) -> list[str]:
        names = (beside(self.name, suffix) for suffix in suffixes)
        return [name for name in names if name in self.files.names]

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, self.scales, *self._input_scales

    def scale_shapes(self) -> list[Shape]:
        """Return the shapes that its scales may have, with the usual one first."""
        raise NotImplementedError

    def shapes_of_one_scale(self) -> list[Shape]:
        """Return the ways to store one scale for each matrix, or for a whole stack."""
        return [(*stack, *[1] * ones) for stack in (self.shape[:-2], ()) for ones in range(3)]

    def check(self) -> None:
        self.files.require(self.name, self.shape, {STORED_TYPE} if len(self.shape) > 1 else ())
        if self.scales not in self.files.names:
            raise StartupError(f"The tensor {self.name} is FP8, but {self.scales} is missing.")
        self._require(self.scales, self.scale_shapes())
        for name in self._input_scales:
            self._require(name, self.shapes_of_one_scale())

    def _require(self, name: str, shapes: list[Shape]) -> None:
        stored = self.files.shape(name)
        self.files.require(name, stored if stored in shapes else shapes[0], SCALE_TYPES)

    def read_scales(self, index: Index, device: torch.device) -> Tensor:
        scales = self.files.read(self.scales, index)
        if scales.itemsize == 1:
            scales = scales.view(torch.float8_e8m0fnu)
        return scales.float().to(device)


class Fp8Format(WeightFormat):
    group: int  # the rows that share their scales
    whole_group: int  # the same, in a matrix that is one piece

    def matrix(self, params: Params) -> Fp8Matrix:
        return Fp8Matrix(params["weight"], params["scales"], self.group)

    def linear(self, out: Tensor, x: Tensor, params: Params, bias: Tensor | None) -> None:
        ops.fp8_linear(out, x, self.matrix(params), bias)

    def activated_linear(
        self, out: Tensor, x: Tensor, params: Params, bias: Tensor | None, activation: Activation
    ) -> None:
        ops.fp8_linear(out, x, self.matrix(params), bias, activation)

    def experts(
        self,
        out: Tensor,
        tokens: RoutedTokens,
        gate_up: Params,
        down: Params,
        spread: int,
        extras: ExpertExtras,
    ) -> None:
        x, ids, weights, x_scales = tokens
        first, second = self.stacks(gate_up, down, extras.activation)
        ops.run_fp8_experts(out, x, x_scales, ids, weights, first, second, spread, extras)

    def stacks(
        self, gate_up: Params, down: Params, activation: Activation
    ) -> tuple[Fp8Matrix, Fp8Matrix]:
        return self.matrix(gate_up), Fp8Matrix(down["weight"], down["scales"], self.whole_group)

    def token_format(self, like: Tensor) -> type[TokenFormat]:
        """Send FP8 tokens where the experts would quantise them anyway. The CPU's do not."""
        quantised = like.is_cuda and has_fp8(like.device)
        return Fp8Tokens if quantised and like.shape[1] % FP8_BLOCK == 0 else TokenFormat
