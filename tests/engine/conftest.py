import pytest

from moesaic.runner.results import PendingResult


@pytest.fixture(autouse=True)
def plan_ahead(monkeypatch):
    """Read each step's tokens only after the next is launched, on the CPU as on a GPU."""
    monkeypatch.setattr(PendingResult, "overlaps", True)
