"""New weights for a running server, from a folder or from a trainer.

A trainer's tensors are gathered in a folder too. So no weight changes before all have arrived and
have been checked, and a group that starts later can load the same ones.
"""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

from moesaic.core.control import ServerState, Source, Weights
from moesaic.core.errors import InvalidRequestError, MoesaicError
from moesaic.core.updates import Ask, Close, Inspect, Join, Open, Receive, Report, Trainer
from moesaic.router.control.actions import new_cache
from moesaic.router.control.plane import ControlPlane, Held

_INIT, _START = "/init_weight_transfer_engine", "/start_weight_update"
_TO_DROP = "/shutdown_weight_transfer_engine drops that update"


async def count_ranks(control: ControlPlane) -> int:
    return sum(await control.exclusively(Held.sizes))


async def join_trainer(control: ControlPlane, trainer: Trainer | None) -> None:
    """Drop any open update. Every rank joins a trainer's process group, or with None leaves it."""

    async def work(held: Held) -> None:
        await _close(held)
        if trainer is None:
            await held.run(Join(trainer=None), by_all=False)
            return
        sizes = await held.sizes()
        *firsts, size = accumulate(sizes, initial=trainer.rank_offset)
        if size != trainer.world_size:
            raise InvalidRequestError(
                "init_info.world_size",
                f"must be {size}: rank_offset, and the {sum(sizes)} of /get_world_size",
            )
        await held.run([Join(trainer=trainer, first_rank=first) for first in firsts])

    await control.exclusively(work)


async def start_update(control: ControlPlane) -> None:
    async def work(held: Held) -> None:
        _trainer_of(await held.run(Ask()))  # now, since a trainer would be stuck in its broadcast
        name = f"moesaic-weights-{secrets.token_hex(8)}"
        await _open(held, Source(folder=name, received=True))

    await control.exclusively(work)


async def receive(control: ControlPlane, task: Receive) -> None:
    """Add the tensors that a trainer broadcasts meanwhile. A failure drops the whole update."""

    async def attempt(held: Held) -> None:
        reports = await held.run(Ask())
        if (trainer := _trainer_of(reports)) is None:
            raise InvalidRequestError("request", f"needs a trainer, so call {_INIT} first")
        if task.sender >= trainer.rank_offset:
            raise InvalidRequestError("update_info.src", "must be below rank_offset")
        if not _open_update(reports).received:
            raise InvalidRequestError("update_info", "this update already has a path")
        await held.run(task)

    async def work(held: Held) -> None:
        try:
            await attempt(held)
        except MoesaicError:
            await _close(held)
            raise

    await control.exclusively(work)


async def offer_folder(control: ControlPlane, path: str, version: str | None = None) -> bool:
    """Load a folder when the open update is finished. If there is none, do it now and say so."""

    async def work(held: Held) -> bool:
        reports = await held.run(Ask(), by_all=False)
        if not any(report.open for report in reports):
            await _commit(held, Source(folder=path), version)
            return True
        if any(report.has_broadcasts for report in reports):
            raise InvalidRequestError(
                "update_info.path", f"the open update has a trainer's tensors. {_TO_DROP}"
            )
        if version is not None:
            raise InvalidRequestError(
                "weight_version",
                f"an update is open, so this belongs in /finish_weight_update. {_TO_DROP}",
            )
        await _open(held, Source(folder=path))
        return False

    return await control.exclusively(work)


async def load_folder(control: ControlPlane, path: str = "", version: str | None = None) -> None:
    """Serve a folder's weights, by default the model's own."""
    await control.exclusively(lambda held: _commit(held, Source(folder=path), version))


async def finish_update(control: ControlPlane, version: str | None) -> None:
    async def work(held: Held) -> None:
        await _commit(held, _open_update(await held.run(Ask())), version)

    await control.exclusively(work)


async def name_version(control: ControlPlane, version: str) -> None:
    async def work(held: Held) -> None:
        weights = _weights(held).model_copy(update={"version": version})
        await held.change(lambda state: state.model_copy(update={"weights": weights}))

    await control.exclusively(work)


async def _commit(held: Held, source: Source, version: str | None) -> None:
    """Serve a source's weights on every shard, or else leave all as they are."""
    old, retired = _weights(held), None
    try:
        found = {each.found for each in await held.run(Inspect(source=source), by_all=False)}
        if len(found) > 1:
            raise InvalidRequestError("request", "ranks found different files in that folder")
        number = old.number + 1
        new = Weights(
            revision=old.revision, version=version or str(number), number=number, source=found.pop()
        )

        def edit(state: ServerState) -> ServerState:
            return state.model_copy(update={"weights": new} | new_cache())

        await held.change(edit)
        retired = old.source
    finally:
        await _close(held, retired)


async def _open(held: Held, source: Source) -> None:
    await _close(held)
    await held.run(Open(source=source))


async def _close(held: Held, retired: Source | None = None) -> None:
    with suppress(MoesaicError):
        await held.run(Close(served=held.state.weights.source, retired=retired), by_all=False)


def _weights(held: Held) -> Weights:
    revision, *others = {shard.info.revision for shard in held.shards}
    if others:
        raise InvalidRequestError("request", "must wait until all groups run the same revision")
    return held.state.weights_of(revision).model_copy(update={"revision": revision})


def _trainer_of(reports: Sequence[Report]) -> Trainer | None:
    """Return the trainer, if its process group is just these ranks, and None if there is none."""
    trainer, *others = {report.trainer for report in reports}
    if others or (trainer and trainer.rank_offset + len(reports) != trainer.world_size):
        raise InvalidRequestError(
            "request", f"the server's groups have changed, so call {_INIT} again"
        )
    return trainer


def _open_update(reports: Sequence[Report]) -> Source:
    source, *others = {report.open for report in reports}
    if others or source is None:
        raise InvalidRequestError(
            "request",
            f"no update is open, or an error or a new group has ended it. Begin with {_START}",
        )
    return source
