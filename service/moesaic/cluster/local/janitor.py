"""Cleans up after a supervisor that was killed: `python -m ... FOLDER`, as Ray's parent."""

import shutil
import sys

from moesaic.cluster.local.processes import kill_descendants

if __name__ == "__main__":
    kill_descendants()
    shutil.rmtree(sys.argv[1], ignore_errors=True)
