"""Gated DeltaNet's kernels. The references stand against transformers in the engine's tests."""

import pytest
import torch

from moesaic.core.model_config import DeltaNetConfig
from moesaic.core.sequence import SamplingParams
from moesaic.core.step import (
    Admission,
    Capacity,
    DecodeRow,
    GraphMode,
    PageGrant,
    PrefillRow,
    Snapshot,
    StepPlan,
    StepShape,
)
from moesaic.kernels.delta_inputs import DeltaState, DeltaUpdates, DeltaWeights, cut_into_chunks
from moesaic.kernels.reference import delta_decode as reference_decode
from moesaic.kernels.reference import delta_prefill as reference_prefill
from moesaic.kernels.triton import delta_decode, delta_prefill
from tests.support.steps import filled_step, relative_error

STATES, EPS = 9, 1e-6


# Key heads, value heads, and their sizes: on a GPU, then in the interpreter.
SHAPES = {
    "0.8b": ((16, 16, 128, 128), (2, 2, 16, 64)),
    "35b": ((16, 32, 128, 128), (1, 2, 32, 32)),
    # Narrow values. With few and narrow keys, rounding q and k alone can pass a token's bound.
    "narrow": ((16, 32, 64, 32), (1, 1, 16, 16)),
}


@pytest.fixture(params=SHAPES)
def config(request, device):
    return DeltaNetConfig(*SHAPES[request.param][device.type == "cpu"], 4, frozenset())


def random_weights(config, dtype):
    """Some heads forget within a token, and others hardly at all."""
    conv = torch.randn(config.channels, config.conv_width, dtype=dtype) / 2
    rates = torch.linspace(-6, 2, config.value_heads)
    return DeltaWeights(conv, rates, torch.randn_like(rates), torch.randn(config.value_dim))


def random_state(config, dtype, drafts):
    """State 1 starts a sequence, so nothing may be read from it."""
    state = DeltaState(
        torch.randn(STATES, config.value_heads, config.key_dim, config.value_dim),
        torch.randn(STATES, config.ring_size(drafts), config.channels, dtype=dtype),
    )
    for part in state:
        part[1] = torch.nan
    return state


def step_of(plan, tokens, device, lengths=None):
    """Slot n has state n + 1."""
    slots = sorted(set(plan.slots))
    admissions = tuple(Admission(n, SamplingParams(), 0, [0], [], n + 1) for n in slots)
    grants = tuple(PageGrant(n, 0, [0] * 1024) for n in slots)
    plan = StepPlan(plan.decodes, plan.prefills, admissions, grants, plan.snapshots, plan.drafts)
    mode = GraphMode.PIECEWISE if plan.prefills else GraphMode.DECODE
    capacity = Capacity(24, tokens, 16384, 1, STATES, plan.drafts)
    return filled_step(plan, StepShape(mode, tokens), device, capacity, lengths=lengths)


def assert_near(actual, expected, dtype):
    """In 16 bits, a chunk's products round their inputs several times over."""
    assert relative_error(actual, expected) < (2e-5 if dtype == torch.float32 else 1.5e-2)


def assert_same_states(actual, expected, before, lengths, dtype):
    """`lengths` has each state that may change, and the position that it must then stand at."""
    for index in range(STATES):
        if index not in lengths:
            untouched = [[part[index] for part in each] for each in (actual, before)]
            torch.testing.assert_close(*untouched, rtol=0, atol=0, equal_nan=True)
            continue
        assert_near(actual.matrices[index], expected.matrices[index], dtype)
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


@pytest.mark.parametrize("drafts", [0, 1, 4])
def test_verifying_commits_exactly_the_accepted_tokens(config, device, dtype, drafts):
    """Sequence n accepts n drafts. The expected states come from prefilling only those tokens."""
    starts, span = {0: 0, 1: 2, 2: 47, 3: 100, 4: 15 - drafts}, 1 + drafts
    accepted = [min(slot, drafts) for slot in starts]
    snapshots = (Snapshot(2, 48, 7), Snapshot(4, 16, 0))
    plan = StepPlan(tuple(map(DecodeRow, starts)), snapshots=snapshots, drafts=drafts)
    rows = plan.num_rows + 2
    inputs, *_ = step_of(plan, rows, device, starts)
    inputs.accepted[: plan.num_rows : span] = torch.tensor(accepted)
    weights, before = random_weights(config, dtype), random_state(config, dtype, drafts)
    projected = torch.randn(rows, config.projected_size, dtype=dtype)
    projected[-2:] = torch.nan

    expected, scratch = copies(before)
    answers = torch.full((rows, config.value_heads, config.value_dim), 7.0, dtype=dtype)
    for slot, start in starts.items():
        for state, count in ((expected, 1 + accepted[slot]), (scratch, span)):
            due = tuple(each for each in snapshots if each.slot == slot)
            row = StepPlan(prefills=(PrefillRow(slot, start, range(count), True),), snapshots=due)
            chunks, own = cut_into_chunks(step_of(row, 8, device)[1], device), slot * span
            reference_prefill.delta_prefill(
                answers[own:], state, projected[own:], weights, chunks, EPS
            )
    lengths = {slot + 1: start + 1 + accepted[slot] for slot, start in starts.items()}

    for kernels, state in zip((delta_decode, reference_decode), copies(before), strict=True):
        heads, keys = config.value_heads, (config.key_heads, config.key_dim)
        shapes = ((heads,), keys, (heads, config.value_dim))
        updates = DeltaUpdates(*(torch.full((2, rows, *shape), torch.nan) for shape in shapes))
        out, own = torch.full_like(answers, 7.0), DeltaUpdates(*(part[1] for part in updates))
        kernels.delta_decode(out, state, own, projected, weights, inputs, EPS)
        layers = torch.stack([torch.zeros_like(state.matrices), state.matrices])
        kernels.delta_commit(layers, updates, inputs)
        assert_near(out, answers, dtype)
        state = state._replace(matrices=layers[1])
        assert_same_states(state, expected, before, lengths | {7: 48, 0: 16}, dtype)
