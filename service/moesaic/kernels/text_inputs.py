"""What the search for text drafts reads, and the rules that its kernel and reference share."""

from typing import NamedTuple

from torch import Tensor

LONGEST_MATCH = 16  # a longer one is no better a guide
# Matches that vote: the best at each position modulo this, so that programs need not compare notes.
VOTERS = 32
# Chances are integers, so that all ranks and both back ends draft alike.
CERTAIN = 4096
LEAST_CHANCE = CERTAIN // 10  # that a draft and all before it are accepted
END_OF_REPLY = -1


class Texts(NamedTuple):
    """All the text that sequences may draft from."""

    pages: Tensor  # [pages, PAGE_SIZE] int32: the tokens whose keys the first page group holds
    replies: Tensor  # [tokens] int32: earlier ones, each followed by END_OF_REPLY
    spans: Tensor  # [slots, 2] int32: the start and length of the replies that a slot may read
    window: int | None = None  # of those pages
