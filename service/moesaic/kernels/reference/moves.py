"""Copies of whole pages, between a device's tensors and rows in host memory."""

from torch import Tensor

from moesaic.kernels.move_inputs import PageParts


def move_pages(device: PageParts, host: Tensor, pairs: Tensor, to_host: bool) -> None:
    """Copy each page of `pairs[0]` to or from the row of `host` that `pairs[1]` names.

    `host` is [rows, page bytes] uint8, and `pairs` is [2, pages] int64.
    """
    pages, places = pairs[0], pairs[1].to(host.device)
    columns = host.split([part.shape[1] for part in device.parts], 1)
    for part, column in zip(device.parts, columns, strict=True):
        if to_host:
            column[places] = part[pages].to(host.device)
        else:
            part[pages] = column[places].to(part.device)
