"""What drafters with checkpoints of their own share: fused taps, a few layers, and a head."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from moesaic.core.step import PAGE_SIZE, Capacity
from moesaic.kernels import ops
from moesaic.kernels.inputs import FP8, KvCache, Rotary, StepInputs
from moesaic.layers.attention import Attention
from moesaic.layers.context import StepContext
from moesaic.layers.decoder import Decoder, look_up
from moesaic.layers.linear import Linear, parameter
from moesaic.layers.rotary import rotary_table
from moesaic.models.spec import DrafterSpec, Part
from moesaic.parallel.collectives import Collectives, summed

Attend = Callable[[Attention, Tensor], Tensor]  # from a layer's projections to its heads' results


class DraftPages:
    """A drafter's keys and values, by layer, in the pages of its target's first group."""

    def __init__(self, spec: DrafterSpec, capacity: Capacity, like: Tensor) -> None:
        """`spec` has this rank's sizes."""
        group, attention = capacity.page_groups[0], spec.attentions[0]
        self.window = group.window  # pages before it have been given up
        shape = (group.num_pages, PAGE_SIZE, attention.kv_heads, attention.head_dim)
        allocate = like.new_zeros if like.is_cuda else like.new_empty  # as for the target's
        dtype = FP8 if spec.model.fp8_cache else like.dtype
        self.layers = [
            KvCache(allocate(shape, dtype=dtype), allocate(shape, dtype=dtype))
            for _ in spec.attentions
        ]
        [rope], self._eps = spec.model.ropes, spec.model.norm.eps
        positions = capacity.max_model_len + PAGE_SIZE + spec.tokens_a_pass
        self._rotary = Rotary(rotary_table(rope, positions, like.device), rope.mrope)

    @property
    def pages(self) -> list[Tensor]:
        return [tensor for cache in self.layers for tensor in (cache.keys, cache.values)]

    def placed(self, inputs: StepInputs) -> StepInputs:
        """Give tokens the drafter's positions. Without M-RoPE, it counts an image's tokens too.

        A count of keys is one over its position, which changes no angle between two tokens.
        """
        if self._rotary.mrope:
            return inputs
        return inputs._replace(positions=inputs.key_counts.expand(3, -1))

    def store(self, op: Attention, projected: Tensor, cache: KvCache, inputs: StepInputs) -> Tensor:
        """Write keys and values to `cache`, and return the queries that stand before them."""
        head_dim = op.spec.head_dim
        heads = (projected.shape[1] - 2 * op.spec.key_size) // head_dim
        queries = projected.new_empty((len(projected), heads, head_dim))
        rotary, eps = self._rotary, self._eps
        ops.rotate_and_cache(queries, cache, projected, inputs, rotary, op.head_norms, eps)
        return queries

    def remember(self, op: Attention, x: Tensor, inputs: StepInputs) -> None:
        self.store(op, op.keys_and_values(x), self.layers[op.layer], self.placed(inputs))


class DraftModel(Decoder):
    """A rank's weights of a drafter. It may lack an embedding and a head, and use its target's."""

    def __init__(self, drafter: DrafterSpec, part: Part) -> None:
        super().__init__(drafter.model, part)
        self.drafter, hidden = drafter, drafter.model.hidden_size
        self.embedded_ids = part.vocab(drafter.target_vocab_size)
        self.embedding = parameter(len(self.embedded_ids) * drafter.own_embedding, hidden)
        self.fuse = Linear(len(drafter.taps) * hidden, hidden)
        self.attentions = [each.op for each in self.stack if isinstance(each.op, Attention)]

    def allocate(self, device: torch.device, dtype: torch.dtype) -> Self:
        # The target's id for each row of a smaller head.
        self.token_ids = torch.arange(self.spec.vocab_size, device=device)
        return super().allocate(device, dtype)

    def embed_as(self, target: Decoder, out: Tensor, ids: Tensor, shard: Collectives) -> None:
        table = self.embedding if self.drafter.own_embedding else target.embedding
        look_up(out, ids, table, self.embedded_ids, self.spec.embedding_scale, shard)

    def logits_as(
        self, target: Decoder, hidden: Tensor, logits: Tensor, shard: Collectives
    ) -> None:
        (target if self.own_head is None else self).project(logits, hidden, shard)

    def run_layers(
        self, out: Tensor, stream: Tensor, x: Tensor, attend: Attend, ctx: StepContext
    ) -> None:
        """Add the layers' results to `stream`, and write its final norm to `out`.

        `x` is the first attention's input, which is normed already.
        """
        sublayers = list(self.stack)
        norms = [each.pre_norm for each in sublayers[1:]] + [self.stack.final_norm]
        for each, norm in zip(sublayers, norms, strict=True):
            assert norm is not None
            if isinstance(op := each.op, Attention):
                update = ctx.shard.all_reduce(op.out(attend(op, op.qkv(x)).flatten(1)))
            else:
                update = summed(op(x, ctx))
            ops.add_rms_norm(out, stream, stream, update, 1.0, norm, self.spec.norm.eps)
            x = out
