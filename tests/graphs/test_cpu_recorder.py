import pytest
import torch

from moesaic.graphs.cpu import CaptureError, CpuRecorder
from moesaic.kernels import ops
from moesaic.models.spec import SWIGLU


def test_a_replay_reads_tensors_by_address_and_freezes_python():
    x, out, python = torch.ones(2, 4), torch.zeros(2, 2), {"scale": 2.0, "runs": 0}

    def run(_graph_break):
        python["runs"] += 1
        ops.activate(out, torch.cat((x * python["scale"]).chunk(2, dim=1), dim=1), SWIGLU)

    replay = CpuRecorder().capture(run)
    assert not out.any(), "a kernel ran during capture"
    python["scale"] = 100.0
    for value in (3.0, -1.0):
        x.fill_(value)
        replay()
        doubled = torch.full((2, 2), 2 * value)
        torch.testing.assert_close(out, torch.nn.functional.silu(doubled) * doubled)
    assert python["runs"] == 1


def test_the_call_at_a_break_runs_in_its_place_in_every_replay():
    x, scratch, out, live = torch.ones(3), torch.zeros(3), torch.zeros(3), {}

    def run(graph_break):
        doubled = x * 2
        scratch.copy_(doubled)
        graph_break(lambda: scratch[: live["rows"]].neg_())
        out.copy_(scratch + doubled)

    replay = CpuRecorder().capture(run)
    for live["rows"], expected in ((1, [0, 4, 4]), (2, [0, 0, 4])):
        replay()
        assert out.tolist() == expected


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: bool(x.any()),
        lambda x: int(x[0]),
        lambda x: range(x[0]),
        lambda x: x[x > 0],
        lambda x: x[: x[1]],
        lambda x: x[x[0]],
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 0),
        lambda x: torch.repeat_interleave(x),
        lambda x: torch.zeros(x[1]),
        lambda x: torch.equal(x, x),
    ],
)
def test_reading_a_value_during_capture_raises(read):
    x = torch.arange(4)
    with pytest.raises(CaptureError, match="reads a tensor's values"):
        CpuRecorder().capture(lambda _: read(x))
