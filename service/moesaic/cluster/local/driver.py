"""The process that starts Ray and deploys the application: `python -m ... FOLDER SETTINGS`.

The supervisor writes a line to its input for each stage: first "deploy", then "stop".
"""

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from moesaic.cluster import events
from moesaic.cluster.local.processes import adopt_orphans
from moesaic.cluster.monitor import Monitor, prepare_log
from moesaic.cluster.ray_internals import start_private_ray
from moesaic.core.settings import Settings

# Ray starts a worker for each CPU that it is told of. These are for Serve's controller and
# its two proxies; routers, groups and ranks add theirs. It is no limit on the cores they use.
_SERVE_WORKERS = 3
_OBJECT_STORE_BYTES = 80 * 2**20  # the least that Ray accepts; nothing is put there
_PRELOADED = ["moesaic.cluster.proxy", "moesaic.cluster.local.serve_patches"]


def main(folder: Path, received: Path, settings: Settings) -> None:
    """Both folders are the supervisor's temporary ones."""
    adopt_orphans()
    folders, downloaded, stop = (folder, received), threading.Event(), threading.Event()
    threading.Thread(target=_obey, args=(folders, downloaded, stop), daemon=True).start()
    with events.reporting_failure():
        routers = settings.routers + (settings.routers > 1)  # several share an actor for metrics
        groups = sum(own.groups * (1 + own.layout.size) for own in settings.roles)
        _start_ray(folder, _SERVE_WORKERS + routers + groups)
        ray_processes = {each: each.name() for each in psutil.Process().children()}
        # Imported only now, while Ray's workers are busy with their own imports.
        from moesaic.cluster.local import application

        application.deploy(settings, downloaded)
        prepare_log(settings)
        Monitor(application.NAME).start(until=stop)
    events.send(events.Event.READY)
    while not stop.wait(1):
        for process, name in ray_processes.items():
            if not _is_alive(process):
                sys.exit(f"Ray's {name} has died.")
    application.drain(settings)


def _obey(folders: tuple[Path, ...], *stages: threading.Event) -> None:
    for stage in stages:
        if sys.stdin.readline():
            stage.set()
    sys.stdin.read()
    # The input ends only if the supervisor was killed, and so cannot clean up.
    # The janitor takes this process's place, since Ray's threads would end it when Ray dies.
    os.execl(sys.executable, sys.executable, "-P", "-m", "moesaic.cluster.local.janitor", *folders)


def _start_ray(folder: Path, workers: int) -> None:
    start_private_ray(
        folder,
        system_config={
            # This also has the workers import Serve together, not each when its turn comes.
            "preload_python_modules": _PRELOADED,
            "enable_metrics_collection": False,
            # Ray would kill the rank when other programs fill the machine's memory.
            "memory_monitor_refresh_ms": 0,
        },
        num_cpus=workers,
        object_store_memory=_OBJECT_STORE_BYTES,
        log_to_driver=False,
    )


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Settings.model_validate_json(sys.argv[3]))
    os._exit(0)  # the supervisor ends Ray, and is quicker about it than Ray's exit handlers
