"""What adapters add to a layer's products. A step without adapters runs none of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from moesaic.kernels import ops
from moesaic.kernels.adapter_inputs import SMALL_TILE, Factors, Stack, count_tiles
from moesaic.kernels.expert_inputs import ExpertExtras
from moesaic.kernels.inputs import Fp8Matrix
from moesaic.kernels.reference.fp8 import from_fp8
from moesaic.models.spec import Activation
from moesaic.parallel.dispatch import RoutedTokens

_MOST_LONE_PAIRS = 2048  # past this, sorting the pairs costs less than each reading its factors


@dataclass(slots=True)
class AdaptedStep:
    """Which rows have which adapter. It is empty unless the model is running with adapters."""

    tiles: dict[int, Tensor] = field(default_factory=dict)  # by the number of rows
    slots: dict[int, Tensor] = field(default_factory=dict)  # likewise: each row's, in the group


class LinearUpdates(NamedTuple):
    step: AdaptedStep
    factors: Factors

    def add(self, out: Tensor, product: Tensor, x: Tensor, activation: Activation | None) -> None:
        ops.add_updates(out, product, x, self.step.tiles[len(x)], self.factors, activation)


class ExpertUpdates(NamedTuple):
    step: AdaptedStep
    gate_up: Factors
    down: Factors
    held: Tensor | None  # if experts move: which one each local id stands for

    def mark(self, routed: RoutedTokens) -> None:
        ops.mark_routes(routed.weights, self.step.slots[len(routed.weights)], self._mask)

    def run(
        self,
        out: Tensor,
        tokens: RoutedTokens,
        stacks: tuple[Stack, Stack],
        spread: int,
        extras: ExpertExtras,
    ) -> None:
        """Sum each marked token's experts, with an update after each of their products."""
        x, ids, weights, scales = tokens
        if scales is not None:
            x = from_fp8(Fp8Matrix(x, scales, 1)).to(out.dtype)
        pairs, height, tiles = ids.numel(), self.gate_up.edges[-1], self._tiles(ids, weights)
        product = out.new_empty((pairs, height))
        ops.multiply_pairs(product, x, ids, None, stacks[0], extras.gate_up_bias, spread)
        between = out.new_empty((pairs, height // extras.activation.projections))
        ops.add_updates(between, product, x, tiles, self.gate_up, extras.activation)
        results = out.new_empty((pairs, out.shape[1]))
        ops.multiply_pairs(results, between, ids, weights, stacks[1], extras.down_bias, spread)
        ops.add_updates(results, results, between, tiles, self.down, None, weights)
        ops.sum_pairs(out, results, ids, spread)

    @property
    def _mask(self) -> int:
        return (1 << len(self.down.table).bit_length()) - 1

    def _tiles(self, ids: Tensor, weights: Tensor) -> Tensor:
        pairs, experts = ids.numel(), self.down.experts or 1
        lone = ids.new_empty((pairs, 2))
        ops.tile_pairs(lone, ids, weights, self.held, self._mask, experts)
        if pairs <= _MOST_LONE_PAIRS:
            return lone
        size, groups = SMALL_TILE, 1 + len(self.down.table) * experts
        tiles = lone.new_empty((count_tiles(pairs, groups, size), 1 + size))
        ops.fill_tiles(tiles, lone[:, 0])
        return tiles
