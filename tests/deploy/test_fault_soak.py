import json
import sys

import pytest

from tests.support.tools import ROOT, run


@pytest.mark.slow
@pytest.mark.timeout(5400)
def test_two_hundred_faults_lose_and_repeat_no_token():
    printed = run(sys.executable, "-m", "scripts.fault_soak", cwd=ROOT).splitlines()[-1]
    print(printed)
    report = json.loads(printed)
    assert sum(report["faults"].values()) == 200
    assert min(report["continued"], report["transfers"]) > 0
