"""The multi-token prediction (MTP) head: one more layer, which guesses the token after a token.

Its input for position p is token p with the model's hidden state at p - 1, and its cache keeps that
at p. So a page depends on no later token, and the head can read a step's tokens before it samples.
"""

from torch import Tensor, nn

from moesaic.core.layout import Slices
from moesaic.core.model_config import ModelConfig
from moesaic.kernels import ops
from moesaic.layers.context import StepContext
from moesaic.layers.delta_net import DeltaNet
from moesaic.layers.linear import ExactLinear, gains
from moesaic.models.block import Block, run_blocks


class DraftHead(nn.Module):
    """`carried` holds the model's hidden states from earlier steps, where `carried_at` says."""

    def __init__(self, config: ModelConfig, slices: Slices) -> None:
        super().__init__()
        self.config, hidden = config, config.hidden_size
        self.input_norms = gains(config, 2, hidden)
        self.join = ExactLinear(2 * hidden, hidden)
        self.block = Block(config, slices, config.num_layers)
        self.final_norm = gains(config, hidden)

    def forward(self, hidden: Tensor, carried: Tensor, ctx: StepContext) -> None:
        """Run one token a row. `hidden` holds the last pass's result, and gets this one's."""
        x = self._join(hidden, carried, 0, ctx)
        run_blocks(hidden, x, [self.block], self.final_norm, self.config, ctx)

    def remember(self, hidden: Tensor, carried: Tensor, ctx: StepContext) -> None:
        """Cache the model's step. With one layer, keys and values need no attention or experts."""
        x = self._join(hidden, carried, 1, ctx)
        ops.rms_norm(x, x, self.block.mixer_norm, self.config.norm_eps)
        assert not isinstance(self.block.mixer, DeltaNet)
        self.block.mixer.remember(x, ctx)

    def _join(self, hidden: Tensor, carried: Tensor, back: int, ctx: StepContext) -> Tensor:
        pairs, eps = hidden.new_empty((len(hidden), 2 * hidden.shape[1])), self.config.norm_eps
        ops.pair_with_previous(pairs, hidden, carried, self.input_norms, ctx.inputs, back, eps)
        joined: Tensor = self.join(pairs)
        return joined
