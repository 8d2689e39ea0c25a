"""The multi-token prediction (MTP) head: one more layer, which guesses the token after a token.

Its input for position p is token p with the model's hidden state at p - 1, and its cache keeps that
at p. So a page depends on no later token, and the head can read a step's tokens before it samples.
"""

from torch import Tensor, nn

from moesaic.kernels import ops
from moesaic.layers.attention import Attention
from moesaic.layers.context import StepContext
from moesaic.layers.latent import LatentAttention
from moesaic.layers.linear import ExactLinear, Linear, gains
from moesaic.layers.stack import Stack
from moesaic.models.spec import DraftSpec, ModelSpec, Part


class DraftHead(nn.Module):
    """The MTP head. `carried` holds hidden states from earlier steps, where `carried_at` says."""

    def __init__(self, spec: DraftSpec, model: ModelSpec, part: Part) -> None:
        super().__init__()
        self.spec, self._eps, hidden = spec, model.norm.eps, model.hidden_size
        self.input_norms = gains(model.norm, 2, hidden)
        self.join: Linear = ExactLinear(2 * hidden, hidden)
        self.stack = Stack(spec.sublayers, model, part)

    def forward(self, hidden: Tensor, carried: Tensor, ctx: StepContext) -> None:
        """Run one token a row. `hidden` holds the last pass's result, and gets this one's."""
        self.stack(hidden, self._join(hidden, carried, 0, ctx), ctx)

    def remember(self, hidden: Tensor, carried: Tensor, ctx: StepContext) -> None:
        """Cache the model's step. With one layer, keys and values need no attention or experts."""
        x, first = self._join(hidden, carried, 1, ctx), next(iter(self.stack))
        assert first.pre_norm is not None
        assert isinstance(first.op, Attention | LatentAttention)
        ops.rms_norm(x, x, first.pre_norm, self._eps)
        first.op.remember(x, ctx)

    def _join(self, hidden: Tensor, carried: Tensor, back: int, ctx: StepContext) -> Tensor:
        pairs, eps = hidden.new_empty((len(hidden), 2 * hidden.shape[1])), self._eps
        ops.pair_with_previous(pairs, hidden, carried, self.input_norms, ctx.inputs, back, eps)
        joined: Tensor = self.join(pairs)
        return joined
