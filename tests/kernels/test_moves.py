import pytest
import torch

from moesaic.kernels.inputs import FP8
from moesaic.kernels.move_inputs import PageParts
from moesaic.kernels.reference import moves as reference
from moesaic.kernels.triton import moves


def random_pages(size, dtype):
    return torch.randint(256, (9, size * dtype.itemsize), dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("kernels", [moves, reference])
@pytest.mark.parametrize("sizes", [(8192, 1040, 16), (2051, 7, 1)], ids=["aligned", "odd"])
def test_pages_go_to_the_host_and_come_back_in_other_pages(device, kernels, sizes):
    tensors = list(map(random_pages, sizes, (torch.bfloat16, FP8, torch.int32)))
    parts = PageParts.of(tensors)
    before = torch.cat([each.view(torch.uint8) for each in tensors], 1).cpu()
    pinned = device.type == "cuda"
    host = torch.zeros((7, parts.page_bytes), dtype=torch.uint8, device="cpu", pin_memory=pinned)

    kernels.move_pages(parts, host, torch.tensor([[8, 0, 3], [1, 6, 2]]), True)
    kernels.move_pages(parts, host, torch.tensor([[1, 7], [2, 1]]), False)

    after = torch.cat([each.view(torch.uint8) for each in tensors], 1).cpu()
    assert torch.equal(after, before[[0, 3, 2, 3, 4, 5, 6, 8, 8]])
    assert torch.equal(host[[1, 6, 2]], before[[8, 0, 3]])
    assert not host[[0, 3, 4, 5]].any()
