"""What an administrator has made of the server, and the commands that bring a shard there."""

from enum import StrEnum

from pydantic import BaseModel, ConfigDict


class Value(BaseModel):
    """A value that travels as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class ServerState(Value):
    """All that routes can change. Every router and shard has a copy, and the latest one wins.

    It says where to be and not how to get there, so a new group needs no history.
    """

    serial: int = 0  # grows with each change
    cache_key: str = ""  # is part of every page's key, so a new one hides all that is cached
    profiling: bool = False


class Verb(StrEnum):
    # A router holds a shard around its other commands, and no other can meanwhile.
    HOLD = "hold"
    RELEASE = "release"
    CHECK = "check"  # get ready for a state, or refuse it. Nothing changes.
    APPLY = "apply"  # take the state that was just checked


class Command(Value):
    """Runs on all the ranks that step together, between the same two steps."""

    verb: Verb
    state: ServerState = ServerState()
