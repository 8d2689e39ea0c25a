import os

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this on import, and transformers can import Triton.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_type(request):
    return request.param
