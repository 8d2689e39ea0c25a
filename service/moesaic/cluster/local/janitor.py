"""Cleans up after a supervisor that was killed: `python -m ... FOLDERS`, as Ray's parent."""

import shutil
import sys

from moesaic.cluster.local.processes import kill_descendants

if __name__ == "__main__":
    kill_descendants()
    for folder in sys.argv[1:]:
        shutil.rmtree(folder, ignore_errors=True)
