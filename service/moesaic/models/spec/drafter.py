"""A drafter with a checkpoint of its own, which reads the states of some of its target's layers."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

from moesaic.core.step import PAGE_SIZE
from moesaic.models.spec.attention import AttentionSpec
from moesaic.models.spec.part import Part

if TYPE_CHECKING:
    from moesaic.models.spec.model import ModelSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class EagleSpec:
    """EAGLE-3: one layer, which reads a token beside the state before it, and drafts the next."""

    norms_all_taps: bool = False  # as one vector, before they are fused
    norms_each_tap: bool = False
    norm_before_residual: bool = False  # the stream starts from the normed state
    norm_output: bool = False  # the next draft reads the state after the final norm


@dataclass(frozen=True, slots=True, kw_only=True)
class MarkovSpec:
    """DSpark's low-rank bias of the logits, from the token before."""

    rank: int
    kind: Literal["vanilla", "gated", "rnn"]


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockSpec:
    """DFlash and DSpark: one pass over the last token, the anchor, and mask tokens after it."""

    size: int
    mask_token: int
    first_draft: int  # the place in the block that gives it. 0 is the anchor's.
    causal_full: bool  # whether a token sees no later one, in layers of full attention
    causal_windows: bool
    anchored_windows: bool  # a window is so many tokens before the anchor, for the whole block
    markov: MarkovSpec | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class DrafterSpec:
    """A drafter. Its keys and values live in the pages of its target's first group."""

    method: Literal["eagle3", "dflash", "dspark"]
    # Its vocabulary is that of its head. With `tied_embeddings`, the head is the target's.
    model: "ModelSpec"
    design: EagleSpec | BlockSpec
    taps: tuple[int, ...]  # it reads the stream as it enters these layers, or leaves the last
    target_vocab_size: int
    drafts: int  # the most in a step
    own_embedding: bool = False  # from the checkpoint's tensors

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [each.op for each in self.model.sublayers if isinstance(each.op, AttentionSpec)]

    @property
    def tokens_a_pass(self) -> int:
        """The most tokens that it runs at once for a sequence."""
        return self.design.size if isinstance(self.design, BlockSpec) else 1

    def drafting(self, drafts: int) -> Self:
        """Return it for so many drafts, or as many as its block has. A block ends with the last."""
        if isinstance(block := self.design, EagleSpec):
            return replace(self, drafts=drafts)
        size = min(block.size, block.first_draft + drafts)
        return replace(self, design=replace(block, size=size), drafts=size - block.first_draft)

    def shard(self, part: Part) -> Self:
        return replace(self, model=self.model.shard(part))

    def page_bytes(self, itemsize: int) -> int:
        """Return what it keeps for a page: keys and values, and for EAGLE-3 the last state."""
        carried = self.model.hidden_size * itemsize * isinstance(self.design, EagleSpec)
        return PAGE_SIZE * sum(self.model.token_bytes(itemsize).values()) + carried
