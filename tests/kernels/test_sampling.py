import random
from dataclasses import replace

import pytest
import torch
import transformers

from moesaic.core.sequence import SamplingParams
from moesaic.kernels.reference import sampling as reference
from moesaic.kernels.triton import sampling
from tests.support.steps import sampling_step

CPU = torch.device("cpu")


def draw(kernels, logits, params, device=CPU, scale=1.0, **history):
    inputs, state = sampling_step(params, logits.shape[1], device, **history)
    sampled = torch.full((len(params),), -7, device=device)
    kernels.sample(sampled, logits, scale, inputs, state)
    return sampled


def random_params(rng):
    def sometimes(value, otherwise):
        return value if rng.random() < 0.4 else otherwise

    return SamplingParams(
        temperature=rng.choice([0, 0.3, 1, 1, 2.5]),
        top_k=sometimes(rng.choice([1, 2, 20, 3000, 10**6]), 0),
        top_p=sometimes(rng.choice([0, 0.2, 0.6, 0.95]), 1),
        min_p=sometimes(rng.choice([0.01, 0.3, 1]), 0),
        presence_penalty=sometimes(1.5, 0),
        frequency_penalty=sometimes(-0.7, 0),
        repetition_penalty=sometimes(1.3, 1),
        logit_bias=sometimes(((3, 3.0), (4, -100.0)), ()),
        seed=rng.getrandbits(64),
    )


def test_the_triton_sampler_picks_the_references_tokens(device, dtype):
    rows, vocab = (256, 151_665) if device.type == "cuda" else (80, 9001)
    rng = random.Random(0)
    params = [random_params(rng) for _ in range(rows)]
    # Rounded as real logits are, so that ties are common. The spare columns must never win.
    logits = (4 * torch.randn(rows, vocab + 15)).bfloat16().to(dtype)
    logits[:, :8] += 11
    logits[:, vocab:] = 1000
    history = {"prompt": (0, 1, 2), "output": (2, 5, 5, 6)}
    actual, expected = (
        draw(kernels, logits[:, :vocab], params, device, 0.5, **history)
        for kernels in (sampling, reference)
    )
    assert actual.tolist() == expected.tolist()
    assert len(set(actual.tolist())) > rows // 3


def shaped_logits(shape, rows, vocab):
    logits, ids = torch.randn(rows, vocab), torch.arange(vocab)
    if shape == "plateaus":  # a few values, each in every group
        return (logits * 0.6).round()
    if shape == "one group":
        return logits + 5 * (ids // 64 == 3)
    if shape == "last tokens":
        return logits + 5 * (ids >= vocab - 30)
    if shape == "few finite":
        return torch.where(torch.rand(rows, vocab) < 12 / vocab, logits, -torch.inf)
    return logits * {"flat": 0.01, "equal": 0}[shape]


@pytest.mark.parametrize(
    "shape", ["plateaus", "one group", "last tokens", "few finite", "flat", "equal"]
)
def test_filters_are_exact_however_the_best_scores_lie(device, dtype, shape):
    vocab, seeds = (248_077, 16) if device.type == "cuda" else (5000, 1)
    filters = [(20, 0.8), (20, 1), (1, 1), (70, 0.3), (200, 0.9), (vocab - 1, 0.55), (0, 0.15)]
    params = [
        SamplingParams(temperature=0.7, top_k=top_k, top_p=top_p, seed=seed)
        for seed, (top_k, top_p) in enumerate(filters * seeds, 1000 * len(shape))
    ]
    logits = shaped_logits(shape, len(params), vocab).bfloat16().to(dtype)
    actual, expected = (draw(kernels, logits, params, device) for kernels in (sampling, reference))
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("kernels", [sampling, reference], ids=["triton", "reference"])
def test_logits_that_are_not_finite_still_give_a_real_token(device, kernels):
    logits = torch.full((3, 50), torch.nan)
    logits[1], logits[2, 9] = -torch.inf, torch.inf
    params = [SamplingParams(temperature=1e-4, top_k=5, top_p=0.5, min_p=0.1)] * 3
    sampled = draw(kernels, logits, params, device).tolist()
    assert all(0 <= token < 50 for token in sampled)
    assert sampled[2] == 9


@pytest.mark.parametrize(
    ("params", "processors"),
    [
        (SamplingParams(), []),
        (
            SamplingParams(temperature=1.6, top_k=9, top_p=0.8, repetition_penalty=1.5),
            [
                transformers.RepetitionPenaltyLogitsProcessor(1.5),
                transformers.TemperatureLogitsWarper(1.6),
                transformers.TopKLogitsWarper(9),
                transformers.TopPLogitsWarper(0.8),
            ],
        ),
        (SamplingParams(min_p=0.2), [transformers.MinPLogitsWarper(0.2)]),
    ],
    ids=["plain", "top-k-p", "min-p"],
)
def test_samples_follow_the_distribution_that_transformers_gives(params, processors):
    logits = torch.randn(1, 24, generator=torch.Generator().manual_seed(0))
    prompt, draws = logits[0].topk(3).indices.tolist(), 3000
    scores = transformers.LogitsProcessorList(processors)(torch.tensor([prompt]), logits.clone())
    expected = scores[0].softmax(0) * draws
    seeded = [replace(params, seed=seed) for seed in range(draws)]
    counts = draw(reference, logits.expand(draws, -1), seeded, prompt=prompt).bincount(minlength=24)

    possible = expected > 0
    assert not counts[~possible].any()
    chi_square = ((counts - expected) ** 2 / expected)[possible].sum()
    freedom = possible.sum() - 1
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


def test_presence_and_frequency_penalties_count_only_the_output():
    logits = torch.tensor([[5.0, 6.4, 7.1, 0.0]]).expand(3, -1)
    params = [
        SamplingParams(temperature=0, frequency_penalty=1),  # 5, 5.4, 5.1
        SamplingParams(temperature=0, presence_penalty=2),  # 5, 4.4, 5.1
        SamplingParams(temperature=0, frequency_penalty=1, presence_penalty=0.5),  # 5, 4.9, 4.6
    ]
    assert draw(reference, logits, params, prompt=(0, 0), output=(1, 2, 2)).tolist() == [1, 2, 0]


def test_noise_depends_on_seed_choice_and_position_and_not_on_the_row():
    def tokens(seeds, **where):
        params = [SamplingParams(seed=seed) for seed in seeds]
        return draw(reference, torch.zeros(len(seeds), 50_000), params, **where).tolist()

    first, other, again = tokens([7, 8, 7])
    assert first == again
    assert len({first, other, *tokens([7], choice=1), *tokens([7], output=(1,))}) == 4


@pytest.mark.parametrize("allowed", [1, 3, 2000])
def test_a_mask_comes_before_the_filters_and_only_below_its_length(device, allowed):
    rows, vocab, rng = 24, 151_665 if device.type == "cuda" else 9001, random.Random(allowed)
    params, logits = [random_params(rng) for _ in range(rows)], 4 * torch.randn(rows, vocab)
    kept = [{*rng.sample(range(vocab), allowed - 1), vocab - 1 - row} for row in range(rows)]
    inputs, state = sampling_step(params, vocab, device)
    words = torch.zeros(state.masks.shape, dtype=torch.int64, device="cpu")
    for row, ids in enumerate(kept):
        for id_ in ids:
            words[rows + row, id_ // 32] |= 1 << id_ % 32
    state.masks.copy_(words.int())
    inputs.mask_rows.copy_(rows + torch.arange(rows))
    inputs.masked_below.copy_(inputs.seq_lens + torch.arange(rows) % 2)
    actual, expected = torch.zeros(2, rows, dtype=torch.int64)
    sampling.sample(actual, logits, 1.0, inputs, state)
    reference.sample(expected, logits, 1.0, inputs, state)
    assert actual.tolist() == expected.tolist()
    assert all(int(actual[row]) in kept[row] for row in range(1, rows, 2))
    assert actual[::2].tolist() == draw(reference, logits, params, device)[::2].tolist()
