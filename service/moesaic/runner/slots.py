"""What a rank knows about the sequence in each slot."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray

from moesaic.core.sequence import Image
from moesaic.core.step import Capacity, SlotSetup, StepPlan, pages_for
from moesaic.kernels.inputs import SlotState, mask_words
from moesaic.runner.host_copies import upload
from moesaic.runner.patches import position_shift

_GREEDY_BELOW = 1e-5
NO_LOGPROBS = -1

# Named as the buffers that they fill.
_ROW = np.dtype(
    [(name, np.int64) for name in ("states", "position_shift")]
    + [(name, np.int64) for name in ("noise_key", "top_k", "penalized", "biased")]
    + [(name, np.int64) for name in ("mask_rows", "masked_below")]
    + [(name, np.float32) for name in ("temperature", "top_p", "min_p")]
    + [(f"{kind}_penalty", np.float32) for kind in ("presence", "frequency", "repetition")]
)


class Slots:
    """Each slot's settings and page tables, kept up to date so that a plan carries only changes."""

    def __init__(
        self, capacity: Capacity, real_tokens: int, device: torch.device, *, mrope: bool = False
    ) -> None:
        """With `mrope`, the model places an image's tokens by row and column."""
        count, span = capacity.max_sequences, 1 + capacity.max_drafts
        self.rows = np.zeros(count, _ROW)
        self.logprobs = np.full(count, NO_LOGPROBS)
        groups = len(capacity.page_groups)
        self.page_tables = np.zeros((groups, count, pages_for(capacity.max_model_len)), np.int32)
        self.page_counts = np.zeros((groups, count), np.int64)
        self.mrope_images: list[Sequence[Image]] = [()] * count
        self.whole_images: list[Sequence[Image]] = [()] * count  # whose tokens see all of them
        self._mrope, self._seen_whole = mrope, capacity.longest_block > 1
        self.state = SlotState(
            lengths=torch.zeros(count, dtype=torch.int64, device=device),
            next_tokens=torch.zeros((count, span), dtype=torch.int64, device=device),
            occurrences=torch.empty((count, real_tokens), dtype=torch.int32, device=device),
            biases=torch.empty((count, real_tokens), dtype=torch.float32, device=device),
            masks=torch.empty(
                (count + capacity.max_rows, mask_words(real_tokens)),
                dtype=torch.int32,
                device=device,
            ),
        )

    def follow(self, plan: StepPlan) -> None:
        for setup in plan.setups:
            self._set_up(setup)
        for slot, first, pages, group in plan.grants:
            self.page_counts[group, slot] = end = first + len(pages)
            self.page_tables[group, slot, first:end] = pages

    def _set_up(self, setup: SlotSetup) -> None:
        slot, params = setup.slot, setup.sampling
        for table, counts in zip(self.page_tables, self.page_counts, strict=True):
            table[slot, : counts[slot]] = 0
        self.logprobs[slot] = NO_LOGPROBS if params.logprobs is None else params.logprobs
        self.mrope_images[slot] = setup.images if self._mrope else ()
        self.whole_images[slot] = setup.images if self._seen_whole else ()
        self.rows[slot] = (
            setup.state,
            position_shift(self.mrope_images[slot]),
            _noise_key(params.seed, setup.choice),
            params.top_k,
            params.has_penalties,
            bool(params.logit_bias),
            slot,
            np.iinfo(np.int64).max if setup.fixed_mask else setup.min_length,
            params.temperature if params.temperature >= _GREEDY_BELOW else 0,
            params.top_p,
            params.min_p,
            params.presence_penalty,
            params.frequency_penalty,
            params.repetition_penalty,
        )
        # Ids from here up exist in the model and not in the tokenizer, and are never sampled.
        size = self.state.biases.shape[1]
        if params.has_penalties:
            occurrences = 2 * np.bincount(np.array(setup.output_ids, np.int64), minlength=size)
            prompt = np.array(setup.prompt_ids, np.int64)
            occurrences[prompt[prompt < size]] |= 1
            upload(self.state.occurrences[slot], occurrences.astype(np.int32))
        if params.logit_bias:
            biases = np.zeros(size, np.float32)
            for token_id, bias in params.logit_bias:
                if token_id < size:
                    biases[token_id] = bias
            upload(self.state.biases[slot], biases)
        if setup.fixed_mask:
            upload(self.state.masks[slot], np.frombuffer(setup.fixed_mask, np.int32).copy())
        elif setup.min_length:
            mask = np.full(mask_words(size), -1, np.int32)
            upload(self.state.masks[slot], without(mask, setup.held_back))


def only(token_ids: Iterable[int], vocab_size: int) -> NDArray[np.int32]:
    """Return the mask that allows these tokens."""
    ids, bits = np.fromiter(token_ids, np.int64), np.zeros(32 * mask_words(vocab_size), bool)
    bits[ids[ids < vocab_size]] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def without(mask: NDArray[np.int32], token_ids: Iterable[int]) -> NDArray[np.int32]:
    """Return a copy of the mask that does not allow these tokens."""
    words = mask.view(np.uint32).copy()
    for token_id in token_ids:
        if token_id < 32 * len(words):
            words[token_id >> 5] &= ~np.uint32(1 << (token_id & 31))
    return words.view(np.int32)


def _noise_key(seed: int, choice: int) -> int:
    digest = blake2b(f"{seed % 2**64} {choice}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
