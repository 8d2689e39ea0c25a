"""The pre-norm decoder. The families that Moesaic serves differ only in its config."""

from collections.abc import Iterator
from typing import Self, cast

import torch
from torch import Tensor, nn

from moesaic.core.layout import Layout, Slices
from moesaic.core.model_config import ModelConfig
from moesaic.kernels import ops
from moesaic.layers.context import StepContext
from moesaic.layers.feed_forward import MixtureOfExperts
from moesaic.layers.linear import gains, parameter
from moesaic.models.block import Block, run_blocks
from moesaic.models.draft_head import DraftHead
from moesaic.models.vision_tower import VisionTower
from moesaic.parallel.collectives import Collectives


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, slices: Slices | None = None) -> None:
        """Declare one rank's slices of the model, by default the whole."""
        super().__init__()
        self.config = config
        self.slices = slices = slices or Layout().slices(config)
        table = (len(slices.vocab), config.hidden_size)
        self.embedding = parameter(*table)
        self.blocks = nn.ModuleList(Block(config, slices, n) for n in range(config.num_layers))
        self.final_norm = gains(config, config.hidden_size)
        self.own_head = None if config.tied_embeddings else parameter(*table)
        self.draft_head = DraftHead(config, slices) if config.runs_draft_head else None
        self.vision = VisionTower(config.vision, config.hidden_size) if config.vision else None

    @property
    def head(self) -> Tensor:
        return self.embedding if self.own_head is None else self.own_head

    def each_block(self) -> Iterator[Block]:
        return cast(Iterator[Block], iter(self.blocks))

    def each_moe(self) -> Iterator[MixtureOfExperts]:
        return (module for module in self.modules() if isinstance(module, MixtureOfExperts))

    def weight_bytes(self, itemsize: int) -> int:
        """Count what `allocate` will take."""
        return sum(
            weight.numel() * (itemsize if weight.dtype == torch.bfloat16 else weight.itemsize)
            for weight in self.parameters()
        )

    def allocate(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Not by `to_empty`, which spends half a second importing sympy."""
        for module in self.modules():
            for name, declared in list(module.named_parameters(recurse=False)):
                own_type = dtype if declared.dtype == torch.bfloat16 else declared.dtype
                weight = torch.empty(declared.shape, dtype=own_type, device=device)
                module.register_parameter(name, nn.Parameter(weight, requires_grad=False))
        for table in (self.embedding, self.head):
            table[max(self.config.vocab_size - self.slices.vocab.start, 0) :] = 0
        if self.vision is not None:
            self.vision.prepare(device)
        return self

    def embed(self, out: Tensor, token_ids: Tensor, shard: Collectives) -> None:
        if shard.size > 1:  # each rank looks up its own tokens, and adds zeros for the rest
            token_ids = token_ids - self.slices.vocab.start
            token_ids.masked_fill_(token_ids >= len(self.embedding), -1)
        ops.embed(out, token_ids, self.embedding, self.config.embedding_scale)
        shard.all_reduce(out)

    def forward(self, out: Tensor, embeddings: Tensor, ctx: StepContext) -> None:
        """Write the hidden states, after the final norm, to `out`. `embeddings` is not changed."""
        run_blocks(out, embeddings, list(self.each_block()), self.final_norm, self.config, ctx)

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
