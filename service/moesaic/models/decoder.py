"""The pre-norm decoder. Llama, Qwen2, Qwen3, Qwen3-MoE and GraniteMoE differ only in its config."""

from collections.abc import Iterator
from typing import Self, cast

import torch
from torch import Tensor, nn

from moesaic.core.layout import Layout, Slices
from moesaic.core.model_config import ModelConfig
from moesaic.kernels import ops
from moesaic.layers.attention import Attention
from moesaic.layers.context import StepContext
from moesaic.layers.feed_forward import GatedMlp, MixtureOfExperts
from moesaic.layers.linear import parameter
from moesaic.parallel.collectives import Collectives


class Block(nn.Module):
    """One layer's weights. The decoder runs them, since each norm fuses with the sum before it."""

    def __init__(self, config: ModelConfig, slices: Slices, layer: int) -> None:
        super().__init__()
        hidden, experts = config.hidden_size, config.experts
        self.attention_norm = parameter(hidden)
        self.attention = Attention(config, slices, layer)
        self.feed_forward_norm = parameter(hidden)
        self.feed_forward: MixtureOfExperts | GatedMlp = (
            MixtureOfExperts(hidden, experts, slices, layer)
            if experts and layer in experts.layers
            else GatedMlp(hidden, slices, bias=config.mlp_bias)
        )


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, slices: Slices | None = None) -> None:
        """Declare one rank's slices of the model, by default the whole."""
        super().__init__()
        self.config = config
        self.slices = slices = slices or Layout().slices(config)
        table = (len(slices.vocab), config.hidden_size)
        self.embedding = parameter(*table)
        self.blocks = nn.ModuleList(Block(config, slices, n) for n in range(config.num_layers))
        self.final_norm = parameter(config.hidden_size)
        self.own_head = None if config.tied_embeddings else parameter(*table)

    @property
    def head(self) -> Tensor:
        return self.embedding if self.own_head is None else self.own_head

    def each_block(self) -> Iterator[Block]:
        return cast(Iterator[Block], iter(self.blocks))

    def allocate(self, device: torch.device, dtype: torch.dtype) -> Self:
        self.to(dtype).to_empty(device=device)
        for table in (self.embedding, self.head):
            table[max(self.config.vocab_size - self.slices.vocab.start, 0) :] = 0
        return self

    def embed(self, out: Tensor, token_ids: Tensor, shard: Collectives) -> None:
        if shard.size > 1:  # each rank looks up its own tokens, and adds zeros for the rest
            token_ids = token_ids - self.slices.vocab.start
            token_ids.masked_fill_(token_ids >= len(self.embedding), -1)
        ops.embed(out, token_ids, self.embedding, self.config.embedding_scale)
        shard.all_reduce(out)

    def forward(self, out: Tensor, embeddings: Tensor, ctx: StepContext) -> None:
        """Write the hidden states, after the final norm, to `out`. `embeddings` is not changed."""
        eps, scale = self.config.norm_eps, self.config.residual_scale
        blocks = list(self.each_block())
        norms_after = [block.attention_norm for block in blocks[1:]] + [self.final_norm]
        residual, summed = embeddings, torch.empty_like(embeddings)
        ops.rms_norm(out, residual, blocks[0].attention_norm, eps)
        for block, next_norm in zip(blocks, norms_after, strict=True):
            update = block.attention(out, ctx)
            ops.add_rms_norm(out, summed, residual, update, scale, block.feed_forward_norm, eps)
            residual = summed
            update = block.feed_forward(out, ctx)
            ops.add_rms_norm(out, summed, residual, update, scale, next_norm, eps)

    def project(self, logits: Tensor, hidden: Tensor, shard: Collectives) -> None:
        """Write [rows, padded_vocab_size] logits. The sampler applies `logit_scale`."""
        if shard.size == 1:
            ops.linear(logits, hidden, self.head, None)
            return
        rows, width = len(hidden), len(self.head)
        own, parts = logits.new_empty((rows, width)), logits.new_empty((shard.size * rows, width))
        ops.linear(own, hidden, self.head, None)
        shard.all_gather(parts, own)
        logits.view(rows, -1, width).copy_(parts.view(-1, rows, width).transpose(0, 1))
