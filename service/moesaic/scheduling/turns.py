"""Scheduling for chats, whose next turn will need all that the last one left in the cache.

In plain LRU and arrival order, chats that outgrow the cache evict each other just before each
returns, and every turn is computed from its start. So a chat's pages are kept for as long as chats
usually pause. While the queue does not fit the cache, turns that are still cached go first, and
other prompts join at a bounded rate.
"""

from collections import OrderedDict, deque
from collections.abc import Callable

from moesaic.cache.manager import CacheManager
from moesaic.cache.sequence import Sequence
from moesaic.core.step import PAGE_SIZE, Capacity, pages_for

# Each step earns the front of the queue this share of a full step's tokens. Once it has earned its
# whole prompt, nothing passes it or holds it back.
EARNED_SHARE = 1 / 64
_PAUSES, _USUAL = 128, 0.9  # pages are kept for this quantile of so many recent pauses
_LEAST_PAUSE_S = 1.0
_SOON_S = 10.0  # no prompt is held back for chats that pause longer
_BACKLOG = 1 / 8  # nor while less than this share of the cache is queued
_REMEMBERED = 2**15  # turns
_EXAMINED_AT_ONCE = 2**15  # tokens, since they may have to be hashed
_MEMORY = 0.99  # of the share of first turns that had a second


class Turns:
    """Recognises chats by their prefixes, and chooses which waiting sequence to admit next."""

    def __init__(self, cache: CacheManager, capacity: Capacity, clock: Callable[[], float]) -> None:
        self.steps = 0  # that the scheduler has planned
        self._cache, self._clock, self._step_tokens = cache, clock, capacity.max_step_tokens
        # When each recent turn ended, and whether it was a first, by a key that its next will have.
        self._endings: OrderedDict[bytes, tuple[float, bool]] = OrderedDict()
        self._pauses: deque[float] = deque(maxlen=_PAUSES)
        self._usual_pause = 0.0  # until a chat has returned
        self._first_turns = self._second_turns = 0.0
        # These have the sequences that wait for their first admission, in order of arrival.
        self._queued: set[Sequence] = set()
        self._unexamined: OrderedDict[Sequence, None] = OrderedDict()
        self._returned: OrderedDict[Sequence, None] = OrderedDict()
        self._queued_pages = 0
        self._earned_a_step = max(capacity.max_step_tokens * EARNED_SHARE, 1)
        self._most_earned = capacity.cache_tokens / 4  # unless the front's prompt is longer
        self._spent_until = -self._most_earned / self._earned_a_step  # a step
        self._contested: Sequence | None = None

    def add(self, sequence: Sequence) -> None:
        if len(sequence.token_ids) < self._cache.least_worth or sequence.request.has_moved:
            return
        self._queued.add(sequence)
        self._queued_pages += pages_for(len(sequence.token_ids))
        self._unexamined[sequence] = None

    def choose(self, front: Sequence, *, may_wait: bool) -> Sequence | None:
        """Return what to admit next, given the front of the queue. None holds the queue back.

        It `may_wait` if sequences run, and none is less urgent.
        """
        if self._usual_pause:
            self._cache.expire(self._clock())
        if front not in self._queued:
            return front
        tiers, tokens = self._cache.tiers, len(front.token_ids)
        unclaimed = sum([pool.num_free - pool.num_kept for pool in tiers])
        if self._queued_pages <= unclaimed or not (self._endings or self._usual_pause):
            return front
        examined = 0
        while self._unexamined and examined < _EXAMINED_AT_ONCE:
            self._examine(sequence := next(iter(self._unexamined)))
            examined += len(sequence.token_ids)
        if self._is_cached(front):
            return front
        self._contested = front
        if (self.steps - self._spent_until) * self._earned_a_step >= tokens:
            return front
        while turn := next(iter(self._returned), None):
            if turn.precedence[:-1] == front.precedence[:-1] and self._is_cached(turn):
                return turn
            del self._returned[turn]
        return None if may_wait and self._is_worth_waiting(tokens, unclaimed) else front

    def leave_queue(self, sequence: Sequence) -> None:
        """Take note that a sequence has its room, or has ended without any."""
        if sequence not in self._queued:
            return
        if sequence in self._unexamined and not sequence.released:
            self._examine(sequence)
        self._queued.remove(sequence)
        self._queued_pages -= pages_for(len(sequence.token_ids))
        self._unexamined.pop(sequence, None)
        self._returned.pop(sequence, None)
        if sequence is self._contested:
            earned = (self.steps - self._spent_until) * self._earned_a_step
            left = max(min(earned, self._most_earned) - len(sequence.token_ids), 0)
            self._spent_until, self._contested = self.steps - left / self._earned_a_step, None

    def vacate(self, sequence: Sequence) -> None:
        """Say how long to keep a sequence's pages, before they are released."""
        if self._usual_pause:
            expected = sequence.is_turn or 2 * self._second_turns > self._first_turns
            # What it found in the cache may be a chat's too, such as a system prompt.
            tokens = len(sequence.token_ids) if expected else sequence.cached_tokens or 0
            sequence.keep = tokens // PAGE_SIZE, self._clock() + self._usual_pause
        least = self._cache.least_worth
        if not sequence.released or sequence.planned < least or sequence.resumes_at < least:
            return
        key = sequence.key_at(sequence.resumes_at)
        if key not in self._endings and not sequence.is_turn:
            self._first_turns = self._first_turns * _MEMORY + 1
            self._second_turns *= _MEMORY
        self._endings[key] = self._clock(), not sequence.is_turn
        if len(self._endings) > _REMEMBERED:
            self._endings.popitem(last=False)

    def _examine(self, sequence: Sequence) -> None:
        """Find out whether it continues a turn that ended before it arrived."""
        del self._unexamined[sequence]
        keys = sequence.keys(0, len(sequence.request.prompt_ids) // PAGE_SIZE)
        key = next(filter(self._endings.__contains__, reversed(keys)), None)
        if key is None or self._endings[key][0] > sequence.arrived_at:
            return
        ended_at, was_first = self._endings.pop(key)
        sequence.is_turn, self._returned[sequence] = True, None
        self._second_turns += was_first
        self._pauses.append(sequence.arrived_at - ended_at)
        usual = sorted(self._pauses)[int(len(self._pauses) * _USUAL)]
        self._usual_pause = max(usual, _LEAST_PAUSE_S)

    def _is_worth_waiting(self, tokens: int, unclaimed: int) -> bool:
        """Whether a prompt would evict chats that are about to return, on a shard that is behind.

        Computing a chat again is cheaper than a smaller batch, unless it is long and others wait.
        """
        tiers = self._cache.tiers
        return (
            self._usual_pause <= _SOON_S
            and tokens > self._step_tokens
            and self._queued_pages >= _BACKLOG * tiers[0].num_pages
            and pages_for(tokens) > unclaimed
            and any(pool.num_kept for pool in tiers)
        )

    def _is_cached(self, sequence: Sequence) -> bool:
        """Whether half of its prompt is in either tier. A prefix is evicted from its end."""
        key = sequence.key(len(sequence.token_ids) // PAGE_SIZE // 2)
        return any(key in pool for pool in self._cache.tiers)
