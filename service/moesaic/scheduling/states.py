"""A hybrid model's recurrent states: one for each running sequence, and the rest as snapshots."""

from collections import OrderedDict


class StatePool:
    """A snapshot is named by the key of the page that it ends, and stays until it is needed."""

    def __init__(self, num_states: int) -> None:
        self.num_states = num_states
        self._blank = list(reversed(range(num_states)))
        # Each has the least recently used first.
        self._of_prompts: OrderedDict[bytes, int] = OrderedDict()
        self._of_outputs: OrderedDict[bytes, int] = OrderedDict()
        self._outgrown: OrderedDict[bytes, int] = OrderedDict()
        self._shelves = (self._of_prompts, self._of_outputs, self._outgrown)

    @property
    def num_snapshots(self) -> int:
        return sum(map(len, self._shelves))

    @property
    def num_free(self) -> int:
        return len(self._blank) + self.num_snapshots

    def __contains__(self, key: bytes) -> bool:
        return any(key in shelf for shelf in self._shelves)

    def use(self, key: bytes) -> int:
        """Return a snapshot's state. A prompt has now asked for it, so it counts as a prompt's."""
        self._of_prompts[key] = state = next(s.pop(key) for s in self._shelves if key in s)
        return state

    def allocate(self) -> int:
        if self._blank:
            return self._blank.pop()
        # Outputs make far more snapshots, and must not drive out those of system prompts.
        shelf = self._outgrown or max(self._of_outputs, self._of_prompts, key=len)
        return shelf.popitem(last=False)[1]

    def release(self, state: int) -> None:
        self._blank.append(state)

    def publish(self, state: int, key: bytes, *, of_output: bool) -> None:
        if key in self:
            self.release(state)
        else:
            (self._of_outputs if of_output else self._of_prompts)[key] = state

    def outgrow(self, key: bytes) -> None:
        """Mark an output's snapshot as the first to go, since a later one follows it."""
        if key in self._of_outputs:
            self._outgrown[key] = self._of_outputs.pop(key)
