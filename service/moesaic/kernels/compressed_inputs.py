"""What the kernels of compressed attention read."""

from typing import NamedTuple

from torch import Tensor

from moesaic.kernels.inputs import StepInputs


class Paged(NamedTuple):
    """A tensor of pages, and the step as its page group sees it."""

    pages: Tensor  # [pages, entries of a page, width]
    inputs: StepInputs


class CompressedCache(NamedTuple):
    """One layer's caches."""

    keys: Paged  # of the window's tokens. They are the values too.
    sources: Paged | None = None  # what the latest tokens give to entries
    entries: Paged | None = None
    index_keys: Paged | None = None
    newest: Paged | None = None  # an entry of several pages, in the page that completed it


class Pooling(NamedTuple):
    """A compressor's weights."""

    bias: Tensor  # float32 [ratio, width]: of a gate, by its token's place in an entry
    gain: Tensor
    first: int  # the column of the sources at which its values start. Its gates follow them.


class IndexQueries(NamedTuple):
    """What a step's tokens ask of an indexer."""

    queries: Tensor  # [tokens, heads, head_dim]
    head_weights: Tensor  # [tokens, heads]


def index_size(indexing: IndexQueries | None) -> int:
    """Return the width of a token's queries to the indexer."""
    return indexing.queries.shape[1:].numel() if indexing else 0
