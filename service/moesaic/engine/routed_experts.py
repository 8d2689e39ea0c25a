"""Brings the routed experts of a step's tokens to the host, for the sequences that want them."""

from collections.abc import Sequence as Many

import numpy as np
import torch

from moesaic.cache.sequence import Sequence
from moesaic.core.sequence import SequenceUpdate
from moesaic.core.step import PAGE_SIZE, StepPlan
from moesaic.runner.host_copies import HostCopies, upload
from moesaic.runner.runner import Runner


class PendingExperts:
    """With each token that it is sent, a sequence gets the records up to the token before it."""

    def __init__(
        self, runner: Runner, plan: StepPlan, samplers: Many[tuple[Sequence, int, int]]
    ) -> None:
        """Make it right after the step's launch, while its pages are still its sequences'."""
        routed, decodes = runner.caches.routed, plan.num_decode_rows
        assert routed is not None
        self._decodes: dict[str, int] = {}  # by id: its first row
        self._prompts: dict[str, slice] = {}
        places, count = [np.empty(0, np.int64)], 0
        for sequence, row, _ in samplers:
            request, length = sequence.request, len(sequence.token_ids)
            if request.experts_from is None:
                continue
            if row < decodes:
                self._decodes[request.id] = row
                continue
            # One that is computed again has had all but the last.
            first = request.experts_from if length == len(request.prompt_ids) else length - 1
            pages, offsets = np.divmod(np.arange(first, length), PAGE_SIZE)
            table = runner.slots.page_tables[0, sequence.slot]
            places.append(table[pages] * np.int64(PAGE_SIZE) + offsets)
            self._prompts[request.id] = slice(count, count := count + len(pages))
        indices = torch.empty(count, dtype=torch.int64, device=runner.device)
        upload(indices, np.concatenate(places))
        self._copies = HostCopies(routed.of_step[:decodes], routed.by_token[indices])

    def add_to(self, updates: list[SequenceUpdate]) -> list[SequenceUpdate]:
        decodes, prompts = (each.numpy() for each in self._copies.wait())

        def completed(update: SequenceUpdate) -> SequenceUpdate:
            if (row := self._decodes.get(update.id)) is not None:
                records = decodes[row : row + len(update.token_ids)]
            else:
                records = prompts[self._prompts.get(update.id, slice(0))]
            return update._replace(routed_experts=records.tobytes())

        return [completed(each) if each.token_ids else each for each in updates]
