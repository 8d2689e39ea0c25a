"""Matrix products, norms and activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.kernels.reference.activation import activated
from moesaic.models.spec import Activation


def linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def activated_linear(out: Tensor, x: Tensor, weight: Tensor, activation: Activation) -> None:
    """Run an MLP's first product and its activation. `weight` has any gate's rows first."""
    activate(out, x @ weight.T, activation)


def float32_linear(out: Tensor, x: Tensor, weight: Tensor) -> None:
    if x.is_cuda and x.itemsize == 2:
        torch.mm(x, weight.T, torch.float32, out=out)
    else:
        torch.mm(x.float(), weight.T.float(), out=out)


def linear_by_head(out: Tensor, x: Tensor, weights: Tensor) -> None:
    """Multiply [tokens, heads, inputs] by each head's matrix of [heads, inputs, outputs]."""
    torch.bmm(x.transpose(0, 1), weights, out=out.transpose(0, 1))


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    out.copy_(F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps))


def add_rms_norm(
    out: Tensor,
    summed: Tensor,
    residual: Tensor,
    update: Tensor,
    scale: float,
    weight: Tensor,
    eps: float,
) -> None:
    """Write `residual + scale * update` to `summed`, and its norm to `out`."""
    summed.copy_(residual.float() + scale * update.float())
    rms_norm(out, summed, weight, eps)


def activate(out: Tensor, product: Tensor, activation: Activation) -> None:
    out.copy_(activated(product.float(), activation))


def sigmoid_gate(out: Tensor, x: Tensor, gate: Tensor) -> None:
    out.copy_(x.float() * gate.float().sigmoid())


def add_gated(out: Tensor, update: Tensor, x: Tensor, gate_weight: Tensor) -> None:
    """Add `update` to `out`, scaled for each token by the sigmoid of `x @ gate_weight`."""
    out.copy_(out.float() + update.float() * (x.float() @ gate_weight.float().T).sigmoid())
