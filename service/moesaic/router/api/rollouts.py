"""The routes of an RL loop: pausing, sleeping and new weights."""

import base64
import binascii
import secrets
from pathlib import PurePosixPath
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, model_validator

from moesaic.core.control import PauseMode, Tag
from moesaic.core.updates import Receive, TensorInfo, Trainer
from moesaic.router.api.action import Action, Fields
from moesaic.router.api.adapter import Json
from moesaic.router.api.models import FieldError, Lack
from moesaic.router.control import actions, updates
from moesaic.router.router import Router


def _absolute(path: str) -> str:
    if not PurePosixPath(path).is_absolute() or "\0" in path:
        raise ValueError("must be an absolute path, as the ranks see it")
    return path


def _unique_id(text: str) -> str:
    try:
        size = len(base64.b64decode(text, validate=True))
    except binascii.Error:
        size = 0
    if size != 128:
        raise ValueError("must be 128 bytes in base64")
    return text


Folder = Annotated[str, Field(max_length=4096), AfterValidator(_absolute)]
Tags = Annotated[list[Tag], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]
# A trainer may send its step as a number.
Version = Annotated[
    str,
    Field(min_length=1, max_length=256),
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
]


class Pause(Fields):
    """Hold new requests. The open ones are aborted, waited for, or kept."""

    mode: PauseMode = "abort"
    clear_cache: bool = True
    wait_for_inflight_requests: bool = False


async def _pause(router: Router, fields: Pause) -> Json:
    mode: PauseMode = "wait" if fields.wait_for_inflight_requests else fields.mode
    await actions.pause(router.control, mode, clear_cache=fields.clear_cache and mode != "keep")
    return {"status": "paused"}


class Resume(Fields):
    """End a pause."""


async def _resume(router: Router, _: Resume) -> Json:
    await actions.resume(router.control)
    return {"status": "resumed"}


class IsPaused(Fields):
    """Say whether the server is paused."""


async def _is_paused(router: Router, _: IsPaused) -> Json:
    return {"is_paused": bool(router.control.state.paused)}


class AbortRequests(Fields):
    """End all open requests, with what they have so far."""

    lacking: ClassVar = {"request_ids": Lack("close a request's connection to end only it", [])}


async def _abort_requests(router: Router, _: AbortRequests) -> Json:
    await actions.abort_requests(router.control)
    return {"status": "aborted"}


class Sleep(Fields):
    """Free the GPUs' memory. Level 1 keeps the weights on the host, 2 does not, 0 frees nothing."""

    level: int = Field(default=1, ge=0, le=2)
    mode: PauseMode = "abort"


async def _sleep(router: Router, fields: Sleep) -> Json:
    await actions.sleep(router.control, fields.level, fields.mode)
    return {}


class WakeUp(Fields):
    """Take back some of that memory, or all."""

    tags: Tags = Field(default=[])


async def _wake_up(router: Router, fields: WakeUp) -> Json:
    await actions.wake_up(router.control, fields.tags)
    return {}


class IsSleeping(Fields):
    """Say whether any part of the server sleeps."""


async def _is_sleeping(router: Router, _: IsSleeping) -> Json:
    return {"is_sleeping": bool(router.control.state.asleep)}


class GetWorldSize(Fields):
    """Count the ranks of all groups, or without `include_dp` those of one shard."""

    include_dp: bool = True


async def _get_world_size(router: Router, fields: GetWorldSize) -> Json:
    if not fields.include_dp:
        return {"world_size": router.settings.layout.tp}
    return {"world_size": await updates.count_ranks(router.control)}


class InitInfo(Fields):
    master_address: str | None = Field(default=None, min_length=1, max_length=256)
    master_port: int | None = Field(default=None, ge=1, le=65535)
    nccl_unique_id_b64: Annotated[str, AfterValidator(_unique_id)] | None = None
    rank_offset: int = Field(default=1, ge=1)
    world_size: int | None = None
    packed: bool = False
    packed_buffer_size_bytes: int = Field(default=2**30, ge=1)
    timeout: float = Field(default=120, gt=0, le=1800)

    hints = frozenset({"packed_num_buffers"})
    lacking: ClassVar = {"packed_alignment": Lack("pack tensors without gaps", 1)}

    def trainer(self) -> Trainer | None:
        """Return None if it is empty, as for weights from a folder."""
        if not self.model_fields_set:
            return None
        host, port = self.master_address, self.master_port
        return Trainer(
            id=secrets.token_hex(8),
            address=(host, port) if host and port else None,
            unique_id=self.nccl_unique_id_b64,
            rank_offset=self.rank_offset,
            world_size=self.world_size or 0,
            packed_bytes=self.packed_buffer_size_bytes if self.packed else None,
            timeout_s=self.timeout,
        )

    @model_validator(mode="after")
    def _one_way_to_meet(self) -> Self:
        by_store = bool(self.master_address and self.master_port)
        if self.model_fields_set and by_store == bool(self.nccl_unique_id_b64):
            raise ValueError("needs either master_address and master_port, or nccl_unique_id_b64")
        return self


class InitWeightTransferEngine(Fields):
    """Make every rank join a trainer's process group."""

    init_info: InitInfo


async def _init(router: Router, fields: InitWeightTransferEngine) -> Json:
    await updates.join_trainer(router.control, fields.init_info.trainer())
    return {"message": "Weight transfer initialized"}


class ShutdownWeightTransferEngine(Fields):
    """Make them leave it."""


async def _shutdown(router: Router, _: ShutdownWeightTransferEngine) -> Json:
    await updates.join_trainer(router.control, None)
    return {"message": "Weight transfer shut down"}


class StartWeightUpdate(Fields):
    """Begin an update. Nothing changes until it is finished."""

    hints = frozenset({"is_checkpoint_format"})


async def _start(router: Router, _: StartWeightUpdate) -> Json:
    await updates.start_update(router.control)
    return {"message": "Weight update started"}


class UpdateInfo(Fields):
    path: Folder | None = None
    tensors: list[str] = Field(default=[], alias="names")
    dtype_names: list[str] = Field(default=[])
    shapes: list[list[NonNegativeInt]] = Field(default=[])
    src: NonNegativeInt = 0

    lacking: ClassVar = {
        "is_checkpoint_format": Lack("send the tensors as a checkpoint has them", True),
        "packed": Lack("set it in init_info", False),
    }

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in ("dtype_names", "shapes"):
            if len(getattr(self, name)) != len(self.tensors):
                raise FieldError(name, "must have an entry for each of names")
        if len(set(self.tensors)) < len(self.tensors):
            raise FieldError("names", "has a name twice")
        if self.path and self.tensors:
            raise FieldError("path", "cannot be combined with names")
        return self


class UpdateWeights(Fields):
    """Add a trainer's broadcasts or a folder to the open update. Without one, load a folder now."""

    update_info: UpdateInfo
    weight_version: Version | None = None

    @model_validator(mode="after")
    def _version_needs_a_path(self) -> Self:
        if self.weight_version and not self.update_info.path:
            raise FieldError("weight_version", "belongs in /finish_weight_update")
        return self


async def _update(router: Router, fields: UpdateWeights) -> Json:
    info = fields.update_info
    if info.path is None:
        columns = zip(info.tensors, info.dtype_names, info.shapes, strict=True)
        tensors = [TensorInfo(name=n, dtype=dtype, shape=(*shape,)) for n, dtype, shape in columns]
        await updates.receive(router.control, Receive(tensors=(*tensors,), sender=info.src))
    elif await updates.offer_folder(router.control, info.path, fields.weight_version):
        return {"message": "Weights updated"} | _version(router)
    return {"message": "Weights taken, to be served after /finish_weight_update"}


class FinishWeightUpdate(Fields):
    """Check the open update, and serve it."""

    weight_version: Version | None = None


async def _finish(router: Router, fields: FinishWeightUpdate) -> Json:
    await updates.finish_update(router.control, fields.weight_version)
    return {"message": "Weight update finished"} | _version(router)


class ReloadArguments(Fields):
    weights_path: Folder | None = None

    lacking: ClassVar = {
        "is_checkpoint_format": Lack("save the tensors as a checkpoint has them", True)
    }


class CollectiveRpc(Fields):
    """Load a folder, by default the model's own. No other method can be called."""

    method: Literal["reload_weights"]
    kwargs: ReloadArguments = ReloadArguments()

    hints = frozenset({"timeout"})
    lacking: ClassVar = {"args": Lack("use kwargs", [])}


async def _collective_rpc(router: Router, fields: CollectiveRpc) -> Json:
    await updates.load_folder(router.control, fields.kwargs.weights_path or "")
    return _version(router)


class UpdateWeightVersion(Fields):
    """Give the weights another name."""

    new_version: Version


async def _update_version(router: Router, fields: UpdateWeightVersion) -> Json:
    await updates.name_version(router.control, fields.new_version)
    return {"success": True, "new_version": fields.new_version}


class WeightInfo(Fields):
    """Name the weights' version."""


async def _weight_info(router: Router, _: WeightInfo) -> Json:
    return _version(router)


def _version(router: Router) -> Json:
    return {"weight_version": router.control.weights.version}


ACTIONS = (
    Action("/pause", "Pause", Pause, _pause),
    Action("/resume", "Resume", Resume, _resume),
    Action("/is_paused", "IsPaused", IsPaused, _is_paused, "GET"),
    Action("/abort_requests", "AbortRequests", AbortRequests, _abort_requests),
    Action("/sleep", "Sleep", Sleep, _sleep),
    Action("/wake_up", "WakeUp", WakeUp, _wake_up),
    Action("/is_sleeping", "IsSleeping", IsSleeping, _is_sleeping, "GET"),
    Action("/get_world_size", "GetWorldSize", GetWorldSize, _get_world_size, "GET"),
    Action(
        "/init_weight_transfer_engine", "InitWeightTransferEngine", InitWeightTransferEngine, _init
    ),
    Action(
        "/shutdown_weight_transfer_engine",
        "ShutdownWeightTransferEngine",
        ShutdownWeightTransferEngine,
        _shutdown,
    ),
    Action("/start_weight_update", "StartWeightUpdate", StartWeightUpdate, _start),
    Action("/update_weights", "UpdateWeights", UpdateWeights, _update),
    Action("/finish_weight_update", "FinishWeightUpdate", FinishWeightUpdate, _finish),
    Action("/collective_rpc", "CollectiveRpc", CollectiveRpc, _collective_rpc),
    Action("/update_weight_version", "UpdateWeightVersion", UpdateWeightVersion, _update_version),
    Action("/weight_info", "WeightInfo", WeightInfo, _weight_info, "GET"),
)
