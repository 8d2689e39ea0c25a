"""The tasks that get new weights ready on the ranks. None of them changes what is served."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from moesaic.core.control import Source, Value


class Trainer(Value):
    """How to reach a trainer's process group: by its store, or by NCCL's unique id."""

    id: str
    address: tuple[str, int] | None
    unique_id: str | None  # in base64
    rank_offset: int  # the trainer's own ranks, which come first
    world_size: int
    packed_bytes: int | None  # if tensors travel packed, a broadcast ends once it is larger
    timeout_s: float


class TensorInfo(Value):
    name: str
    dtype: str  # torch's name
    shape: tuple[int, ...]


class Ask(Value):
    kind: Literal["ask"] = "ask"


class Join(Value):
    """Join a trainer's group, in place of any earlier one."""

    kind: Literal["join"] = "join"
    trainer: Trainer | None
    first_rank: int = 0  # there, of the ranks that step together


class Open(Value):
    """Begin an update."""

    kind: Literal["open"] = "open"
    source: Source


class Receive(Value):
    """Add a trainer's broadcasts to the open update."""

    kind: Literal["receive"] = "receive"
    tensors: tuple[TensorInfo, ...]  # if none, the last ones that this sender sent
    sender: int = 0


class Inspect(Value):
    """Report a folder's digest. An empty name is the model's own."""

    kind: Literal["inspect"] = "inspect"
    source: Source


class Close(Value):
    """End the open update, and remove the received weights that are no longer needed."""

    kind: Literal["close"] = "close"
    served: Source | None
    retired: Source | None = None


Task = Ask | Join | Open | Receive | Inspect | Close
TASKS: TypeAdapter[Task] = TypeAdapter(Annotated[Task, Field(discriminator="kind")])


class Report(Value):
    """What a rank answers to any task."""

    trainer: Trainer | None
    open: Source | None
    has_broadcasts: bool  # in the open update
    found: Source | None = None  # by `Inspect`
