"""One rank's part of each dimension of a model."""

from dataclasses import dataclass

from moesaic.core.layout import Layout, even_share

_VOCAB_ALIGNMENT = 64  # an odd width would misalign every row of logits


@dataclass(frozen=True, slots=True, kw_only=True)
class Part:
    """The heads, columns, experts and vocabulary of one rank. None holds more than the first."""

    layout: Layout
    rank: int = 0
    alignment: int = 1  # a cut of columns starts a run of this many, or lies within one

    @property
    def adds_bias(self) -> bool:
        """Whether it adds the bias to a product that its shard will sum. Only one rank may."""
        return self._index == 0

    @property
    def adds_expert_bias(self) -> bool:
        """Likewise for an expert's second product, which all ranks sum unless it is whole."""
        return self.layout.spreads_experts or self.rank == 0

    def heads(self, total: int) -> range:
        return even_share(total, self.layout.tp, self._index)

    def key_heads(self, total: int) -> range:
        """Return its KV heads. With fewer of them than ranks, neighbours hold the same one."""
        first = self._index * total // self.layout.tp
        return range(first, first + max(total // self.layout.tp, 1))

    def vocab(self, total: int) -> range:
        """Return its token ids. The range is padded, so it can pass the vocabulary's end."""
        size = -(-total // (_VOCAB_ALIGNMENT * self.layout.tp)) * _VOCAB_ALIGNMENT
        return range(self._index * size, (self._index + 1) * size)

    def padded_vocab_size(self, total: int) -> int:
        """Return the size of all the shard's ranges of `vocab` together."""
        return len(self.vocab(total)) * self.layout.tp

    def mlp_columns(self, width: int) -> range:
        return self._columns(width, self.layout.tp, self._index)

    def expert_columns(self, width: int) -> range:
        if self.layout.spreads_experts:
            return range(width)
        return self._columns(width, self.layout.size, self.rank)

    def experts(self, total: int) -> tuple[int, ...]:
        """The experts that it starts with."""
        return self.layout.first_experts(total, self.rank)

    @property
    def _index(self) -> int:
        return self.rank % self.layout.tp

    def _columns(self, total: int, parts: int, index: int) -> range:
        unit = self.alignment
        while unit > 1 and total <= unit * (parts - 1):
            unit //= 2
        units = even_share(-(-total // unit), parts, index)
        return range(units.start * unit, min(units.stop * unit, total))
