"""A rank's side of an update before it is served: its trainer, and the weights on their way."""

import shutil
from functools import partial

import torch

from moesaic.checkpoint.received import save_broadcasts
from moesaic.core.control import Source
from moesaic.core.errors import InvalidRequestError, MoesaicError
from moesaic.core.updates import TASKS, Close, Inspect, Join, Open, Receive, Report, TensorInfo
from moesaic.engine.weights import LiveWeights
from moesaic.parallel.trainer import TrainerGroup


class Updates:
    def __init__(self, weights: LiveWeights, rank: int, device: torch.device) -> None:
        """`rank` counts among those that step together."""
        self._weights, self._rank, self._device = weights, rank, device
        self._group: TrainerGroup | None = None
        self._last_sent: dict[int, tuple[TensorInfo, ...]] = {}  # by sender
        self._open: Source | None = None
        self._calls = 0  # of `_receive`, in the open update

    def do(self, task: str) -> str:
        """Take a task and return a report, both as JSON."""
        found = None
        match TASKS.validate_json(task):
            case Join() as join:
                self._join(join)
            case Open(source=source):
                self._open = source
            case Receive() as receive:
                self._receive(receive)
            case Inspect(source=source):
                found = self._weights.inspect(source)
            case Close() as close:
                self._close(close)
        trainer = self._group.trainer if self._group else None
        sent = self._calls > 0
        report = Report(trainer=trainer, open=self._open, has_broadcasts=sent, found=found)
        return report.model_dump_json()

    def _join(self, task: Join) -> None:
        self._leave()
        if task.trainer is None:
            return
        try:
            self._group = TrainerGroup(task.trainer, task.first_rank + self._rank, self._device)
        except (MoesaicError, RuntimeError) as error:
            raise InvalidRequestError("init_info", f"the trainer cannot be used: {error}") from None

    def _leave(self) -> None:
        group, self._group, self._last_sent = self._group, None, {}
        if group is not None:
            group.close()

    def _receive(self, task: Receive) -> None:
        assert self._group is not None
        assert self._open is not None
        tensors = task.tensors or self._last_sent.get(task.sender, ())
        self._last_sent[task.sender] = tensors
        self._calls += 1
        stem = self._weights.folder_of(self._open) / f"{self._calls:06}"
        receive = partial(self._group.receive, sender=task.sender)
        try:
            save_broadcasts(stem, tensors, self._group.trainer.packed_bytes, self._device, receive)
        except RuntimeError as error:
            self._leave()
            raise InvalidRequestError(
                "update_info",
                "the tensors did not arrive, so the weights stay as they are. Begin again with "
                f"/init_weight_transfer_engine. {str(error)[:500]}",
            ) from None

    def _close(self, task: Close) -> None:
        served = task.served.folder if task.served else None
        for source in (self._open, task.retired):
            if source is not None and source.received and source.folder != served:
                shutil.rmtree(self._weights.folder_of(source), ignore_errors=True)
        self._open, self._calls = None, 0
