import json
import sys

import pytest

from tests.support.tools import ROOT, run


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_ten_thousand_mixed_requests_and_an_overload_leave_nothing_behind():
    printed = run(sys.executable, "-m", "scripts.soak", cwd=ROOT).splitlines()[-1]
    print(printed)
    assert sum(json.loads(printed)["outcomes"].values()) == 10_000
