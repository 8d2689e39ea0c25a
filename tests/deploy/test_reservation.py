import json
import os
import sys
import tempfile

from moesaic.cluster.local.environment import _isolation
from tests.support.tools import ROOT, run


def test_a_reservation_made_before_any_worker_is_cut_again_for_smaller_pods():
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would count them
    with tempfile.TemporaryDirectory(prefix="m-", dir="/tmp") as folder:
        env |= _isolation() | {"RAY_TMPDIR": folder, "RAY_enable_worker_prestart": "0"}
        said = run(sys.executable, ROOT / "tests/support/growing_cluster.py", env=env)
    bundles, groups_left, still_requested = json.loads(said.splitlines()[-1])
    assert (bundles, groups_left) == ([4, 4], 1)
    assert "own" in str(still_requested)
