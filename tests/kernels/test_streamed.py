"""The interpreter does not run Gluon, so only the plans are tested on a CPU."""

import random

import pytest
import torch

from moesaic.kernels.reference import fp8 as reference
from moesaic.kernels.reference.activation import activated
from moesaic.kernels.triton import dense, few_tiles, fp8, splits, streamed, tiles
from moesaic.models.spec import GEGLU, RELU2, SWIGLU
from tests.kernels.test_fp8 import exact_tokens, random_matrix
from tests.support.steps import assert_near


@pytest.mark.parametrize("processors", [1, 114, 132])
def test_no_plan_has_more_programs_than_processors_or_leaves_most_idle(monkeypatch, processors):
    monkeypatch.setattr(tiles, "processors", lambda _: processors)
    rng = random.Random(0)
    for _ in range(300):
        count, blocks = int(2 ** rng.uniform(0, 12)), int(2 ** rng.uniform(0, 9))
        tiling = rng.choice(few_tiles._STREAMS)
        steps, run = few_tiles.choose_run.__wrapped__(count, blocks, tiling, None)
        programs = -(-count * steps // run)
        assert blocks <= steps * tiling.blocks < blocks + (run + 1) * tiling.blocks
        assert programs <= processors
        if count * blocks * tiling.rows * 128 >= 32 << 20:
            assert programs >= processors // 3


@pytest.mark.gpu
@pytest.mark.parametrize("device_type", ["cuda"])
@pytest.mark.parametrize(
    ("group", "tokens", "activation", "biased"),
    [
        (None, 5, None, True),
        (None, 32, SWIGLU, False),
        (128, 16, SWIGLU, False),
        (128, 150, None, False),
        (8, 61, GEGLU, True),
        (1, 17, RELU2, True),
    ],
)
def test_every_way_to_share_out_the_steps_gives_the_product(
    device, dtype, monkeypatch, group, tokens, activation, biased
):
    """No size divides a tile. Each plan gives the same bits again, and clears its counters."""
    if not tiles.is_hopper(device):
        pytest.skip("only Hopper runs this kernel")
    height, depth = 1040, 2896
    weight = random_matrix(height, depth, group=group or 128)
    floats, linear = reference.from_fp8(weight), fp8.fp8_linear
    if group is None:
        weight = floats.to(dtype)
        floats, linear = weight.float(), dense._multiply_few
    x, bias = exact_tokens(tokens, depth, dtype), torch.randn(height, dtype=dtype)
    expected = x.float() @ floats.T + bias * biased
    expected = activated(expected, activation) if activation else expected
    plans = [lambda steps: (steps, 2 * steps), lambda steps: (steps, 5), lambda _: (28, 2)]
    for plan in plans:
        calls = []

        def choose_run(count, blocks, tiling, device, plan=plan, calls=calls):
            calls.append(count)
            return plan(-(-blocks // tiling.blocks))

        monkeypatch.setattr(streamed, "choose_run", choose_run)
        rooms = torch.zeros(2, tokens + 1, expected.shape[1] + 8, dtype=dtype)
        for room in rooms:
            linear(room[:-1, :-8], x, weight, bias if biased else None, activation)
        assert len(calls) == 2
        assert_near(rooms[0, :-1, :-8], expected)
        assert torch.equal(*rooms)
        assert not rooms[:, -1].any()
        assert not rooms[..., -8:].any()
        assert not splits.arrivals(x.device).any()
