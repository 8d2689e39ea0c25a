"""An indexer over pooled keys: its cache write, and the tokens that its choice stands for."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.inputs import FP8, FP8_MAX, StepInputs, require_type
from moesaic.kernels.pool_inputs import Pools, PoolWeights


def pool_keys(
    head_weights: Tensor,
    pools: Pools,
    projected: Tensor,
    weights: PoolWeights,
    inputs: StepInputs,
    eps: float,
) -> None:
    """Keep the tokens as members, and cache the key of each pool that one of them completes.

    A row of `projected` is a member, and then the heads' weights, which are copied out. A ring must
    hold a pool and a step's drafts. A pool that a wrong draft completed is written again.
    """
    (size, width), ring = weights.gate_bias.shape, pools.members.shape[1]
    head_weights.copy_(projected[:, 2 * width :])
    columns = inputs.token_rows, inputs.key_counts, inputs.cache_indices
    for token, (row, count, index) in enumerate(zip(*map(Tensor.tolist, columns), strict=True)):
        if index < 0:
            continue
        places = torch.arange(count - size, count, device=projected.device).clamp(min=0)
        owners = inputs.page_table[row, places // ring] if pools.shifted else inputs.slots[row]
        owners = owners.expand(size)
        pools.members[owners[-1], places[-1] % ring] = projected[token, : 2 * width]
        if count > pools.shifted and (count - pools.shifted) % size == 0:
            keys, gates = pools.members[owners, places % ring].float().chunk(2, 1)
            keys = F.layer_norm(keys, (width,), weights.gain, weights.bias, eps)
            key = (keys * (gates + weights.gate_bias).softmax(0)).sum(0)
            key = key.clamp(-FP8_MAX, FP8_MAX) if pools.keys.dtype == FP8 else key
            pools.keys.flatten(0, 1)[index // size] = key.to(pools.keys.dtype)


def list_members(
    chosen: Tensor,
    ends: Tensor,
    best_pools: Tensor,
    page_table: Tensor,
    token_rows: Tensor,
    key_counts: Tensor,
    size: int,
    first_key: int,
) -> None:
    """List the cache indices of the members of each token's best pools, and of its unfinished one.

    Pools are numbered from `first_key`. `ends` gets the lists' lengths plus `first_key`, which
    attention takes in place of `key_counts`. Each list is followed by -1.
    """
    require_type(torch.int64, token_rows=token_rows, key_counts=key_counts, ends=ends)
    require_type(torch.int32, page_table=page_table, chosen=chosen, best_pools=best_pools)
    for token, (row, end) in enumerate(zip(token_rows.tolist(), key_counts.tolist(), strict=True)):
        positions = torch.arange(first_key, max(end, first_key), device=chosen.device)
        whole = len(positions) // size
        members = positions[: whole * size].view(whole, size)[best_pools[token, :whole] - first_key]
        seen = torch.cat([members.flatten(), positions[whole * size :]])
        indices = page_table[row, seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE
        chosen[token] = -1
        chosen[token, : len(seen)], ends[token] = indices, first_key + len(seen)
