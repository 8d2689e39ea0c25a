"""Gated DeltaNet, KDA and Mamba-2 for decode and verify rows."""

from torch import Tensor

from moesaic.kernels.delta_inputs import DeltaState, DeltaWeights
from moesaic.kernels.inputs import StepInputs
from moesaic.kernels.reference.delta_prefill import run_tokens


def delta_decode(
    out: Tensor,
    state: DeltaState,
    projected: Tensor,
    weights: DeltaWeights,
    inputs: StepInputs,
    eps: float,
    verifies: bool,
) -> None:
    """Run the step's first `len(out)` rows. Padding rows write nothing. Drafts need `verifies`.

    It applies a sequence's backlog, and leaves the step's tokens there. A back end may lag by more
    or less. A draft may save a snapshot too: if it is wrong, a later step passes that length again.
    """
    for first, drafts in enumerate(inputs.drafts[: len(out)].tolist()):
        if drafts < 0:
            continue
        assert verifies or not drafts
        rows, position = slice(first, first + 1 + drafts), int(inputs.seq_lens[first]) - 1
        own = state.at(int(inputs.states[first]))
        if position == 0:
            own.matrices.zero_()
        for entry in range(min(position - int(own.applied[0]), own.decays.shape[1])):
            own.matrices.mul_(own.decays[:, entry].view(len(own.decays), -1, 1))
            own.matrices.addcmul_(own.keys[:, entry, :, None], own.changes[:, entry, None])
        own.applied.fill_(position)
        steps = run_tokens(out[rows], own, projected[rows], position, weights, eps)
        for back, step in enumerate(steps):
            own.decays[:, back], own.keys[:, back], own.changes[:, back] = step[:3]
            row = first + back
            if inputs.seq_lens[row] == inputs.snapshot_lens[row]:
                snapshot = int(inputs.snapshot_states[row])
                state.matrices[snapshot], state.recent[snapshot] = step.matrix, own.recent
