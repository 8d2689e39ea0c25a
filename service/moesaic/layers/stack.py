"""A run of sublayers on one residual stream: a model's own, or its draft head's."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, assert_never, cast

from torch import Tensor, nn

from moesaic.core.step import GraphMode
from moesaic.layers.attention import Attention
from moesaic.layers.compressed import CompressedAttention
from moesaic.layers.context import StepContext
from moesaic.layers.delta_net import DeltaNet
from moesaic.layers.kda import Kda
from moesaic.layers.latent import LatentAttention
from moesaic.layers.layer_input import LayerInput
from moesaic.layers.linear import gains, parameter
from moesaic.layers.mamba import Mamba2
from moesaic.layers.mlp import Mlp
from moesaic.layers.moe import MixtureOfExperts
from moesaic.layers.pacing import Paced, run_alone
from moesaic.layers.residual import Closing, Residual, Update
from moesaic.layers.streams import StreamMixer, StreamResidual
from moesaic.models.spec import (
    AttentionSpec,
    CompressedSpec,
    DeltaNetSpec,
    KdaSpec,
    LatentSpec,
    LayerInputSpec,
    Mamba2Spec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    Part,
    Sublayer,
    first_after_caches,
)
from moesaic.parallel.collectives import Unsummed, summed

OpModule = (
    Attention
    | LatentAttention
    | CompressedAttention
    | DeltaNet
    | Kda
    | Mamba2
    | Mlp
    | MixtureOfExperts
    | LayerInput
)


class SublayerModule(nn.Module):
    """A rank's weights of one sublayer."""

    def __init__(self, spec: Sublayer, model: ModelSpec, part: Part) -> None:
        super().__init__()
        self.spec = spec  # at the whole model's sizes
        self.pre_norm = gains(model.norm, model.hidden_size) if spec.pre_norm else None
        self.mixer = StreamMixer(model.hidden_size) if spec.mixer else None
        self.op = _declare(spec, model, part)
        self.post_norm = gains(model.norm, model.hidden_size) if spec.post_norm else None
        self.stream_scale = parameter(1, float32=True) if spec.stream_scale else None
        self.router_norm = gains(model.norm, model.hidden_size) if spec.beside else None
        self.joint_norm = gains(model.norm, model.hidden_size) if spec.beside else None

    @property
    def closing(self) -> Closing | None:
        post_norm = self.post_norm
        return None if post_norm is None else Closing((post_norm,), self.stream_scale)

    def paced(self, x: Tensor, ctx: StepContext) -> Paced[Tensor | Unsummed]:
        if isinstance(self.op, MixtureOfExperts):
            return (yield from self.op.paced(x, ctx))
        update: Tensor | Unsummed = self.op(x, ctx)
        return update


class _SideBySide(NamedTuple):
    """A sublayer and the experts beside it, which the stream sees as one with three inputs."""

    first: SublayerModule
    experts: SublayerModule

    @property
    def pre_norm(self) -> tuple[Tensor, ...]:
        return _all(self.first.pre_norm, self.experts.pre_norm, self.experts.router_norm)

    @property
    def closing(self) -> Closing:
        first, experts = self
        norms = _all(first.post_norm, experts.post_norm, experts.joint_norm)
        return Closing(norms, experts.stream_scale)

    def paced(self, inputs: Tensor, ctx: StepContext) -> Paced[tuple[Tensor, Tensor]]:
        """Route first, so that the MLP's weights are fetched while those small kernels run."""
        (first, second, chosen_by), experts = inputs.unbind(), self.experts.op
        assert isinstance(experts, MixtureOfExperts)
        routed = experts.router(chosen_by, ctx)._replace(hidden=second)
        update = summed(self.first.op(first, ctx))
        return update, summed((yield from experts.paced(second, ctx, routed)))


def _all(*norms: Tensor | None) -> tuple[Tensor, ...]:
    assert all(norm is not None for norm in norms), "sublayers side by side need all their norms"
    return cast(tuple[Tensor, ...], norms)


def _declare(sublayer: Sublayer, model: ModelSpec, part: Part) -> OpModule:
    hidden, layer = model.hidden_size, sublayer.layer
    match own := sublayer.op.shard(part):
        case AttentionSpec():
            return Attention(own, model, layer)
        case LatentSpec():
            return LatentAttention(own, hidden, layer)
        case CompressedSpec():
            return CompressedAttention(own, model, layer)
        case DeltaNetSpec():
            return DeltaNet(own, hidden, layer, quantized=model.quantization.quantized)
        case KdaSpec():
            return Kda(own, hidden, layer)
        case Mamba2Spec():
            return Mamba2(own, model, layer)
        case MlpSpec():
            return Mlp(own, hidden)
        case MoeSpec():
            return MixtureOfExperts(own, model, layer, len(part.experts(own.routing.experts)))
        case LayerInputSpec():
            return LayerInput(own, hidden, layer)
        case _:
            assert_never(own)


class _WithImageFeatures(NamedTuple):
    """A layer's last sublayer, to whose result one of the tower's features is added."""

    sublayer: SublayerModule
    after_caches: bool

    @property
    def pre_norm(self) -> Tensor | None:
        return self.sublayer.pre_norm

    @property
    def closing(self) -> None:
        assert self.sublayer.closing is None, "the features would be normed"

    def paced(self, x: Tensor, ctx: StepContext) -> Paced[Tensor]:
        update = summed((yield from self.sublayer.paced(x, ctx)))
        if ctx.image_features is None or ctx.shape.mode is GraphMode.DECODE:
            return update
        features = ctx.image_features[self.sublayer.spec.layer]
        kept = ctx.last_tokens if self.after_caches else None
        return update.add_(features[: len(x)] if kept is None else features[kept])


class Stack(nn.Module):
    def __init__(self, sublayers: Sequence[Sublayer], model: ModelSpec, part: Part) -> None:
        super().__init__()
        self._scale, self._eps = model.residual_scale, model.norm.eps
        self._after_caches = sum(
            not each.beside for each in sublayers[: first_after_caches(sublayers)]
        )
        self._layer_of_stage = [each.layer for each in sublayers if not each.beside]
        self._each = [SublayerModule(each, model, part) for each in sublayers]
        self.sublayers = nn.ModuleList(self._each)
        self._stages: list[SublayerModule | _SideBySide | _WithImageFeatures] = []
        taps = len(model.vision.tapped_layers) if model.vision else 0
        last_of_layer = {each.layer: index for index, each in enumerate(sublayers)}
        for index, each in enumerate(self._each):
            if each.spec.beside:
                self._stages[-1] = _SideBySide(self._each[index - 1], each)
            elif each.spec.layer < taps and index == last_of_layer[each.spec.layer]:
                late = len(self._stages) >= self._after_caches
                self._stages.append(_WithImageFeatures(each, after_caches=late))
            else:
                self._stages.append(each)
        self._streams = streams = model.streams if sublayers[0].mixer else None
        self.mixer = StreamMixer(model.hidden_size, head=True) if streams and streams.head else None
        self.final_norm = gains(model.norm, model.hidden_size)

    def __iter__(self) -> Iterator[SublayerModule]:
        return iter(self._each)

    def residual(self, out: Tensor, streams: Tensor | None = None) -> Residual:
        if self._streams is None:
            return Residual(out, self._scale, self._eps)
        mixers = [*(each.mixer for each in self._each), self.mixer]
        return StreamResidual(out, streams, mixers, self._streams, self._eps)

    def forward(self, out: Tensor, x: Tensor, ctx: StepContext) -> None:
        """Write the hidden states, after the final norm, to `out`. `x` is not changed."""
        run_alone(self.paced(out, x, ctx))

    def paced(self, out: Tensor, x: Tensor, ctx: StepContext) -> Paced[None]:
        streams = None if ctx.caches.streams is None else ctx.caches.streams[ctx.first_token :]
        residual, (last, *others) = self.residual(out, streams), self._stages
        x = residual.enter(x, last.pre_norm)
        self._tap(0, residual, ctx)
        update: Update = yield from last.paced(x, ctx)
        for index, sublayer in enumerate(others, 1):
            x = residual.between(update, last.closing, sublayer.pre_norm)
            self._tap(index, residual, ctx)
            if index == self._after_caches and (wanted := ctx.last_tokens) is not None:
                x = residual.keep_only(wanted, x)
                # Only decodes can be padding, and they keep their places. A gather would not do,
                # since routing reads this before it waits for the kernels that it overlaps.
                token_rows = ctx.inputs.token_rows[: len(wanted)]
                token_ids = ctx.inputs.token_ids[wanted]
                inputs = ctx.inputs._replace(token_rows=token_rows, token_ids=token_ids)
                ctx = replace(ctx, inputs=inputs)
                if ctx.layer_inputs is not None:
                    ctx = replace(ctx, layer_inputs=ctx.layer_inputs[wanted])
            update, last = (yield from sublayer.paced(x, ctx)), sublayer
        residual.leave(update, last.closing, self.final_norm)
        self._tap(len(self._stages), residual, ctx)

    def _tap(self, stages: int, residual: Residual, ctx: StepContext) -> None:
        for layers, out in ctx.taps:
            if bisect_left(self._layer_of_stage, layers) == stages:
                residual.copy_to(out)
