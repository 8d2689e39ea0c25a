"""The experts' products one at a time, so that an adapter can add to each.

A pair is one token with one of its chosen experts, numbered `token * top_k + choice`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.kernels.adapter_inputs import Stack
from moesaic.kernels.inputs import Fp8Matrix
from moesaic.kernels.reference.four_bit import from_four_bit
from moesaic.kernels.reference.fp8 import from_fp8


def multiply_pairs(
    out: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    shares: Tensor | None,
    stack: Stack,
    bias: Tensor | None,
    spread: int,
) -> None:
    """Write the row of each pair that has an expert.

    `x` has a row for each token, or with `shares`, which weigh the results, for each pair.
    """
    for expert in expert_ids[expert_ids >= 0].unique().tolist():
        [pairs] = torch.where(expert_ids.flatten() == expert)
        rows = x[pairs // expert_ids.shape[1] if shares is None else pairs]
        own = _floats(stack, expert).to(x.dtype)
        result = F.linear(rows, own, None if bias is None else bias[expert])
        if shares is not None:
            result = result.float() * shares.flatten()[pairs, None]
        out[pairs] = result.to(out.dtype)


def sum_pairs(out: Tensor, results: Tensor, expert_ids: Tensor, spread: int) -> None:
    """Add up each token's pairs. With a spread, a token without any may keep what `out` held."""
    real = expert_ids >= 0
    total = results.unflatten(0, real.shape).float().where(real[..., None], 0).sum(1)
    out.copy_(total if spread == 1 else total.where(real.any(1, True), out))


def _floats(stack: Stack, expert: int) -> Tensor:
    if isinstance(stack, Tensor):
        return stack[expert]
    if isinstance(stack, Fp8Matrix):
        return from_fp8(Fp8Matrix(stack.values[expert], stack.scales[expert], stack.group))
    return from_four_bit(stack.matrices(expert))
