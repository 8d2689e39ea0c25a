"""The one decoder. It is built from a family's `ModelSpec`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from moesaic.kernels import ops
from moesaic.layers.context import StepContext
from moesaic.layers.draft_head import DraftHead
from moesaic.layers.halves import run_in_halves
from moesaic.layers.layer_input import LayerEmbedding
from moesaic.layers.linear import Linear, parameter
from moesaic.layers.moe import MixtureOfExperts
from moesaic.layers.pooling_head import PoolingHead
from moesaic.layers.stack import Stack
from moesaic.layers.streams_head import StreamsDraftHead
from moesaic.layers.vision.tower import VisionTower
from moesaic.models.spec import ModelSpec, Part
from moesaic.parallel.collectives import Collectives

Product = Callable[[Tensor, Tensor], None]  # writes a rank's logits, in place of the model's head


def look_up(
    out: Tensor, token_ids: Tensor, table: Tensor, own: range, scale: float, shard: Collectives
) -> None:
    """Embed tokens. Each rank looks up its `own` ids, and adds zeros for the rest."""
    if shard.size > 1:
        token_ids = token_ids - own.start
        token_ids.masked_fill_(token_ids >= len(table), -1)
    ops.embed(out, token_ids, table, scale)
    shard.all_reduce(out)


class Decoder(nn.Module):
    def __init__(self, spec: ModelSpec, part: Part | None = None) -> None:
        """Declare one rank's part of the model, by default the whole."""
        super().__init__()
        self.spec = spec
        self.part = part = part or spec.part()
        self.vocab = part.vocab(spec.vocab_size)
        self.embedding = parameter(len(self.vocab), spec.hidden_size)
        self.layer_embedding = LayerEmbedding(spec.layer_input, spec) if spec.layer_input else None
        self.stack = Stack(spec.sublayers, spec, part)
        has_head = not spec.tied_embeddings and spec.pooling is None
        self.own_head = Linear(spec.hidden_size, len(self.vocab)) if has_head else None
        self.pooling_head = PoolingHead(spec.pooling, spec) if spec.pooling else None
        draft = spec.draft if spec.runs_draft else None
        head = StreamsDraftHead if spec.drafts_from_streams else DraftHead
        self.draft_head = head(draft, spec, part) if draft else None
        self.vision = VisionTower(spec.vision, spec.hidden_size) if spec.vision else None
        self.moved_experts: dict[int, Sequence[int]] = {}  # by layer, where not its part's any more

    def each_moe(self) -> Iterator[MixtureOfExperts]:
        return (module for module in self.modules() if isinstance(module, MixtureOfExperts))

    def weight_bytes(self, itemsize: int) -> int:
        """Count what `allocate` will take."""
        return sum(
            weight.numel() * (itemsize if weight.dtype == torch.bfloat16 else weight.itemsize)
            for weight in self.parameters()
        )

    def allocate(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Give the parameters memory. `to_empty` would spend half a second importing sympy."""
        for module in self.modules():
            for name, declared in list(module.named_parameters(recurse=False)):
                own_type = dtype if declared.dtype == torch.bfloat16 else declared.dtype
                weight = torch.empty(declared.shape, dtype=own_type, device=device)
                module.register_parameter(name, nn.Parameter(weight, requires_grad=False))
        self.embedding[max(self.spec.vocab_size - self.vocab.start, 0) :] = 0
        if self.own_head is not None and self.vocab.stop > self.spec.vocab_size:
            for tensor in self.own_head.params.values():  # only its format knows which are padding
                tensor.zero_()
        self._embedding_scale = scale = self.spec.embedding_scale
        if self.spec.rounds_embedding_scale:
            self._embedding_scale = torch.tensor(scale, dtype=dtype, device="cpu").item()
        if self.vision is not None:
            self.vision.prepare(device)
        return self

    def embed(self, out: Tensor, token_ids: Tensor, shard: Collectives) -> None:
        look_up(out, token_ids, self.embedding, self.vocab, self._embedding_scale, shard)

    def forward(self, out: Tensor, embeddings: Tensor, ctx: StepContext) -> None:
        """Write the hidden states, after the final norm, to `out`. `embeddings` is not changed."""
        if self.layer_embedding is not None:
            ctx = replace(ctx, layer_inputs=self.layer_embedding(embeddings, ctx.inputs.token_ids))
        if ctx.twin is None:
            self.stack(out, embeddings, ctx)
        else:
            run_in_halves(self.stack, out, embeddings, ctx)

    def project(
        self,
        logits: Tensor,
        hidden: Tensor,
        shard: Collectives,
        product: Product | None = None,
        shares: Sequence[slice] | None = None,
    ) -> None:
        """Write [rows, padded_vocab_size] logits. The sampler applies `logit_scale`.

        With `shares`, each rank gets only its own of those rows.
        """
        if shard.size == 1:
            self._own_logits(logits, hidden, product)
            return
        width = len(self.vocab)
        self._own_logits(own := logits.new_empty((len(hidden), width)), hidden, product)
        logits = logits if shares is None else logits[shares[shard.rank]]
        rows = len(logits)
        parts = logits.new_empty((shard.size * rows, width))
        if shares is None:
            shard.all_gather(parts, own)
        else:
            shard.deal(parts, own, [share.stop - share.start for share in shares])
        by_rank = parts.view(shard.size, rows, width)
        logits.view(rows, shard.size, width).copy_(by_rank.transpose(0, 1))

    def _own_logits(self, out: Tensor, hidden: Tensor, product: Product | None) -> None:
        if product is not None:
            product(out, hidden)
        elif (head := self.own_head) is None:
            ops.linear(out, hidden, self.embedding, None)
        else:
            head.format.linear(out, hidden, head.params, None)
        if cap := self.spec.logit_cap:
            ops.cap_logits(out, cap)
