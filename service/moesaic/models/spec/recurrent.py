"""Gated DeltaNet, KDA and Mamba-2: linear attention, with a recurrent state."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from moesaic.models.spec.op import Cost, HeadSplit, OpSpec, StateSpec, Usage
from moesaic.models.spec.part import Part


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec(OpSpec):
    """A layer that keeps a matrix for each value head. Each key head serves a run of them."""

    CHUNK: ClassVar[int] = 64  # the tokens that a prefill solves for at once
    LAG: ClassVar[int] = 4  # plain decoding writes the matrices once in this many steps

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def value_size(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The width of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_size

    @property
    @abstractmethod
    def projected_size(self) -> int:
        """The projection's width: channels, output gate, and then what sets the decays."""

    @property
    def decay_shape(self) -> tuple[int, ...]:
        """The shape of one head's decay at one token."""
        return ()

    def ring_size(self, max_drafts: int) -> int:
        """Return how many inputs the convolution keeps, so drafts overwrite none that it needs."""
        return self.conv_width + max_drafts

    def backlog_size(self, max_drafts: int) -> int:
        """Return by how many tokens a state's matrices may lag. A verify step's must all fit."""
        return max(self.LAG, 1 + max_drafts)

    def shard(self, part: Part) -> Self:
        return replace(
            self,
            key_heads=len(part.key_heads(self.key_heads)),
            value_heads=len(part.heads(self.value_heads)),
        )

    def caches(self, max_drafts: int = 0) -> tuple[StateSpec, ...]:
        """The fields of the kernels' `DeltaState`, in order."""
        backlog = (self.value_heads, self.backlog_size(max_drafts))
        return (
            StateSpec(shape=(self.value_heads, self.key_dim, self.value_dim), dtype="float32"),
            StateSpec(shape=(self.ring_size(max_drafts), self.channels)),
            StateSpec(shape=(self.value_heads,), dtype="int32"),
            StateSpec(shape=(*backlog, *self.decay_shape), dtype="float32"),
            StateSpec(shape=(*backlog, self.key_dim), dtype="float32"),
            StateSpec(shape=(*backlog, self.value_dim), dtype="float32"),
        )

    def _split(self, description: str) -> HeadSplit:
        heads, width = self.value_heads, self.value_size
        return HeadSplit(
            heads=heads, key_heads=self.key_heads, width=width, description=description
        )

    def _cost(self, usage: Usage, matrix_passes: int, scratch: int) -> Cost:
        matrices, ring, *_ = self.caches()
        return Cost(
            weights=usage.hidden * (self.projected_size + self.value_size),
            decode_bytes=matrices.nbytes(usage.itemsize) + ring.nbytes(usage.itemsize),
            prefill_products=matrix_passes * usage.context * self.key_dim * self.value_size,
            activations=self.channels + self.value_heads * self.CHUNK + scratch,
            buffers=self.projected_size + self.value_size,
        )


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(RecurrentSpec):
    MODULE = "linear_attn"

    by_key_head: bool = False  # a checkpoint fuses the projections, and orders their rows so

    @property
    def projected_size(self) -> int:
        """Each value head's rate stands before the decays."""
        return self.channels + self.value_size + 2 * self.value_heads

    def head_split(self) -> HeadSplit:
        return self._split(f"{self.value_heads} DeltaNet heads with {self.key_heads} key heads")

    def cost(self, usage: Usage) -> Cost:
        """A token reads its matrices twice, and adds to them."""
        return self._cost(usage, 3, scratch=self.value_heads * self.key_dim)


@dataclass(frozen=True, kw_only=True)
class KdaSpec(RecurrentSpec):
    """Kimi delta attention: DeltaNet with a decay for each key channel. Keys are as values."""

    MODULE = "self_attn"
    STEEPEST: ClassVar[float] = 5.0  # the most that `floor` may lie below 0. 16 times it fits exp.

    floor: float  # of the log of one token's decay

    @property
    def narrow_size(self) -> int:
        """The width of the output gate and the decays before they are widened, and the rates."""
        return 2 * self.key_dim + self.value_heads

    @property
    def projected_size(self) -> int:
        """After the decays stand the narrow values."""
        return self.channels + 2 * self.value_size + self.narrow_size

    @property
    def decay_shape(self) -> tuple[int, ...]:
        return (self.key_dim,)

    def head_split(self) -> HeadSplit:
        return self._split(f"{self.value_heads} KDA heads")

    def cost(self, usage: Usage) -> Cost:
        """As DeltaNet's. A prefill also holds each channel's decays, in float32."""
        return replace(
            self._cost(usage, 3, scratch=(1 + 4 // usage.itemsize) * self.value_size),
            weights=usage.hidden * (self.channels + self.value_size),
            exact_weights=usage.hidden * self.narrow_size + 2 * self.key_dim * self.value_size,
        )


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec(RecurrentSpec):
    """Mamba-2. Its C, B and x are queries, keys and values, and its groups are key heads."""

    MODULE = "mixer"

    conv_bias: bool
    group_ranks: int = 1  # that share a group, and so its norm

    @property
    def projected_size(self) -> int:
        return self.channels + self.value_size + self.value_heads

    def shard(self, part: Part) -> Self:
        return replace(super().shard(part), group_ranks=max(part.layout.tp // self.key_heads, 1))

    def inner_sums(self, tp: int) -> int:
        return tp // self.group_ranks if self.group_ranks > 1 else 0

    def head_split(self) -> HeadSplit:
        return self._split(f"{self.value_heads} Mamba heads in {self.key_heads} groups")

    def cost(self, usage: Usage) -> Cost:
        """A token adds to its matrices, and reads them."""
        return self._cost(usage, 2, scratch=4 * self.value_heads)
