"""An `Activation`, for the kernels that apply one."""

import torch.nn.functional as F
from torch import Tensor

from moesaic.models.spec import Activation


def activated(product: Tensor, activation: Activation) -> Tensor:
    """Apply it to a first product, whose columns are gate and then up, or up alone."""
    first, up = product.chunk(2, dim=-1) if activation.gated else (product, product)
    if (limit := activation.limit) is not None:
        first, up = first.clamp(max=limit), up.clamp(-limit, limit)
    match activation.function:
        case "silu":
            first = F.silu(activation.slope * first) / activation.slope
        case "gelu_tanh":
            first = F.gelu(first, approximate="tanh")
        case "relu2":
            first = first.relu().square()
    return first * (up + activation.up_shift) if activation.gated else first
