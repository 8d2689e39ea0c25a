"""DFlash's layers, whose keys and values of the context come from the target, and DSpark's bias."""

import torch
from torch import Tensor, nn

from moesaic.kernels import ops
from moesaic.kernels.inputs import BlockMask, KvCache, StepInputs
from moesaic.layers.attention import Attention
from moesaic.layers.context import StepContext
from moesaic.layers.draft_model import DraftModel, DraftPages
from moesaic.layers.linear import Linear, parameter
from moesaic.models.spec import BlockSpec, DrafterSpec, MarkovSpec, Part


class MarkovHead(nn.Module):
    """A bias of the logits, from the token before. Every rank has all of it."""

    def __init__(self, spec: MarkovSpec, drafter: DrafterSpec, logits: int) -> None:
        super().__init__()
        rank, hidden = spec.rank, drafter.model.hidden_size
        self.table = parameter(drafter.target_vocab_size, rank)
        self.up = Linear(rank, logits)
        self.gate = Linear(hidden + rank, rank, bias=True) if spec.kind == "gated" else None
        self.cell = Linear(2 * rank + hidden, 3 * rank, bias=True) if spec.kind == "rnn" else None

    @property
    def reads_hidden(self) -> bool:
        return self.gate is not None or self.cell is not None

    def forward(self, previous_ids: Tensor, hidden: Tensor | None, memory: Tensor) -> Tensor:
        """Return the bias. `memory` is the recurrent kind's, and moves on by a token."""
        x = torch.empty_like(memory)
        ops.embed(x, previous_ids, self.table, 1.0)
        if self.gate is not None and hidden is not None:
            x = x * self.gate(torch.cat([hidden, x], 1)).sigmoid()
        if self.cell is not None and hidden is not None:
            kept, candidate, result = self.cell(torch.cat([memory, x, hidden], 1)).chunk(3, 1)
            memory.copy_(torch.lerp(candidate.tanh(), memory, kept.sigmoid()))
            x = result.tanh()
        bias: Tensor = self.up(x)
        return bias


class DFlash(DraftModel):
    def __init__(self, drafter: DrafterSpec, design: BlockSpec, part: Part) -> None:
        super().__init__(drafter, part)
        self.design, logits = design, part.padded_vocab_size(self.spec.vocab_size)
        self.context_norm = parameter(self.spec.hidden_size)
        self.markov = MarkovHead(design.markov, drafter, logits) if design.markov else None

    def remember(self, tapped: Tensor, cache: DraftPages, inputs: StepInputs) -> None:
        """Cache the target's step. Every layer projects the same state."""
        context = self.fuse(tapped)
        ops.rms_norm(context, context, self.context_norm, self.spec.norm.eps)
        for op in self.attentions:
            cache.remember(op, context, inputs)

    def fill_blocks(
        self, stream: Tensor, own: KvCache, block: StepInputs, cache: DraftPages, ctx: StepContext
    ) -> Tensor:
        """Map the embeddings of a block for each row to what the head reads.

        `block` places their tokens, whose keys and values go to the scratch `own`.
        """

        def attend(op: Attention, projected: Tensor) -> Tensor:
            queries = cache.store(op, projected, own, block)
            results, mask = torch.empty_like(queries), self._mask(op.spec.window, cache.window)
            rows, pages = (ctx.inputs.page_table, ctx.inputs.key_counts), cache.layers[op.layer]
            ops.block_attention(results, queries, pages, own, *rows, op.spec.scale, mask)
            return results

        normed, first = torch.empty_like(stream), next(iter(self.stack))
        assert first.pre_norm is not None
        ops.rms_norm(normed, stream, first.pre_norm, self.spec.norm.eps)
        self.run_layers(normed, stream, normed, attend, ctx)
        return normed

    def _mask(self, window: int | None, held: int | None) -> BlockMask:
        design = self.design
        contexts = [each for each in (window, held and held - 1) if each is not None]
        return BlockMask(
            causal=design.causal_windows if window else design.causal_full,
            context=min(contexts, default=None),
            window=None if design.anchored_windows else window,
        )
