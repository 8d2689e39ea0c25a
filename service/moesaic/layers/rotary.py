"""The table of rotary angles."""

import math

import torch
from torch import Tensor

from moesaic.models.spec.rope import LinearScaling, Llama3Scaling, RopeSpec, YarnScaling


def rotary_table(rope: RopeSpec, positions: int, device: torch.device) -> Tensor:
    """Return float32 [positions, rope.dim]: each position's cosines, then its sines."""
    # In float32 throughout, as the models were trained.
    exponents = torch.arange(0, rope.dim, 2, dtype=torch.float32) / (rope.whole_dim or rope.dim)
    frequencies = 1 / rope.theta**exponents
    amplitude = 1.0
    if (scaling := rope.scaling) is not None:
        slowed = _slowed_share(rope, frequencies)
        frequencies = torch.lerp(frequencies, frequencies / scaling.factor, slowed)
        amplitude = scaling.amplitude if isinstance(scaling, YarnScaling) else 1.0
    angles = torch.arange(positions, device=device).float().outer(frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude


def _slowed_share(rope: RopeSpec, frequencies: Tensor) -> Tensor:
    """For each frequency: 0 to leave it, 1 to divide it by the factor, or a blend."""
    match scaling := rope.scaling:
        case Llama3Scaling(low_freq_factor=low, high_freq_factor=high):
            turns = frequencies * scaling.original_positions / (2 * math.pi)
            return ((high - turns) / (high - low)).clamp(0, 1)
        case YarnScaling(beta_fast=beta_fast, beta_slow=beta_slow, truncate=truncate):

            def pair_that_turns(times: float) -> float:
                period = scaling.original_positions / (2 * math.pi * times)
                return rope.dim / 2 * math.log(period, rope.theta)

            first, last = pair_that_turns(beta_fast), pair_that_turns(beta_slow)
            if truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, rope.dim - 1)
            return ((torch.arange(len(frequencies)) - first) / (last - first or 1e-3)).clamp(0, 1)
        case LinearScaling() | None:
            return torch.ones_like(frequencies)
