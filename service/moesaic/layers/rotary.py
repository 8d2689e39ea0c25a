"""The table of rotary angles."""

import math

import torch
from torch import Tensor

from moesaic.core.model_config import LinearScaling, Llama3Scaling, ModelConfig, YarnScaling


def rotary_table(config: ModelConfig, positions: int, device: torch.device) -> Tensor:
    """Return float32 [positions, rotary_dim]: each position's cosines, then its sines."""
    # In float32 throughout, as the models were trained.
    exponents = torch.arange(0, config.rotary_dim, 2, dtype=torch.float32) / config.rotary_dim
    frequencies = 1 / config.rope_theta**exponents
    amplitude = 1.0
    if (scaling := config.rope_scaling) is not None:
        slowed = _slowed_share(config, frequencies)
        frequencies = torch.lerp(frequencies, frequencies / scaling.factor, slowed)
        amplitude = scaling.amplitude if isinstance(scaling, YarnScaling) else 1.0
    angles = torch.arange(positions, device=device).float().outer(frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude


def _slowed_share(config: ModelConfig, frequencies: Tensor) -> Tensor:
    """For each frequency: 0 to leave it, 1 to divide it by the factor, or a blend."""
    match config.rope_scaling:
        case Llama3Scaling(_, low, high, original_positions):
            turns = frequencies * original_positions / (2 * math.pi)
            return ((high - turns) / (high - low)).clamp(0, 1)
        case YarnScaling(_, original_positions, beta_fast, beta_slow, _, truncate):

            def pair_that_turns(times: float) -> float:
                period = original_positions / (2 * math.pi * times)
                return config.rotary_dim / 2 * math.log(period, config.rope_theta)

            first, last = pair_that_turns(beta_fast), pair_that_turns(beta_slow)
            if truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, config.rotary_dim - 1)
            return ((torch.arange(len(frequencies)) - first) / (last - first or 1e-3)).clamp(0, 1)
        case LinearScaling() | None:
            return torch.ones_like(frequencies)
