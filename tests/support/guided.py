"""Sequences under a pattern, in the toy tokenizer's ids."""

from moesaic.core.sequence import SamplingParams, SequenceRequest
from tests.support.toy_tokenizer import END, WORDS

PATTERN = "[a-f]{12}[0-9]{2,40}"
ENDS = frozenset({END})
_GREEDY = SamplingParams(temperature=0)


def guided(name, prompt, sampling=_GREEDY, **options):
    grammar = f"start: /{PATTERN}/"
    return SequenceRequest(name, prompt, 80, sampling, 0, ENDS, grammar=grammar, **options)


def text_of(ids):
    pieces = (bytes([id_]) if id_ < 256 else WORDS[id_ - 256].encode() for id_ in ids)
    return b"".join(pieces).decode(errors="replace")
