"""Gated DeltaNet, KDA and Mamba-2. The engine's tests hold the references to transformers."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from moesaic.core.sequence import SamplingParams
from moesaic.core.step import (
    Capacity,
    DecodeRow,
    GraphMode,
    PageGrant,
    PageGroup,
    PrefillRow,
    SlotSetup,
    Snapshot,
    StepPlan,
    StepShape,
)
from moesaic.kernels.delta_inputs import DeltaState, DeltaWeights, cut_into_chunks, new_state
from moesaic.kernels.reference import delta_decode as reference_decode
from moesaic.kernels.reference import delta_prefill as reference_prefill
from moesaic.kernels.reference import grouped_norm as reference_norm
from moesaic.kernels.triton import delta_decode, delta_prefill, grouped_norm, tiles
from moesaic.models.spec import DeltaNetSpec, KdaSpec, Mamba2Spec
from tests.support.steps import filled_step, relative_error

STATES, SNAPSHOTS, EPS = 9, (0, 6, 7, 8), 1e-6


# Key heads, value heads, and their sizes: on a GPU, then in the interpreter.
SHAPES = {
    "0.8b": ((16, 16, 128, 128), (2, 2, 16, 64)),
    "35b": ((16, 32, 128, 128), (1, 2, 32, 32)),
    # Narrow values. With few and narrow keys, rounding q and k alone can pass a token's bound.
    "narrow": ((16, 32, 64, 32), (1, 1, 16, 16)),
    "kda": ((64, 64, 128, 128), (2, 2, 32, 32)),
    "kda narrow": ((8, 8, 32, 32), None),
    "mamba nano": ((8, 64, 128, 64), None),
    "mamba 4b": ((8, 96, 128, 80), (1, 2, 16, 24)),
    "mamba 47b at tp8": ((1, 32, 256, 64), None),
}


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.slow] * ("kda" in name)) for name in SHAPES]
)
def config(request, device):
    names = ("key_heads", "value_heads", "key_dim", "value_dim")
    if (shape := SHAPES[request.param][device.type == "cpu"]) is None:
        pytest.skip("only a GPU's code differs at this shape")
    sizes = dict(zip(names, shape, strict=True))
    if "mamba" in request.param:
        return Mamba2Spec(**sizes, conv_width=4, conv_bias=True)
    if "kda" in request.param:
        return KdaSpec(**sizes, conv_width=4, floor=-5.0)
    return DeltaNetSpec(**sizes, conv_width=4)


def random_weights(config, dtype):
    """Some heads forget within a token, and others hardly at all."""
    conv = torch.randn(config.channels, config.conv_width, dtype=dtype) / 2
    # After transformers has loaded a model, linspace may ignore the default device.
    rates = torch.linspace(-6, 2, config.value_heads, device=conv.device)
    if isinstance(config, Mamba2Spec):
        bias, skip = torch.randn(config.channels, dtype=dtype), torch.randn_like(rates)
        return DeltaWeights(conv, rates, torch.randn_like(rates), None, bias, skip)
    if isinstance(config, KdaSpec):  # of each head, some channels
        bias, norm = 4 * torch.randn(config.value_size) - 3, torch.randn(config.value_dim)
        return DeltaWeights(conv, rates / 8, bias, norm, floor=config.floor)
    return DeltaWeights(conv, rates, torch.randn_like(rates), torch.randn(config.value_dim))


def random_state(config, dtype, drafts):
    """State 1 starts a sequence, so nothing may be read from it. None has a backlog."""
    state = new_state(config, drafts, (STATES,), torch.empty(0, dtype=dtype))
    for part in (state.matrices, state.recent):
        part.normal_()[1] = torch.nan
    for part in (state.decays, state.keys, state.changes):
        part.fill_(torch.nan)
    state.applied.fill_(999)
    return state


def step_of(plan, tokens, device, lengths=None):
    """Slot n has state n + 1."""
    slots = sorted(set(plan.slots))
    setups = tuple(SlotSetup(n, SamplingParams(), 0, [0], [], n + 1) for n in slots)
    grants = tuple(PageGrant(n, 0, [0] * 1024) for n in slots)
    plan = replace(plan, setups=setups, grants=grants)
    mode = GraphMode.PIECEWISE if plan.prefills else GraphMode.DECODE
    capacity = Capacity(24, tokens, 16384, (PageGroup(1),), STATES, plan.drafts)
    return filled_step(plan, StepShape(mode, tokens), device, capacity, lengths=lengths)


def assert_near(actual, expected, dtype):
    """In 16 bits, a chunk's products round their inputs several times over."""
    assert relative_error(actual, expected) < (2e-5 if dtype == torch.float32 else 1.5e-2)


def caught_up(state, index, length):
    """Return the matrices of a sequence that stands at `length`."""
    [applied] = state.applied[index].unique().tolist()
    matrix = state.matrices[index]
    for entry in range(length - applied):
        decay, key, change = (part[index, :, entry] for part in state[3:])
        matrix = decay.view(len(matrix), -1, 1) * matrix + torch.einsum("hk,hv->hkv", key, change)
    return matrix


def assert_same_states(actual, expected, before, lengths, dtype):
    """`lengths` has each state that may change, and the position that it must then stand at."""
    for index in range(STATES):
        if index not in lengths:
            untouched = [[part[index] for part in each] for each in (actual, before)]
            torch.testing.assert_close(*untouched, rtol=0, atol=0, equal_nan=True)
            continue
        matrix = actual.matrices[index]
        if index not in SNAPSHOTS:
            matrix = caught_up(actual, index, lengths[index])
        assert_near(matrix, expected.matrices[index], dtype)
        ring = actual.recent.shape[1]
        needed = [at % ring for at in range(max(lengths[index] - 3, 0), lengths[index])]
        assert torch.equal(actual.recent[index, needed], expected.recent[index, needed])


def copies(state):
    return [DeltaState(*(part.clone() for part in state)) for _ in range(2)]


@pytest.mark.parametrize("fresh", [1, 2, 64, 131, "long"])
@pytest.mark.parametrize("alike", [False, True], ids=["random", "repeated"])
def test_packed_prefills_match_the_reference(config, device, dtype, fresh, alike):
    """A token that repeats makes a chunk's system as ill-conditioned as it gets."""
    fresh = fresh if fresh != "long" else 8192 if device.type == "cuda" else 200
    plan = StepPlan(
        decodes=(DecodeRow(4),),
        prefills=(
            PrefillRow(0, 0, range(fresh), True),
            PrefillRow(1, 47, range(84), False),
            PrefillRow(2, 2, range(1), True),
        ),
        snapshots=(Snapshot(1, 48, 7), Snapshot(1, 128, 0)),
    )
    tokens = plan.num_tokens + 3
    chunks = cut_into_chunks(step_of(plan, tokens, device)[1], device)
    weights, before = random_weights(config, dtype), random_state(config, dtype, 0)
    projected = torch.randn(tokens, config.projected_size, dtype=dtype)
    if alike:
        projected = projected[:1] + projected / 20
    projected[0] = projected[-3:] = torch.nan
    outs = torch.full((2, tokens, config.value_heads, config.value_dim), 7.0, dtype=dtype)
    states = copies(before)
    for kernels, out, state in zip((delta_prefill, reference_prefill), outs, states, strict=True):
        kernels.delta_prefill(out, state, projected, weights, chunks, EPS)

    for actual, expected in zip(*(out.split([1, fresh, 84, 1, 3]) for out in outs), strict=True):
        assert_near(actual, expected, dtype)
    assert_same_states(*states, before, {1: fresh, 2: 131, 3: 3, 7: 48, 0: 128}, dtype)


def test_the_steepest_decays_do_not_overflow(device, dtype):
    """A third of the channels fade all they may, a third hardly, and a third do each in turn."""
    sizes = {"key_heads": 1, "value_heads": 1, "key_dim": 128, "value_dim": 128, "conv_width": 4}
    config, tokens = KdaSpec(**sizes, floor=-KdaSpec.STEEPEST), 100
    plan = StepPlan(prefills=(PrefillRow(1, 5, range(tokens), True),))
    chunks = cut_into_chunks(step_of(plan, tokens, device)[1], device)
    for kind in (dtype, torch.float16):
        weights = random_weights(config, kind)._replace(log_decay_rate=torch.zeros(1))
        weights.decay_bias.zero_()
        projected = torch.randn(tokens, config.projected_size, dtype=kind)
        paces = projected[:, config.channels + 128 :][:, :128]
        paces[:, :43], paces[:, 43:86], paces[:, 86:] = 30, -9, 30 * paces[:, 86:].sign()
        outs = torch.empty((2, tokens, 1, 128), dtype=kind)
        states = copies(before := random_state(config, kind, 0))
        for kernels, *own in zip((delta_prefill, reference_prefill), outs, states, strict=True):
            kernels.delta_prefill(*own, projected, weights, chunks, EPS)
        assert_near(*outs, kind)
        assert_same_states(*states, before, {2: 5 + tokens}, kind)


@pytest.mark.usefixtures("as_on_hopper")
def test_many_prompts_match_the_reference_in_wide_16_bit_tiles(config, device, dtype, monkeypatch):
    if device.type == "cpu":
        dtype = torch.float16
        monkeypatch.setattr(tiles, "processors", lambda _: 1)
    lengths = [130, 1, 64, 70, 3, 5, 2, 9]
    rows = tuple(PrefillRow(slot, 0, range(n), True) for slot, n in enumerate(lengths))
    chunks = cut_into_chunks(step_of(StepPlan(prefills=rows), sum(lengths), device)[1], device)
    weights, before = random_weights(config, dtype), random_state(config, dtype, 0)
    projected = torch.randn(sum(lengths), config.projected_size, dtype=dtype)
    projected[:130] = projected[:1] + projected[:130] / 20
    outs = torch.empty((2, sum(lengths), config.value_heads, config.value_dim), dtype=dtype)
    columns, *_ = tiles.choose_walk_tiling(len(rows) * config.value_heads, config.key_dim, outs[0])
    assert columns >= min(config.value_dim, 64)
    states = copies(before)
    for kernels, out, state in zip((delta_prefill, reference_prefill), outs, states, strict=True):
        kernels.delta_prefill(out, state, projected, weights, chunks, EPS)

    for actual, expected in zip(*(out.split(lengths) for out in outs), strict=True):
        assert_near(actual, expected, dtype)
    assert_same_states(*states, before, dict(enumerate(lengths, 1)), dtype)


@pytest.mark.parametrize(("groups", "width"), [(8, 512), (3, 960), (1, 24)])
def test_the_grouped_norm_matches_the_reference(device, dtype, groups, width):
    """The groups differ in scale, and the gate lies within wider rows."""
    gains = torch.randn(groups, width, dtype=dtype)
    x = (torch.randn(5, groups, width) * 3 ** torch.arange(groups)[:, None]).flatten(1).to(dtype)
    gate = torch.randn(5, groups * width + 40, dtype=dtype)[:, 32:-8]
    actual, expected = torch.empty_like(x), torch.empty_like(x)
    grouped_norm.gate_and_norm(actual, x, gate, gains, EPS)
    reference_norm.gate_and_norm(expected, x, gate, gains, EPS)
    torch.testing.assert_close(actual, expected)


def prefill_of(slot, start, count, snapshots, device):
    due = tuple(each for each in snapshots if each.slot == slot)
    plan = StepPlan(prefills=(PrefillRow(slot, start, range(count), True),), snapshots=due)
    return cut_into_chunks(step_of(plan, 8, device)[1], device)


@pytest.mark.parametrize(
    ("drafts", "crowded"),
    [((0,) * 8, {0, 1, 2, 3, 4, 5, 7}), ((1, 0, 0, 1, 0), {0, 1, 2}), ((6, 0, 5, 1), {1})],
    ids=["plain", "few drafts", "long drafts"],
)
def test_steps_keep_exactly_the_accepted_tokens(
    config, device, dtype, drafts, crowded, monkeypatch
):
    """Sequence n accepts n drafts, and the last all. Expected states come from prefilling them.

    The crowded steps run as if the card were full. They fill each backlog, and go on from there.
    """
    starts = {0: 0, 1: 2, 2: 47, 3: 100, 4: 15 - drafts[0]}
    weights, before = random_weights(config, dtype), random_state(config, dtype, max(drafts))
    for slot in (1, 2, 3, 4):
        before.applied[slot + 1] = starts[slot]
    expected, saved = copies(before)[0], {}
    states = dict(zip((delta_decode, reference_decode), copies(before), strict=True))
    for step, count in enumerate(drafts):
        monkeypatch.setattr(delta_decode, "streams_matrices", Mock(return_value=step in crowded))
        snapshots = {
            0: (Snapshot(2, 48, 7), Snapshot(4, 16, 0)),
            2: (Snapshot(3, starts[3] + 1, 8),),
            4: (Snapshot(1, starts[1] + 1, 6),),
        }.get(step, ())
        saved |= {each.state: each.length for each in snapshots}
        plan = StepPlan(decodes=tuple(map(DecodeRow, starts)), snapshots=snapshots, drafts=count)
        rows = plan.num_rows + 2
        inputs, *_ = step_of(plan, rows, device, starts)
        projected = torch.randn(rows, config.projected_size, dtype=dtype)
        projected[-2:] = torch.nan

        answers = torch.full((rows, config.value_heads, config.value_dim), 7.0, dtype=dtype)
        for slot, start in starts.items():
            own, kept = slot * (1 + count), 1 + (count if slot == 4 else min(slot, count))
            for state, tokens in ((copies(expected)[0], 1 + count), (expected, kept)):
                chunks = prefill_of(slot, start, tokens, snapshots, device)
                reference_prefill.delta_prefill(
                    answers[own:], state, projected[own:], weights, chunks, EPS
                )
            starts[slot] += kept
        lengths = {slot + 1: length for slot, length in starts.items()}

        for kernels, state in states.items():
            out = torch.full_like(answers, 7.0)
            kernels.delta_decode(out, state, projected, weights, inputs, EPS, count > 0)
            assert_near(out, answers, dtype)
            assert_same_states(state, expected, before, lengths | saved, dtype)


def test_so_do_those_of_a_narrow_kda(device, dtype, monkeypatch):
    """The interpreter takes too long over all its cases for every run."""
    config = KdaSpec(key_heads=1, value_heads=1, key_dim=32, value_dim=32, conv_width=4, floor=-5.0)
    test_steps_keep_exactly_the_accepted_tokens(
        config, device, dtype, (1, 0, 0, 1, 0), {1, 2, 4}, monkeypatch
    )
