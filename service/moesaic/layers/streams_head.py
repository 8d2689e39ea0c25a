"""An MTP head that goes on from the model's residual streams, as DeepSeek-V4's does."""

from torch import Tensor

from moesaic.kernels import ops
from moesaic.layers.compressed import CompressedAttention
from moesaic.layers.context import StepContext
from moesaic.layers.draft_head import DraftHead
from moesaic.layers.linear import Linear
from moesaic.models.spec import STREAMS, DraftSpec, ModelSpec, Part


class StreamsDraftHead(DraftHead):
    """Each stream is normed and projected, and the next token's projection is added to each."""

    def __init__(self, spec: DraftSpec, model: ModelSpec, part: Part) -> None:
        super().__init__(spec, model, part)
        self.join = Linear(model.hidden_size, model.hidden_size)
        self.streams_join = Linear(model.hidden_size, model.hidden_size)

    def remember(self, hidden: Tensor, carried: Tensor, ctx: StepContext) -> None:
        """The model's streams stay as they are, since the drafts start from them."""
        first, residual = (
            next(iter(self.stack)),
            self.stack.residual(hidden.new_empty(hidden.shape)),
        )
        assert isinstance(first.op, CompressedAttention)
        first.op.remember(residual.enter(self._join(hidden, carried, 1, ctx), first.pre_norm), ctx)

    def _join(self, hidden: Tensor, carried: Tensor, back: int, ctx: StepContext) -> Tensor:
        (tokens, width), streams = hidden.shape, ctx.caches.last_states(hidden)
        normed = hidden.new_empty((tokens, 1 + STREAMS, width))
        rest = self.input_norms, ctx.inputs, back, self._eps
        ops.pair_with_previous(normed.flatten(1), streams, carried, *rest)
        joined: Tensor = self.streams_join(normed[:, 1:].reshape(-1, width))
        return joined.view(tokens, STREAMS, width).add_(
            self.join(normed[:, 0].contiguous())[:, None]
        )
