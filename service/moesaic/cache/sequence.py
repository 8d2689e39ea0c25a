"""A sequence as the scheduler and the cache track it, and its keys in the prefix cache."""

from array import array
from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b
from itertools import chain

from moesaic.cache.state_pool import Use
from moesaic.core.adapters import salted
from moesaic.core.packed_ids import ID_BYTES, PackedIds
from moesaic.core.sequence import FinishReason, SequenceRequest
from moesaic.core.step import PAGE_SIZE

NEVER = 2**62  # a position
_RUN_TOKENS = 64 * PAGE_SIZE
_HASHER = blake2b(digest_size=16)


def page_key(parent: bytes, token_ids: list[int], images: bytes = b"") -> bytes:
    """Name a full page by its content and, through its parent's key, by all before it."""
    return _key(parent, array("i", token_ids).tobytes() + images)


def _key(parent: bytes, content: bytes) -> bytes:
    # A cryptographic hash, because a collision would serve one user another's context.
    hasher = _HASHER.copy()  # quicker than a new one
    hasher.update(parent.ljust(16) + content)
    return hasher.digest()


@lru_cache(maxsize=4096)  # 32 MiB, for 4 million tokens
def _run_keys(parent: bytes, ids: bytes) -> tuple[bytes, ...]:
    """Name a run of pages. Streams would wait while each turn's history was hashed again."""
    size = ID_BYTES * PAGE_SIZE
    return tuple([parent := _key(parent, ids[at : at + size]) for at in range(0, len(ids), size)])


class Sequence:
    """One request's tokens, and how far it has come.

    Planning runs ahead of results, so `planned` can pass the tokens that the host has seen.
    """

    def __init__(self, request: SequenceRequest, arrived_at: float = 0, number: int = 0) -> None:
        self.request = request
        self.arrived_at = arrived_at
        self.precedence = request.priority, not request.has_moved, number  # lower goes first
        self.token_ids = [*request.prompt_ids, *request.output_ids]
        self.final_length = len(request.prompt_ids) + request.max_tokens
        self.hands_over = request.hands_over and len(self.token_ids) + 1 < self.final_length
        if self.hands_over:
            self.final_length = len(self.token_ids) + 1
        # The positions whose logits no planned step has yet turned into prompt logprobs.
        scores = request.prompt_logprobs is not None
        self.unscored = range(len(request.prompt_ids) - 1 if scores else 0)
        self.samples_in_flight = 0
        self.fixed_mask = b""
        self.guided_from = NEVER  # the first position whose token needs a mask of its own
        self.cached_tokens: int | None = None  # of its first admission
        self.delays: tuple[float, int] | None = None  # queue seconds and preemptions, until told
        self.released = False
        self.device_hit = NEVER  # the tokens that it found without the host tier, if it used that
        self.is_turn = False  # it continues an earlier request
        self.keep = 0, 0.0  # how many of its pages to keep for a next turn, and until when
        # These describe its current stay in a slot.
        self.running = False
        self.slot = 0
        self.planned = 0  # positions whose KV launched steps write, if they accept every draft
        self.decoding = False
        # The cache groups need to hear of a decode only at the end of a page.
        self.covered = 0  # the most that it can be planned to without them
        self.next_commit = 0  # the length at which they must next be told
        # These are the state group's, if the model has one.
        self.state = 0
        self.saved_length = 0  # of its latest snapshot
        self.saves_ahead: list[tuple[int, Use]] = []  # the snapshots due in its prompt, by length
        self.output_key: bytes | None = None  # of the last snapshot in its output
        # These name its pages.
        self.sibling: Sequence | None = None  # has the same prompt, and so its first keys
        self.cache_key = b""  # the server's, which changes with its weights
        self.adapter = ""  # the digest of what its request's adapter was, as it arrived
        self._keys: list[bytes] = []
        self._images: dict[int, bytes] = {}  # those that begin in a page, by its first token
        for image in request.images:
            offset = image.start % PAGE_SIZE
            page = image.start - offset
            self._images[page] = self._images.get(page, b"") + bytes([offset]) + image.digest

    @property
    def needs_more_tokens(self) -> bool:
        return len(self.token_ids) + self.samples_in_flight < self.final_length

    @property
    def first_needed(self) -> int:
        """The first position whose result is needed, and which no prefix hit may skip."""
        if (first := self.request.pooled_from) is not None:
            return first
        return self.unscored.start if self.unscored else len(self.token_ids) - 1

    @property
    def resumes_at(self) -> int:
        """The length that its next turn will share. A template may rewrite what follows it."""
        return min([*self.request.boundaries[-1:], len(self.request.prompt_ids)])

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the token that was just appended ends it, if it does."""
        if self.token_ids[-1] in self.request.stop_token_ids:
            return FinishReason.STOP
        return FinishReason.LENGTH if len(self.token_ids) == self.final_length else None

    @property
    def reply_salt(self) -> bytes:
        """Names the sequences that may draft from each other's replies. Empty if none may."""
        return self.request.cache_salt and salted(self.request.cache_salt, self.adapter)

    @property
    def root(self) -> bytes:
        """The parent of its first page's key."""
        salt = salted(self.request.cache_salt, self.adapter)
        return _key(salt, self.cache_key) if self.cache_key else salt

    def rekey(self, cache_key: bytes) -> None:
        self.cache_key, self._keys, self.sibling = cache_key, [], None

    def key(self, index: int) -> bytes:
        """Return the prefix cache's key for a page whose tokens are all known."""
        while len(self._keys) <= index:
            if self.sibling is not None:
                pages = len(self.request.prompt_ids) // PAGE_SIZE
                self._keys, self.sibling = self.sibling._keys[:pages], None
                continue
            start = len(self._keys) * PAGE_SIZE
            parent = self._keys[-1] if self._keys else self.root
            if run := self._run_at(start):
                self._keys += _run_keys(parent, run)
                continue
            token_ids = self.token_ids[start : start + PAGE_SIZE]
            self._keys.append(page_key(parent, token_ids, self._images.get(start, b"")))
        return self._keys[index]

    def _run_at(self, start: int) -> bytes:
        """Return the packed ids of a whole run of the prompt that begins here and has no image."""
        prompt, end = self.request.prompt_ids, start + _RUN_TOKENS
        if (
            start % _RUN_TOKENS
            or end > len(prompt)
            or any(start <= at < end for at in self._images)
        ):
            return b""
        if isinstance(prompt, PackedIds):
            return prompt.data[ID_BYTES * start : ID_BYTES * end]
        return PackedIds.of(prompt[start:end]).data

    def keys(self, first: int, end: int) -> list[bytes]:
        if end > len(self._keys):
            self.key(end - 1)
        return self._keys[first:end]

    def each_key(self, end: int) -> Iterator[bytes]:
        """Iterate over the first `end` keys, which are hashed a run at a time."""
        run = _RUN_TOKENS // PAGE_SIZE
        return chain.from_iterable(self.keys(at, min(at + run, end)) for at in range(0, end, run))

    def page_of(self, key: bytes) -> int:
        return self._keys.index(key)

    def key_at(self, length: int) -> bytes:
        """Name its first `length` tokens, which end a page."""
        return self.key(length // PAGE_SIZE - 1)
