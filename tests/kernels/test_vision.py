import pytest
import torch

from moesaic.kernels.reference import vision as reference
from moesaic.kernels.triton import vision
from tests.support.steps import assert_near

HEAD_DIMS = [8, 24, 64, 72, 80]


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_rotating_patches_matches_the_reference(dtype, head_dim):
    before, angles = torch.randn(9, 3, 3, head_dim, dtype=dtype), torch.randn(9, head_dim // 2)
    actual, expected = before.clone(), before.clone()
    vision.rotate_patches(actual, angles.cos(), angles.sin())
    reference.rotate_patches(expected, angles.cos(), angles.sin())
    assert_near(actual, expected)
    assert torch.equal(actual[:, 2], before[:, 2])


@pytest.mark.parametrize("head_dim", [8, 64, 72])
def test_norming_and_rotating_patches_matches_the_reference(dtype, head_dim):
    before, angles = torch.randn(9, 3, 3, head_dim, dtype=dtype), torch.randn(9, head_dim // 2)
    actual, expected, gains = before.clone(), before.clone(), torch.randn(2, head_dim, dtype=dtype)
    vision.norm_and_rotate_patches(actual, gains, angles.cos(), angles.sin(), 0.01)
    reference.norm_and_rotate_patches(expected, gains, angles.cos(), angles.sin(), 0.01)
    assert_near(actual, expected)


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize(("lengths", "padding"), [([200], 0), ([4, 64, 150, 12], 100)])
def test_patches_attend_within_their_spans(device, dtype, head_dim, lengths, padding):
    lengths = torch.tensor(lengths) * (5 if device.type == "cuda" else 1)
    spans = torch.stack([lengths.cumsum(0) - lengths, lengths.cumsum(0)], 1)
    spans = torch.cat([spans.repeat_interleave(lengths, 0), torch.zeros(padding, 2)]).int()
    qkv = torch.randn(len(spans), 3, 2, head_dim, dtype=dtype)
    qkv[len(spans) - padding :] = torch.nan
    actual, expected = torch.full((2, len(spans), 2, head_dim), torch.nan, dtype=dtype)
    vision.span_attention(actual, qkv, spans)
    reference.span_attention(expected, qkv, spans)
    real = len(spans) - padding
    assert_near(actual[:real], expected[:real])
