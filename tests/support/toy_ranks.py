"""Toy devices with host tiers, whose copies run late, page by page, and out of step."""

import random
from collections import deque
from types import SimpleNamespace

import msgpack

from moesaic.core.copies import Move, Progress
from moesaic.core.step import PAGE_SIZE
from tests.support.toy_device import ToyDevice

JUNK = "junk"


class ToyRank:
    """A rank as the leader sees it: its own `Copier`, or the link to a follower."""

    def __init__(self, seed, index, capacity, places, failure_rate):
        windows = [group.window for group in capacity.page_groups]
        self.device = ToyDevice(random.Random(seed), bool(capacity.num_states), windows)
        self.pools = [SimpleNamespace(page_bytes=1) for _ in places]
        self.rng, self.failure_rate = random.Random(f"{seed} {index}"), failure_rate
        self.speed = self.rng.choice([0.05, 0.5, 0.95])
        # Its memory may never all be ready.
        self.places = [count - self.rng.choice([0, 0, count // 2]) for count in places]
        self.ready, self.reported = [0] * len(places), None
        self.host, self.running, self.outcomes = {}, deque(), []
        self.polls = 0

    def work(self):
        """Get on with its memory and its copies, or not."""
        if self.rng.random() < 0.3:
            self.ready = [min(n + 4, most) for n, most in zip(self.ready, self.places, strict=True)]
        while self.running and self.rng.random() < self.speed:
            if (outcome := next(self.running[0])) is not None:
                self.running.popleft()
                self.outcomes.append(outcome)

    def start(self, copy):
        self.running.append(self._copy(copy))

    def progress(self):
        self.polls += 1
        outcomes, self.outcomes = self.outcomes, []
        self.reported = list(self.ready)
        return Progress(outcomes, self.ready != self.places, self.ready)

    def send(self, message):
        for copy in msgpack.unpackb(message[1:]):
            self.start(list(map(Move._make, copy)))

    def has_message(self):
        self.polls += 1
        return bool(self.outcomes) or self.reported != self.ready

    def receive(self):
        return msgpack.packb(self.progress())

    def _copy(self, copy):
        broken = False
        for pool, to_host, pages, places in copy:
            assert max(places) < self.ready[pool]
            assert len(set(pages)) == len(set(places)) == len(pages)
            for page, place in self.rng.sample(list(zip(pages, places, strict=True)), len(pages)):
                broken |= self.rng.random() < self.failure_rate
                if pool == len(self.device.windows):
                    memory, cells = self.device.states, [page]
                else:
                    memory, cells = self.device.cache, [(pool, page, n) for n in range(PAGE_SIZE)]
                if to_host:
                    self.host[pool, place] = [JUNK if broken else memory[cell] for cell in cells]
                else:
                    values = [JUNK] * len(cells) if broken else self.host[pool, place]
                    memory.update(zip(cells, values, strict=True))
                yield None
        yield not broken
