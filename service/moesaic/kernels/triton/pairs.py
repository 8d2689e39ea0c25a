"""The experts' products one at a time, by each format's grouped kernel."""

from torch import Tensor

from moesaic.kernels.adapter_inputs import Stack
from moesaic.kernels.inputs import Fp8Matrix
from moesaic.kernels.triton import experts, four_bit, fp8
from moesaic.kernels.triton.experts import sum_pairs

__all__ = ["multiply_pairs", "sum_pairs"]


def multiply_pairs(
    out: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    shares: Tensor | None,
    stack: Stack,
    bias: Tensor | None,
    spread: int,
) -> None:
    if isinstance(stack, Tensor):
        experts.project_pairs(out, x, expert_ids, shares, stack, bias, spread)
    elif isinstance(stack, Fp8Matrix):
        fp8.project_pairs(out, x, expert_ids, shares, stack, bias, spread)
    else:
        four_bit.project_pairs(out, x, expert_ids, shares, stack, bias, spread)
