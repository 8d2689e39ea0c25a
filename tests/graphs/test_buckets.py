import pytest

from moesaic.core.step import Capacity, Demand, GraphMode, PageGroup, StepShape
from moesaic.graphs.buckets import Buckets

DEFAULT = Buckets.covering(Capacity(256, 8192, 4096, (PageGroup(1000),)))


@pytest.mark.parametrize(
    ("mode", "largest"), [(GraphMode.DECODE, 256), (GraphMode.PIECEWISE, 2048)]
)
def test_padding_above_32_tokens_is_at_most_a_quarter(mode, largest):
    for tokens in range(1, largest + 1):
        shape = DEFAULT.shape_for(tokens, decode_only=mode is GraphMode.DECODE)
        assert shape.mode is mode
        assert tokens <= shape.num_tokens <= max(32, 1.25 * tokens)


def test_steps_past_the_largest_bucket():
    assert DEFAULT.shape_for(257, decode_only=True) == StepShape(GraphMode.PIECEWISE, 320)
    assert DEFAULT.shape_for(2049, decode_only=False) == StepShape(GraphMode.EAGER, 2049)


def test_drafts_and_shared_prefixes_take_the_same_dozen_graphs_of_the_model():
    buckets = Buckets.covering(Capacity(256, 8192, 4096, (PageGroup(1000),), max_drafts=15))
    assert (buckets.decode, buckets.piecewise) == (DEFAULT.decode, DEFAULT.piecewise)
    captured = {shape.graph_key for shape in buckets.shapes}
    assert captured == {shape.graph_key for shape in DEFAULT.shapes}
    assert len(captured) == len(DEFAULT.decode) + len(DEFAULT.piecewise) + 12
    for rows in range(2, 257):
        sharing = DEFAULT.fit([Demand(rows, False, 0, 0, shares=True), Demand(1, False, 0, 0)])
        assert sharing.graph_key == buckets.fit([Demand(rows, False, 1, 1)]).graph_key
    for rows in range(2, 2049):
        shape = buckets.fit([Demand(rows, False, 15, min(rows // 2, 256))])
        assert shape.graph_key in captured
        assert shape.draft_shape.mode is GraphMode.DECODE
        assert rows <= shape.num_tokens <= max(16, 1.5 * rows)


def test_no_bucket_outgrows_the_buffers_and_the_largest_comes_first():
    buckets = Buckets.covering(Capacity(5, 21, 4096, (PageGroup(1000),)))
    assert buckets == Buckets(decode=(1, 2, 4, 5), piecewise=(8, 16, 21), verify=(2, 4, 5))
    assert [shape.num_tokens for shape in buckets.shapes] == [21, 16, 8, 5, 5, 4, 4, 2, 2, 1]
