"""What the checks of a library's exchanges at start have in common."""

import time
from collections.abc import Callable, Iterable, Sequence

import torch

from moesaic.core.errors import StartupError
from moesaic.graphs.cpu import CpuRecorder
from moesaic.graphs.cuda import CudaRecorder
from moesaic.graphs.recorder import Call, GraphBreak
from moesaic.parallel.topology import Topology

ROUNDS = 4  # so that each of a library's two or three buffers is used, cleared and used again


class Trial:
    """A start in stages. Each raises if it fails here, and begins once all passed the last."""

    library: str
    way_out: str  # the flag that avoids it
    time_limit_s: float  # for a launch, which waits for the other ranks

    def __init__(self, topology: Topology, device: torch.device) -> None:
        self._topology, self._device, self._stuck = topology, device, False

    def first_problem(self, stages: Iterable[Call]) -> str | None:
        """Return the same on every rank. Raise if a kernel still waits for its peers."""
        for stage in stages:
            if problem := self._topology.first_failure(f"{self.way_out}: {stage.__name__}", stage):
                problem = f"{self.library} {problem}"
                if any(self._topology.share(f"{self.way_out}: stuck", self._stuck)):
                    raise StartupError(f"{problem}, and holds the GPU. Pass {self.way_out}.")
                return problem
        return None

    def run_eagerly(self) -> None:
        self._check(self._launches(), "eagerly")

    def run_in_a_graph(self) -> None:
        def launch_all(_: GraphBreak) -> None:
            for launch in self._launches():
                launch()

        recorder = CudaRecorder() if self._device.type == "cuda" else CpuRecorder()
        self._check([recorder.capture(launch_all)], "in a graph")

    def _check(self, launches: Sequence[Call], how: str) -> None:
        wrong = False
        for number in range(ROUNDS):
            self._set_up(number)
            for launch in launches:
                finished = launch_aside(launch, self._device)
                if not self._comes_true(finished, lambda: None):
                    self._stuck = not self._comes_true(finished, self._release)
                    raise TimeoutError(f"{how}, it did not finish within {self.time_limit_s:g} s")
            wrong |= not self._is_right(number)
        if wrong:  # only now, since the other ranks need this one in every round
            raise RuntimeError(f"{how}, its results differ from NCCL's")

    def _comes_true(self, condition: Callable[[], bool], meanwhile: Call) -> bool:
        deadline = time.monotonic() + self.time_limit_s
        while not condition():
            if time.monotonic() > deadline:
                return False
            meanwhile()
            time.sleep(0.001)
        return True

    def _set_up(self, number: int) -> None:
        """Write a round's inputs to static buffers, and spoil the last round's results."""
        raise NotImplementedError

    def _launches(self) -> Sequence[Call]:
        """Return a round's parts, each of which must end before the next starts.

        A kernel's first launch loads it, which can wait for all that runs. Behind a kernel that
        waits for a lost peer, the host would then never reach its time limit.
        """
        raise NotImplementedError

    def _is_right(self, number: int) -> bool:
        raise NotImplementedError

    def _release(self) -> None:
        """Try to end a kernel that waits for a peer."""


def launch_aside(launch: Call, device: torch.device) -> Callable[[], bool]:
    """Launch on a stream that no other waits for. Return the test of whether it is done."""
    if device.type != "cuda":
        launch()
        return lambda: True
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        launch()
    return stream.query
