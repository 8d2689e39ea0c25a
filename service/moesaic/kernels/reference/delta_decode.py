"""Gated DeltaNet for decode and verify rows."""

from torch import Tensor

from moesaic.kernels.delta_inputs import DeltaState, DeltaUpdates, DeltaWeights
from moesaic.kernels.inputs import StepInputs
from moesaic.kernels.reference.delta_prefill import run_tokens


def delta_decode(
    out: Tensor,
    state: DeltaState,
    updates: DeltaUpdates,
    projected: Tensor,
    weights: DeltaWeights,
    inputs: StepInputs,
    eps: float,
) -> None:
    """Run the step's first `len(out)` rows. Padding rows write nothing.

    A decode row updates its matrices. Verify rows leave them alone, and note their `updates`.
    A draft may save a snapshot too: if it is wrong, a later step passes that length again.
    """
    for first, drafts in enumerate(inputs.drafts[: len(out)].tolist()):
        if drafts < 0:
            continue
        rows, position = slice(first, first + 1 + drafts), int(inputs.seq_lens[first]) - 1
        own = DeltaState(*(part[int(inputs.states[first])] for part in state))
        steps = run_tokens(out[rows], own, projected[rows], position, weights, eps)
        for row, (decay, key, change, matrix) in enumerate(steps, first):
            if drafts:
                updates.decays[row], updates.keys[row], updates.changes[row] = decay, key, change
            else:
                own.matrices.copy_(matrix)
            if inputs.seq_lens[row] == inputs.snapshot_lens[row]:
                snapshot = int(inputs.snapshot_states[row])
                state.matrices[snapshot], state.recent[snapshot] = matrix, own.recent


def delta_commit(matrices: Tensor, updates: DeltaUpdates, inputs: StepInputs) -> None:
    """In all layers, apply the updates of each verify row and of its accepted drafts."""
    group = matrices.shape[2] // updates.keys.shape[2]
    for first, drafts in enumerate(inputs.drafts.tolist()):
        if drafts <= 0:
            continue
        own = matrices[:, int(inputs.states[first])]
        if inputs.seq_lens[first] == 1:
            own.zero_()
        for row in range(first, first + 1 + int(inputs.accepted[first])):
            keys = updates.keys[:, row].repeat_interleave(group, 1)
            own.mul_(updates.decays[:, row, :, None, None])
            own.addcmul_(keys[..., None], updates.changes[:, row, :, None])
