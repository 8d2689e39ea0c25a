"""What an administrator has made of the server, and the commands that bring a shard there."""

from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, ConfigDict

from moesaic.core.adapters import Adapter


class Value(BaseModel):
    """A value that travels as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")


PauseMode = Literal["abort", "wait", "keep"]  # what becomes of the open sequences
Tag = Literal["weights", "kv_cache", "scheduling"]  # what can sleep


class Source(Value):
    """A folder of weights."""

    folder: str
    received: bool = False  # from a trainer. `folder` is then a name in --received-weights-dir.
    digest: str = ""


class Weights(Value):
    """The weights that stand in for those that a group starts with."""

    revision: str = ""  # of the model that they update. A group of another keeps its own.
    version: str = "default"
    number: int = 0  # of updates so far
    source: Source | None = None


_OWN_WEIGHTS = Weights()


class ServerState(Value):
    """All that routes can change. Every router and shard has a copy, and the latest one wins.

    It says where to be and not how to get there, so a new group needs no history.
    """

    serial: int = 0  # grows with each change
    cache_key: str = ""  # is part of every page's key, so a new one hides all that is cached
    profiling: bool = False
    adapters: dict[str, Adapter | None] = {}  # what has become of --lora-modules, by name
    paused: PauseMode | None = None
    aborts: int = 0  # each one more ends all open sequences
    asleep: frozenset[Tag] = frozenset()
    sleep_level: int = 0  # at 2, no copy of the weights is kept
    weights: Weights = _OWN_WEIGHTS

    @property
    def holds_requests(self) -> bool:
        return bool(self.paused or self.asleep)

    @property
    def frozen(self) -> bool:
        """Whether not even the open sequences run."""
        return bool(self.asleep) or self.paused in ("abort", "keep")

    def weights_of(self, revision: str) -> Weights:
        return self.weights if self.weights.revision == revision else _OWN_WEIGHTS


class Verb(StrEnum):
    # A router holds a shard around its other commands, and no other can meanwhile.
    HOLD = "hold"
    RELEASE = "release"
    CHECK = "check"  # get ready for a state, or refuse it. Nothing changes.
    APPLY = "apply"  # take the state that was just checked
    RUN = "run"  # do a task, and answer with a report. Both are JSON, of `core.updates`.


class Command(Value):
    """Runs on all the ranks that step together, between the same two steps."""

    verb: Verb
    state: ServerState = ServerState()
    task: str = ""
