"""A whole model: a flat list of sublayers, and what stands around them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.quantization import Quantization
from moesaic.core.vision_config import VisionConfig
from moesaic.models.spec.attention import AttentionSpec, CacheScales
from moesaic.models.spec.compressed import CompressedSpec
from moesaic.models.spec.drafter import DrafterSpec
from moesaic.models.spec.feed_forward import MlpSpec, MoeSpec
from moesaic.models.spec.groups import check_groups
from moesaic.models.spec.latent import LatentSpec
from moesaic.models.spec.layer_input import LayerInputSpec
from moesaic.models.spec.op import HeadSplit, PageSpec, StateSpec, Usage
from moesaic.models.spec.part import Part
from moesaic.models.spec.pooling import PoolingSpec
from moesaic.models.spec.recurrent import DeltaNetSpec, KdaSpec, Mamba2Spec
from moesaic.models.spec.rope import RopeSpec
from moesaic.models.spec.streams import STREAMS, StreamsSpec

Op = (
    AttentionSpec
    | LatentSpec
    | CompressedSpec
    | DeltaNetSpec
    | KdaSpec
    | Mamba2Spec
    | MlpSpec
    | MoeSpec
    | LayerInputSpec
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Beside:
    """Experts that read the same stream as the sublayer before them, and not its sum with that."""

    router_gains: str  # the tensor of a pre-norm that is the router's own
    joint_norm: str  # of the sum of both results, after their own post-norms


@dataclass(frozen=True, slots=True, kw_only=True)
class Sublayer:
    """An operation and its norms: `x += post_norm(op(pre_norm(x)))`. Names are a checkpoint's."""

    layer: int
    op: Op
    pre_norm: str | None = None  # the norm's name, if there is one
    post_norm: str | None = None
    names: tuple[str, ...] = ()  # of the operation, if not its `MODULE`. transformers' is first.
    mixer: str | None = None  # of the model's `streams`. A stack's sublayers all have one, or none.
    # These two need a post-norm.
    stream_scale: str | None = None  # a learnt scalar, which then multiplies `x`
    beside: Beside | None = None

    def shard(self, part: Part) -> Self:
        return replace(self, op=self.op.shard(part))


def pre_norm_layer(
    layer: int, attention: Op, feed_forward: Op, feed_forward_names: tuple[str, ...] = ()
) -> tuple[Sublayer, Sublayer]:
    """Return the usual layer, with Llama's names for its norms."""
    norm = "post_attention_layernorm"
    return (
        Sublayer(layer=layer, op=attention, pre_norm="input_layernorm"),
        Sublayer(layer=layer, op=feed_forward, pre_norm=norm, names=feed_forward_names),
    )


def with_mixers(layer: tuple[Sublayer, Sublayer]) -> tuple[Sublayer, Sublayer]:
    """Return the usual layer, on several residual streams."""
    return replace(layer[0], mixer="attn_hc"), replace(layer[1], mixer="ffn_hc")


def first_after_caches(sublayers: Sequence[Sublayer]) -> int:
    """Return the index from which on none reads a cache, so that only sampled tokens need them."""
    return max(index for index, each in enumerate(sublayers, 1) if each.op.kind.caches())


@dataclass(frozen=True, slots=True, kw_only=True)
class NormSpec:
    """The model's RMS norms."""

    eps: float
    offset: float = 0.0  # what a checkpoint leaves out of their gains


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftSpec:
    """A multi-token prediction (MTP) head: one more layer, numbered after the model's last."""

    sublayers: tuple[Sublayer, ...]
    root: str  # a checkpoint's name for the head
    layer_root: str  # and for its layer
    # Names under `root`.
    embedding_norm: str
    hidden_norm: str
    join: str
    streams_join: str | None = None  # if it reads the model's streams. `join` then takes the token.
    final_norm: str
    copies: tuple[str, ...] = ()  # of the model's own tensors, which are not read


@dataclass(frozen=True, slots=True, kw_only=True)
class TowerNames:
    """What a checkpoint calls a vision tower's modules."""

    roots: tuple[str, ...]  # every name starts with one of these
    patches: str
    patches_have_frames: bool  # whether that convolution has a dimension for time
    positions: str | None = None
    final_norm: str
    pooler: str | None = None
    projector: tuple[str, ...]
    projector_is_transposed: bool = False  # if so, it names a tensor of [inputs, outputs]
    taps: str | None = None  # the projectors of the tapped layers
    layers: str
    # Within a layer.
    attention_norm: str
    qkv: tuple[str, ...]  # one module, or three
    attention_out: str
    mlp_norm: str
    mlp: tuple[str, ...]  # the last is the down projection


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    """A model's architecture and sizes, the same however config.json spells them."""

    architecture: str
    dtype: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    sublayers: tuple[Sublayer, ...]
    norm: NormSpec
    eos_token_ids: tuple[int, ...] = ()
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False  # to the model's type, before it multiplies
    residual_scale: float = 1.0  # of each sublayer's result
    streams: StreamsSpec | None = None  # if the residual has several
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap), before their scale
    fits_float16: bool = True  # whether its activations stay within that type's range
    embedding_name: str = "embed_tokens"  # in a checkpoint
    final_norm_name: str = "norm"
    # Of a matrix, if it is not transformers'. Ranks compare the repr, which must hold no address.
    published_name: Callable[[str], str] | None = field(default=None, repr=False)
    draft: DraftSpec | None = None
    draft_root: str | None = None  # where the family stores an MTP head, even one without a spec
    vision: VisionConfig | None = None
    tower_names: TowerNames | None = None
    quantization: Quantization = field(default_factory=Quantization)
    unknown_keys: tuple[str, ...] = field(default=(), compare=False)  # of config.json
    # From the settings.
    runs_draft: bool = False
    drafter: DrafterSpec | None = None
    fp8_cache: bool = False
    pooling: PoolingSpec | None = None  # if it gives embeddings or scores, and no tokens
    # By layer, from the checkpoint's tensors, if that cache has any.
    cache_scales: tuple[CacheScales | None, ...] = ()

    @property
    def num_layers(self) -> int:
        return self.sublayers[-1].layer + 1

    @property
    def running_sublayers(self) -> tuple[Sublayer, ...]:
        """The model's own, then the draft head's if it runs."""
        return self.sublayers + (self.draft.sublayers if self.draft and self.runs_draft else ())

    @property
    def drafts_from_streams(self) -> bool:
        return bool(self.runs_draft and self.draft and self.draft.streams_join)

    def carried(self, longest_window: int | None) -> tuple[int, int | None]:
        """Return the width of what an MTP head carries for each page, and those pages' window.

        Streams would outweigh compressed entries, so they live only as long as the head's keys.
        """
        if self.draft and self.drafts_from_streams:
            [keys] = self.draft.sublayers[0].op.caches()
            assert isinstance(keys, PageSpec)
            return STREAMS * self.hidden_size, keys.window
        return self.runs_draft * self.hidden_size, longest_window

    @property
    def moe_layers(self) -> dict[int, MoeSpec]:
        sublayers = self.running_sublayers
        return {each.layer: each.op for each in sublayers if isinstance(each.op, MoeSpec)}

    @property
    def moe(self) -> MoeSpec | None:
        """The spec of its MoE layers. They are of one kind, since one dispatcher serves them."""
        [moe] = {each.kind for each in self.moe_layers.values()} or [None]
        return moe

    @property
    def routed_size(self) -> int:
        """The width of a token on its way to the experts."""
        return moe.token_size(self.hidden_size) if (moe := self.moe) else self.hidden_size

    @property
    def layer_input(self) -> LayerInputSpec | None:
        """The spec of its per-layer embeddings, which every layer has or none."""
        last = self.sublayers[-1].op
        return last if isinstance(last, LayerInputSpec) else None

    @property
    def ropes(self) -> set[RopeSpec]:
        ops = (each.op for each in self.running_sublayers)
        attention = (
            op for op in ops if isinstance(op, AttentionSpec | LatentSpec | CompressedSpec)
        )
        return {op.rope for op in attention if op.rope}

    def usage(self, itemsize: int, context: float = 0) -> Usage:
        return Usage(
            hidden=self.hidden_size,
            itemsize=itemsize,
            cache_itemsize=1 if self.fp8_cache else itemsize,
            context=context,
        )

    def token_bytes(self, itemsize: int) -> dict[int | None, int]:
        """Return what a token takes in the KV cache, by the window of the layers that keep it."""
        sizes: dict[int | None, int] = {}
        for cache in self._caches(0):
            if isinstance(cache, PageSpec):
                size = cache.token_bytes(self.usage(itemsize))
                sizes[cache.window] = sizes.get(cache.window, 0) + size
        return sizes

    def state_bytes(self, itemsize: int, max_drafts: int) -> int:
        """Return the size of one sequence's recurrent state, which is 0 for most models."""
        caches = self._caches(max_drafts)
        return sum(cache.nbytes(itemsize) for cache in caches if isinstance(cache, StateSpec))

    def context(self, asked: int | None) -> int:
        """Return the context to aim for, or raise if the model cannot give it.

        Without rotary embedding no position is out of range, so its limit is only a default.
        """
        if asked and asked > self.max_positions and self.ropes:
            raise StartupError(
                f"--max-model-len is {asked}, but the model's limit is {self.max_positions}."
            )
        return asked or self.max_positions

    def within(self, context: int) -> Self:
        """Drop the windows that no sequence of this length passes: full attention is cheaper."""

        def plain(each: Sublayer) -> Sublayer:
            if isinstance(op := each.op, AttentionSpec) and op.window and op.window >= context:
                return replace(each, op=replace(op, window=None))
            return each

        return replace(self, sublayers=tuple(map(plain, self.sublayers)))

    def in_step(self, layout: Layout) -> Layout:
        """Return the ranks that must step together. Only experts tie shards to each other."""
        return layout if self.moe else replace(layout, dp=1)

    def part(self, layout: Layout | None = None, rank: int = 0) -> Part:
        """Return a rank's part of the model, by default the whole."""
        alignment = self.quantization.alignment
        return Part(layout=layout or Layout(), rank=rank, alignment=alignment)

    def shard(self, part: Part) -> Self:
        """Return the model at the sizes that one rank holds."""

        def own(sublayers: tuple[Sublayer, ...]) -> tuple[Sublayer, ...]:
            return tuple(each.shard(part) for each in sublayers)

        return replace(
            self,
            vocab_size=len(part.vocab(self.vocab_size)),
            sublayers=own(self.sublayers),
            draft=self.draft and replace(self.draft, sublayers=own(self.draft.sublayers)),
            drafter=self.drafter and self.drafter.shard(part),
        )

    def check_layout(self, layout: Layout) -> None:
        """Raise StartupError unless the model can be spread this way."""
        splits = {split for each in self.sublayers if (split := each.op.head_split())}
        _check_heads(splits, layout.tp, self.part().alignment)
        if self.drafter:
            split = self.drafter.attentions[0].head_split()
            split = replace(split, description=f"the drafter's {split.description}")
            _check_heads(splits | {split}, layout.tp, 1)
        moe = self.moe
        if layout.expert_parallel and moe is None:
            raise StartupError(
                f"--enable-expert-parallel needs experts, and {self.architecture} has none."
            )
        if moe and not layout.expert_parallel and moe.width < layout.size:
            raise StartupError(
                f"An expert's width of {moe.width} cannot be split over "
                f"{layout.size} ranks. Pass --enable-expert-parallel."
            )
        check_groups(self, layout)

    def _caches(self, max_drafts: int) -> Iterator[PageSpec | StateSpec]:
        return (cache for each in self.running_sublayers for cache in each.op.caches(max_drafts))


def _check_heads(splits: set[HeadSplit], tp: int, block: int) -> None:
    """Raise StartupError unless `tp` ranks can split these heads.

    A rank's columns of an output projection must start a block of scales, or lie within one.
    """
    most = min(split.heads for split in splits)
    fitting = [n for n in range(1, most + 1) if all(split.fits(n) for split in splits)]
    if tp not in fitting:
        heads = ", and ".join(sorted(split.description for split in splits))
        raise StartupError(
            f"--tensor-parallel-size {tp} cannot split {heads}. "
            f"These sizes can: {', '.join(map(str, fitting))}."
        )

    def misfits(tp: int) -> list[int]:
        shares = [split.width // tp for split in splits if tp > 1 and split.width > block]
        return [share for share in shares if share % block and block % share]

    if shares := misfits(tp):
        raise StartupError(
            f"--tensor-parallel-size {tp} gives a rank {min(shares)} columns of an output "
            f"projection, which cuts across the weights' blocks of {block}. "
            f"These sizes do not: {', '.join(str(n) for n in fitting if not misfits(n))}."
        )
