"""Runs a local server from start to end: checks, progress, signals and cleaning up."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from moesaic.checkpoint.drafter import locate_target
from moesaic.checkpoint.hub import locate_model
from moesaic.checkpoint.revision import of_drafter
from moesaic.cluster.events import PATH_VARIABLE, Event, EventReader
from moesaic.cluster.local.environment import own_folder, ray_environment, received_weights_folder
from moesaic.cluster.local.ports import hold_public_ports, resolve_host
from moesaic.cluster.local.processes import Waker, adopt_orphans, kill_descendants
from moesaic.cluster.preflight import check_model
from moesaic.cluster.timing import drain_s, stop_s
from moesaic.cluster.tls import named_tls_file, write_tls_file
from moesaic.core.errors import MoesaicError, StartupError
from moesaic.core.settings import TLS_VARIABLE, Settings
from moesaic.router.api.keys import ApiKeys
from moesaic.text.chat_template import given_template

logger = logging.getLogger(__name__)

_POLL_S = 0.05
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve_locally(settings: Settings, on_ready: Callable[[Settings, Path], None]) -> None:
    """Serve until a signal comes. Raise StartupError if the server cannot start."""
    if sys.platform != "linux":
        raise StartupError("Moesaic serves on Linux only.")
    settled = {
        "host": resolve_host(settings.host),
        "chat_template": given_template(settings),
        "ssl_certfile": settings.ssl_certfile or named_tls_file(),
    }
    settings = settings.model_copy(update=settled)
    ApiKeys()  # refuses a malformed variable now, and not after Ray has started
    with hold_public_ports(settings), suppress(_StoppedError):
        _Supervisor(settings, on_ready).run()


class _StoppedError(Exception):
    """A signal came before the server was ready, so there is nothing to drain."""


class _Supervisor:
    def __init__(self, settings: Settings, on_ready: Callable[[Settings, Path], None]) -> None:
        self._settings = settings
        self._on_ready = on_ready
        self._ready = False
        self._signals = 0
        self._waker: Waker | None = None

    def run(self) -> None:
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._count_signal)
        logger.info("Fetching the config and tokenizer of %s", self._settings.model)
        self._settings, model_folder = locate_target(self._settings, self._locate)
        check_model(self._settings, model_folder)
        adopt_orphans()
        with (
            own_folder() as folder,
            received_weights_folder(self._settings, folder) as received,
            ray_environment(self._settings, folder) as environment,
        ):
            try:
                self._serve(folder, received, model_folder, environment)
            finally:
                kill_descendants()

    def _serve(
        self, folder: Path, received: Path, model_folder: Path, environment: dict[str, str]
    ) -> None:
        tls_file = write_tls_file(self._settings, folder)
        tls = {TLS_VARIABLE: str(tls_file)} if tls_file else {}
        logger.info("Starting Ray, with its logs in %s until the server stops", folder)
        # The actors get the folder, so that none of them asks the hub again.
        names = {"model": str(model_folder), "served_model_name": self._settings.model_names}
        names["received_weights_dir"] = str(received)
        if drafter := of_drafter(self._settings):
            names["speculative_model"] = str(self._locate(drafter, with_weights=False))
        settings = self._settings.model_copy(update=names)
        driver = _Driver(folder, received, settings, environment | tls)
        if self._settings.load_format != "dummy":
            for each in filter(None, (drafter, self._settings)):
                self._locate(each, with_weights=True, meanwhile=lambda: self._watch(driver))
        driver.tell("deploy")
        while not self._signals:
            self._watch(driver)
        if self._ready:
            self._drain(driver)

    def _watch(self, driver: "_Driver") -> None:
        if not self._relay(driver):
            raise MoesaicError(f"Ray stopped unexpectedly.\n{driver.last_output()}")

    def _drain(self, driver: "_Driver") -> None:
        logger.info(
            "Stopping. Open requests have %g s to finish; another Ctrl-C ends them.",
            drain_s(self._settings, local=True),
        )
        driver.tell("stop")
        roles = len(self._settings.roles)  # which drain in turn
        deadline = time.monotonic() + roles * stop_s(self._settings, local=True)
        while self._signals == 1 and time.monotonic() < deadline and self._relay(driver):
            pass

    def _relay(self, driver: "_Driver") -> bool:
        """Act on what the server has said lately. False means that the driver has ended."""
        time.sleep(_POLL_S)
        if self._waker is not None:
            self._waker.look()
        running = driver.is_running()  # asked first, so that its last words are read
        for event, text in driver.events.read():
            if event is Event.READY:
                self._ready, self._waker = True, Waker()
                with suppress(OSError):
                    self._on_ready(self._settings, driver.model_folder)
            elif event is Event.FAILED and not self._ready:
                raise StartupError(text)
            elif event is Event.FAILED:
                logger.error("%s", text)
            else:
                with suppress(OSError):  # a full disk, or a reader that has left
                    print(text, file=sys.stderr, flush=True)  # its actor has formatted it
        return running

    def _locate(
        self,
        settings: Settings,
        *,
        with_weights: bool,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Path:
        """Download on a thread, as the hub's client cannot be interrupted in mid-file."""
        outcome: list[Path | Exception] = []

        def download() -> None:
            try:
                outcome.append(locate_model(settings, with_weights=with_weights))
            except Exception as error:
                outcome.append(error)

        thread = threading.Thread(target=download, daemon=True)
        thread.start()
        while thread.is_alive():
            if self._signals:
                raise _StoppedError
            meanwhile()
            thread.join(_POLL_S)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def _count_signal(self, *_: object) -> None:
        self._signals += 1


class _Driver:
    def __init__(
        self, folder: Path, received: Path, settings: Settings, environment: dict[str, str]
    ) -> None:
        self.model_folder = Path(settings.model)
        self.events = EventReader(folder / "events")
        self._output = folder / "driver.log"
        module = [sys.executable, "-P", "-m", "moesaic.cluster.local.driver"]
        with self._output.open("wb") as output:
            self._process = subprocess.Popen(
                [*module, folder, received, settings.model_dump_json()],
                env=environment | {PATH_VARIABLE: str(folder / "events")},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # or Ctrl-C would reach all of Ray, and nothing could drain
            )

    def tell(self, stage: str) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # its events say why it ended
            os.write(self._process.stdin.fileno(), f"{stage}\n".encode())

    def is_running(self) -> bool:
        return self._process.poll() is None

    def last_output(self) -> str:
        return "\n".join(self._output.read_text(errors="replace").splitlines()[-10:])
