import pytest
import torch

from tests.support.engines import run_all, tiny_engine
from tests.support.vision import (
    TEXT_ONLY,
    picture,
    request_for,
    save_vision_checkpoint,
    transformers_forward,
    transformers_inputs,
)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    model = save_vision_checkpoint("qwen2_5_vl", folder := tmp_path_factory.mktemp("model"))
    return folder, model, tiny_engine(folder, enforce_eager=True)


@pytest.mark.parametrize("size", [(20, 30), (40, 3), (3, 40)], ids=str)
def test_a_side_is_never_taken_for_the_channels(loaded, size):
    (folder, model, engine), chat = loaded, [[picture(*size), "?"]]
    [result] = run_all(engine, [request_for(folder, chat, max_tokens=2, sampling=TEXT_ONLY)])
    inputs = transformers_inputs(folder, chat)
    expected = transformers_forward(model, inputs, result.token_ids).logits[0]
    actual = torch.stack(result.logits)
    torch.testing.assert_close(actual, expected[:, : actual.shape[1]], atol=1e-3, rtol=0)
