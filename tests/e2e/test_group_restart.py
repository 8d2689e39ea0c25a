import signal

import pytest

from tests.support.lifecycle import SHORT, assert_nothing_is_left
from tests.support.ranks import layout_flags
from tests.support.served_models import QUICK_FLAGS
from tests.support.server import serve


@pytest.mark.slow
def test_an_interrupted_group_leaves_nothing_and_starts_again_at_once(tiny_checkpoint):
    flags = (*QUICK_FLAGS, *layout_flags("tp2"))
    with serve(tiny_checkpoint, *flags) as first:
        expected = first.post("/v1/completions", SHORT)["choices"]
        assert len(first.processes_named("ray::Rank")) == 2
        first.signal(signal.SIGINT)
        assert first.wait() == 0
        assert_nothing_is_left(first)
    with serve(tiny_checkpoint, *flags, ports=(first.port, first.grpc_port)) as second:
        assert second.post("/v1/completions", SHORT)["choices"] == expected
