"""Attention over a window of tokens, and over compressed entries."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moesaic.core.step import PAGE_SIZE
from moesaic.kernels.compressed_inputs import CompressedCache
from moesaic.kernels.inputs import require_type
from moesaic.kernels.reference.compressed import read_entries, turn_tail
from moesaic.models.spec import CompressedSpec


def compressed_attention(
    out: Tensor,
    asked: Tensor,
    cache: CompressedCache,
    chosen: Tensor | None,
    sinks: Tensor,
    rotary: Tensor,
    spec: CompressedSpec,
    eps: float,
    first_key: int = 0,
) -> None:
    """Attend for a step's first tokens, to the window and the entries that are complete.

    The queries are the first columns of `asked`, and are normed here. `chosen` lists
    the entries, if not all count. The values have rotated with the keys, so each result is turned
    back by its own position. Padding gets zeros.
    """
    (tokens, heads, size), inputs = out.shape, cache.keys.inputs
    require_type(torch.int64, token_rows=inputs.token_rows, key_counts=inputs.key_counts)
    rows, counts = inputs.token_rows[:tokens].tolist(), inputs.key_counts[:tokens].tolist()
    angles = rotary[inputs.positions[0, :tokens], None]
    queries = asked[:, : heads * size].view_as(out).float()
    queries = F.rms_norm(queries, (size,), eps=eps) * size**-0.5
    results = torch.zeros_like(queries)
    for token, (row, count) in enumerate(zip(rows, counts, strict=True)):
        if count <= first_key:
            continue
        window = torch.arange(max(count - spec.window, first_key), count, device=out.device)
        seen = [read_entries(cache.keys, row, window)]
        if cache.entries is not None and (complete := count // spec.ratio):
            if chosen is not None:
                seen.append(cache.entries.pages.flatten(0, 1)[chosen[token, :complete]].float())
            elif cache.newest is not None:
                ends = torch.arange(1, complete + 1, device=out.device) * spec.ratio // PAGE_SIZE
                seen.append(read_entries(cache.entries, row, ends[:-1] - 1 + spec.turn))
                seen.append(read_entries(cache.newest, row, ends[-1:] - 1))
        keys = torch.cat(seen)
        scores = torch.cat([queries[token] @ keys.T, sinks[:, None]], dim=1)
        results[token] = scores.softmax(dim=1)[:, :-1] @ keys
    out.copy_(turn_tail(results, angles, -1))
