"""INT4 in act-order: the quantiser grouped columns by importance, and not as neighbours.

The columns are sorted by group as they load, and each product gathers its inputs in that order.
A rank that has only some columns has an uneven share of each group, and pads it with zero weights.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from moesaic.core.quantization import LONGEST_GROUP, SHORTEST_GROUP, FourBitScheme
from moesaic.kernels.reference.four_bit import MIDDLE_CODE, pack, unpack
from moesaic.models.spec import Activation
from moesaic.quant.four_bit import FourBit
from moesaic.quant.interface import Params, Region, Shape, Source
from moesaic.quant.stored_four_bit import StoredFourBit

ORDER = "order"  # the tensor that a product gathers its inputs by


class ActOrder(FourBit):
    def __init__(self, scheme: FourBitScheme, groups: Tensor) -> None:
        """`groups` has the group of each of the rank's columns."""
        counts = groups.bincount()
        padding = -counts % SHORTEST_GROUP
        group = math.gcd(LONGEST_GROUP, *(counts + padding).tolist())
        super().__init__(replace(scheme, group=group))
        ordered, columns = groups.sort(stable=True)
        places = torch.arange(len(groups)) + (padding.cumsum(0) - padding)[ordered]
        # For each held column and each held group, the stored one. Padding is -1.
        self._columns = torch.full((int((counts + padding).sum()),), -1).index_put(
            (places,), columns
        )
        self._groups = torch.repeat_interleave((counts + padding) // group)

    def declare(self, shape: Shape) -> dict[str, Tensor]:
        order = torch.empty(len(self._columns), dtype=torch.int32, device="meta")
        return super().declare((*shape[:-1], len(order))) | {ORDER: order}

    def load(self, params: Params, into: Region, source: Source, part: Region) -> None:
        assert isinstance(source, StoredFourBit)
        device = params[ORDER].device
        whole_rows = source.read_codes(part._replace(columns=range(source.columns)), device)
        held, columns = whole_rows.groups(self._groups.to(device)), self._columns.to(device)
        params[ORDER].copy_(columns.clamp(min=0))
        codes = unpack(held.pairs)[:, part.columns.start + columns.clamp(min=0)]
        zeros = held.zero_points
        nothing = MIDDLE_CODE if zeros is None else zeros.repeat_interleave(self._group, -1)
        self.hold(params, into, held._replace(pairs=pack(codes.where(columns >= 0, nothing))))

    def linear(self, out: Tensor, x: Tensor, params: Params, bias: Tensor | None) -> None:
        super().linear(out, x.index_select(1, params[ORDER]), params, bias)

    def activated_linear(
        self, out: Tensor, x: Tensor, params: Params, bias: Tensor | None, activation: Activation
    ) -> None:
        super().activated_linear(out, x.index_select(1, params[ORDER]), params, bias, activation)
