"""The residual streams' kernels, against transformers' hyper-connections."""

import pytest
import torch
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

from moesaic.kernels.reference import streams as reference
from moesaic.kernels.stream_inputs import Mixer
from moesaic.kernels.triton import streams as fused
from moesaic.models.spec import StreamsSpec
from tests.support.steps import assert_near

# Large enough that a misplaced epsilon, or one iteration more, would show.
SPEC, EPS = StreamsSpec(eps=0.03, sinkhorn_iterations=3), 0.1


@pytest.mark.parametrize("kernels", [fused, reference], ids=["triton", "reference"])
@pytest.mark.parametrize("many", [False, True], ids=["few", "many"])
@pytest.mark.parametrize("weighed", [False, True], ids=["mean", "head"])
@torch.no_grad()
def test_two_sublayers_and_a_head(device, dtype, monkeypatch, kernels, many, weighed):
    tokens, width = (37, 4096) if device.type == "cuda" else (3, 136)
    monkeypatch.setattr(fused, "_FEW_TOKENS", 0 if many else tokens)
    config = DeepseekV4Config(hidden_size=width, hc_eps=0.03, hc_sinkhorn_iters=3, rms_norm_eps=EPS)
    layers = [v4.DeepseekV4HyperConnection(config) for _ in range(2)]
    head = v4.DeepseekV4HyperHead(config)
    for weight in (weight for module in (*layers, head) for weight in module.parameters()):
        weight.normal_(0, width**-0.5 if weight.ndim == 2 else 1)
    x, *updates = torch.randn(3, tokens, width, dtype=dtype)
    gain, out = torch.randn(width, dtype=dtype), torch.full_like(x, torch.nan)
    streams, shares = x.new_full((tokens, 4, width), torch.nan), torch.empty(tokens, 5, 4)

    def check(before, update, module, expected_input):
        mixer = module and Mixer(*module.parameters())
        kernels.mix_streams(out, streams, shares, before, update, mixer, gain, SPEC, EPS)
        assert_near(out, torch.nn.functional.rms_norm(expected_input, (width,), gain.float(), EPS))

    before, last = x[:, None].expand_as(streams), None
    expected = before.float().contiguous()
    for layer, update in zip(layers, updates, strict=True):
        post, comb, read = (each[0] for each in layer(expected[None]))
        check(before, last, layer, read)
        expected = (post[..., None] * update[:, None] + comb.mT @ expected).to(dtype).float()
        before, last = streams, update
    read = head(expected[None])[0] if weighed else expected.mean(1)
    check(streams, last, head if weighed else None, read)
    assert_near(streams, expected)
