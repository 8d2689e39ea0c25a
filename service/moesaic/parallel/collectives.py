"""Exchanges of tensors: NCCL on GPUs, and gloo on the CPU.

Like kernels, they write to their first argument, and a recorder sees each as one call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic.core.heartbeat import Heartbeat
from moesaic.kernels import ops
from moesaic.kernels.ops import opaque

Transfer = tuple[Tensor, int]  # and the rank at its other end

# torch 2.13 deprecates the names that 2.11 has.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# Each rank writes its whole part to every other, so past this NCCL is quicker. It gives 0.5 MiB on
# 8 ranks and 2 MiB on 4, which are vLLM's limits for the same kernel on Hopper.
_FUSED_BYTES_TIMES_RANKS_SQUARED = 32 << 20


def most_fused_tokens(ranks: int, hidden: int) -> int:
    """Return the largest step for FlashInfer's all-reduce, in 16 bits. It is 0 if it cannot run."""
    return _FUSED_BYTES_TIMES_RANKS_SQUARED // (ranks**2 * 2 * hidden) if ranks in (2, 4, 8) else 0


class FusedSums:
    """FlashInfer's all-reduce of hidden states within a node: one kernel, and one hop."""

    def __init__(self, exchange: Any, like: Tensor, max_tokens: int) -> None:
        self._like, self._max_tokens = like, max_tokens
        self.all_reduce = opaque(exchange.all_reduce)
        self.add_rms_norm = opaque(exchange.add_rms_norm)

    def takes(self, tensor: Tensor) -> bool:
        alike = tensor.dtype == self._like.dtype and tensor.shape[1:] == self._like.shape[1:]
        return alike and len(tensor) <= self._max_tokens


@dataclass(frozen=True, slots=True)
class Unsummed:
    """A rank's addend of a result. Whoever reads it takes the sum, and so can fuse with that."""

    addend: Tensor
    ranks: "Collectives"


def summed(result: Tensor | Unsummed) -> Tensor:
    return result.ranks.all_reduce(result.addend) if isinstance(result, Unsummed) else result


class Collectives:
    """A process group, by default of one rank. All must make the same calls in the same order."""

    def __init__(
        self, group: dist.ProcessGroup | None = None, heartbeat: Heartbeat | None = None
    ) -> None:
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        self.bytes_sent = 0  # that other ranks need from this one. A GPU's replays are not counted.
        self._group, self._heartbeat = group, heartbeat or Heartbeat()
        self.fused: FusedSums | None = None  # set at start-up, before any graph is captured

    def to_sum(self, addend: Tensor) -> Tensor | Unsummed:
        return addend if self.size == 1 else Unsummed(addend, self)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum in place, and return the tensor."""
        if self.fused is not None and self.fused.takes(tensor):
            self._heartbeat.exchanges += 1
            self.fused.all_reduce(tensor)
        elif self.size > 1:
            _enter(tensor, self, 2 * tensor.nbytes // self.size, dist.all_reduce)
        return tensor

    def add_rms_norm(
        self, out: Tensor, total: Tensor, residual: Tensor, addend: Tensor, gain: Tensor, eps: float
    ) -> None:
        """Add all ranks' addends to `residual`. Write that to `total`, and its norm to `out`."""
        if self.fused is not None and self.fused.takes(addend) and gain.dtype == addend.dtype:
            self._heartbeat.exchanges += 1
            self.fused.add_rms_norm(out, total, residual, addend, gain, eps)
        else:
            ops.add_rms_norm(out, total, residual, self.all_reduce(addend), 1.0, gain, eps)

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        """Write the ranks' parts to `out`, joined along the first dimension."""
        _enter(out, self, part.nbytes, _all_gather, part)

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> None:
        _enter(part, self, part.nbytes, _reduce_scatter, whole)

    def deal(self, out: Tensor, rows: Tensor, counts: list[int]) -> None:
        """Send rank n the next `counts[n]` rows. `out` gets this rank's from each rank in turn."""
        received = [counts[self.rank]] * self.size
        call = partial(
            dist.all_to_all_single, output_split_sizes=received, input_split_sizes=counts
        )
        sent = (len(rows) - counts[self.rank]) * rows.shape[1] * rows.itemsize
        _enter(out, self, sent // (self.size - 1), call, rows)

    def all_to_all(
        self, out: Tensor, rows: Tensor, received: Sequence[int], sent: Sequence[int]
    ) -> None:
        """Send `sent[n]` rows to rank n. The counts vary, so this never stands in a graph."""
        self._heartbeat.exchanges += 1
        self.bytes_sent += (sum(sent) - sent[self.rank]) * rows.shape[1] * rows.itemsize
        dist.all_to_all_single(
            _bytes(out), _bytes(rows), list(received), list(sent), group=self._group
        )

    def transfer(self, incoming: Sequence[Transfer], outgoing: Sequence[Transfer]) -> None:
        """Exchange tensors with single ranks. Both ends must list theirs in the same order."""
        self._heartbeat.exchanges += 1
        operations = [
            dist.P2POp(operation, _bytes(tensor), group=self._group, group_peer=rank)
            for operation, transfers in ((dist.irecv, incoming), (dist.isend, outgoing))
            for tensor, rank in transfers
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()  # under NCCL only the stream waits

    def require_same(self, name: str, value: int) -> None:
        """Raise unless all ranks pass this value. It reads a result, so it is for the CPU."""
        _require_same(torch.empty(self.size, dtype=torch.int64), self, name, value)


def _bytes(tensor: Tensor) -> Tensor:
    """View a tensor as bytes to move it, since not every transport knows FP8."""
    return tensor.view(torch.uint8)


@opaque
def _enter(out: Tensor, ranks: Collectives, bytes_a_peer: int, call: Any, *inputs: Tensor) -> None:
    ranks._heartbeat.exchanges += 1
    ranks.bytes_sent += bytes_a_peer * (ranks.size - 1)
    call(out, *inputs, group=ranks._group)


@opaque
def _require_same(values: Tensor, ranks: Collectives, name: str, value: int) -> None:
    _enter(values, ranks, 0, _all_gather, torch.tensor([value]))
    if (values != value).any():
        raise RuntimeError(f"The ranks disagree on {name}: {values.tolist()}")
