import pytest
import torch

from moesaic.kernels.reference import step as reference
from moesaic.kernels.triton import step


@pytest.mark.parametrize("kernels", [step, reference], ids=["triton", "torch"])
@pytest.mark.parametrize(
    ("size", "table", "used"),
    [(5000, (3, 7), (2, 5)), (6, (9, 700), (9, 700)), (6, (9, 700), (4, 1)), (8, (1, 3), (0, 0))],
)
def test_unpacking_rewrites_the_fields_and_the_whole_table_and_no_more(
    device, kernels, size, table, used
):
    sent = torch.randint(1, 999, (size + used[0] * used[1],), dtype=torch.int32)
    fields, pages = sent.new_full((size + 4,), -1), sent.new_full((table[0] + 1, table[1]), -1)
    kernels.unpack_inputs(fields[:size], pages[:-1], sent, *used)
    assert fields.tolist() == [*sent[:size].tolist(), -1, -1, -1, -1]
    assert torch.equal(pages[: used[0], : used[1]].flatten(), sent[size:])
    assert pages[:-1].count_nonzero() == used[0] * used[1]
    assert (pages[-1] == -1).all()
