"""What the kernels of Gated DeltaNet, KDA and Mamba-2 read and keep.

For each token, a DeltaNet value head decays its matrix, moves what it holds for the token's key
towards the token's value, and answers the query:

    matrix *= decay
    matrix += outer(key, rate * (value - key @ matrix))
    out = query @ matrix

In KDA, each of the matrix's rows has a decay of its own, and the output gate is a sigmoid.

Mamba-2 is the same recurrence without the delta rule. Its time step also sets the decay:

    matrix *= decay
    matrix += outer(key, time_step * value)
    out = query @ matrix + skip * value
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.kernels.inputs import HostRows
from moesaic.models.spec import RecurrentSpec, StateSpec

CHUNK = RecurrentSpec.CHUNK
UNIT_EPS = 1e-6  # under the root, when queries and keys are scaled to length 1


class DeltaWeights(NamedTuple):
    """A layer's small weights. With `skip` it is Mamba-2, whose norm has a kernel of its own."""

    conv: Tensor  # [channels, conv_width]
    log_decay_rate: Tensor  # [value_heads] float32
    decay_bias: Tensor  # [value_heads] float32, or for KDA [value_heads * key_dim]
    norm: Tensor | None  # [value_dim] float32
    conv_bias: Tensor | None = None  # [channels]
    skip: Tensor | None = None  # [value_heads] float32
    floor: float | None = None  # with this it is KDA, whose decays' logs lie between it and 0


class DeltaState(NamedTuple):
    """The recurrent states of one layer, or with a first dimension, of all.

    At position 0 a state's content does not count. A decoding sequence's matrices may lag behind
    it, while its last few tokens wait in a backlog. So a step need not write the matrices, and a
    shorter length discards rejected drafts. A snapshot has no backlog, and neither has a sequence
    in prefill.
    """

    matrices: Tensor  # [states, value_heads, key_dim, value_dim] float32
    recent: Tensor  # [states, ring_size, channels]: the convolution's inputs, by position
    applied: Tensor  # [states, value_heads] int32: the tokens that a matrix stands for
    # The backlog, in float32: what each later token does to the matrix.
    decays: Tensor  # [states, value_heads, backlog_size], and for KDA then key_dim
    keys: Tensor  # [states, value_heads, backlog_size, key_dim]
    changes: Tensor  # [states, value_heads, backlog_size, value_dim]

    def at(self, index: int) -> "DeltaState":
        return DeltaState._make(part[index] for part in self)


def new_state(
    spec: RecurrentSpec, max_drafts: int, leading: tuple[int, ...], like: Tensor
) -> DeltaState:
    def allocate(part: StateSpec) -> Tensor:
        dtype = getattr(torch, part.dtype) if part.dtype else like.dtype
        new = like.new_empty if dtype.is_floating_point else like.new_zeros
        return new((*leading, *part.shape), dtype=dtype)

    return DeltaState._make(map(allocate, spec.caches(max_drafts)))


class Chunks(NamedTuple):
    """A step's prefill tokens, in runs of at most CHUNK. All are int64."""

    starts: Tensor  # the chunk's first token, in the step
    lens: Tensor
    positions: Tensor  # of that token, in its sequence
    row_starts: Tensor  # the first token of the chunk's row
    states: Tensor
    snapshots: Tensor  # the state to save after the chunk, or -1
    run_ends: Tensor  # one past the next chunk that ends at a snapshot, or ends the row
    row_chunks: Tensor  # [rows + 1]: each row's first chunk


def cut_into_chunks(host: HostRows, device: torch.device) -> Chunks:
    """Cut the prefills into chunks. One ends at each snapshot, which then needs no step."""
    chunks: list[tuple[int, ...]] = []
    row_chunks, start = [0], host.num_decodes
    rows = zip(host.query_lens.tolist(), host.seq_lens.tolist(), host.states.tolist(), strict=True)
    for length, seq_len, state in rows:
        row_start, row_end = start, start + length
        stops = sorted(token + 1 for token in host.snapshots if row_start <= token < row_end)
        for stop in (*stops, row_end):
            run_end = len(chunks) + -(-(stop - start) // CHUNK)
            while start < stop:
                end = min(start + CHUNK, stop)
                position, snapshot = seq_len - (row_end - start), host.snapshots.get(end - 1, -1)
                chunks.append((start, end - start, position, row_start, state, snapshot, run_end))
                start = end
        row_chunks.append(len(chunks))

    # One upload. Each column starts aligned, or Triton would build a variant for it.
    staged = torch.zeros(
        (len(Chunks._fields), (len(chunks) + 2) // 2 * 2),
        dtype=torch.int64,
        device="cpu",
        pin_memory=device.type == "cuda",
    )
    staged.numpy()[:-1, : len(chunks)].T[:] = chunks
    staged.numpy()[-1, : len(row_chunks)] = row_chunks
    table = staged.to(device, non_blocking=True)
    return Chunks._make([*table[:-1, : len(chunks)], table[-1, : len(row_chunks)]])
