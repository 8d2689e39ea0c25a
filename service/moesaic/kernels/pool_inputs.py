"""What the kernels of an indexer over pooled keys read and keep.

A pool is a run of tokens, its members. Its key is the mean of theirs, weighted in each channel by
a softmax of their gates. A token attends to the members of its best pools, and to the tokens since
the last whole pool.

Pools divide a page, so a prefix hit begins a new one, and the members of an unfinished pool can
wait in a ring of their sequence's slot. An MTP head's keys begin at position 1, so its pools cross
the pages' edges, and it keeps all their members in pages.
"""

from typing import NamedTuple

from torch import Tensor


class PoolWeights(NamedTuple):
    """A layer's small weights, in float32."""

    gain: Tensor  # [head_dim], of each member's layer norm
    bias: Tensor  # [head_dim]
    gate_bias: Tensor  # [pool, head_dim], by a member's place in its pool


class Pools(NamedTuple):
    """One layer's cache. A member is a token's key before its norm, and then its gates."""

    keys: Tensor  # [pages, PAGE_SIZE / pool, head_dim], where each pool's last member lies
    members: Tensor  # [slots, ring, 2 * head_dim], or [pages, PAGE_SIZE, 2 * head_dim] if shifted
    shifted: bool  # whether the first pool begins at position 1
