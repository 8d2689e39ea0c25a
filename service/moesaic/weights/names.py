"""Where each of a rank's parameters stands in a checkpoint."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from moesaic.layers.attention import Attention
from moesaic.layers.feed_forward import GatedMlp, MixtureOfExperts
from moesaic.layers.linear import Linear
from moesaic.models.decoder import Decoder

Index = tuple[slice, ...]
_ALL = slice(None)


class Stored(NamedTuple):
    """A checkpoint's tensor. One that only other ranks need has no pieces."""

    shape: tuple[int, ...]
    pieces: Sequence[tuple[Index, Tensor]] = ()  # what this rank reads, and what that fills


class _Cut(NamedTuple):
    """A rank's part of one dimension."""

    total: int
    part: slice

    @classmethod
    def of(cls, total: int, part: range, unit: int = 1) -> "_Cut":
        return cls(total * unit, slice(part.start * unit, part.stop * unit))


Form = dict[str, Stored]  # one way to store some parameters


def parameter_forms(model: Decoder) -> Iterator[list[Form]]:
    """Yield groups of parameters, each with the forms it may be stored in.

    The first form of a group uses the names of transformers' own modules.
    """
    embedding = {"model.embed_tokens.weight": _vocabulary(model, model.embedding)}
    head = {"lm_head.weight": _vocabulary(model, model.head)}
    yield from [[embedding, head]] if model.config.tied_embeddings else [[embedding], [head]]
    yield [{"model.norm.weight": _whole(model.final_norm)}]
    for index, block in enumerate(model.each_block()):
        layer = f"model.layers.{index}"
        yield [{f"{layer}.input_layernorm.weight": _whole(block.attention_norm)}]
        yield [{f"{layer}.post_attention_layernorm.weight": _whole(block.feed_forward_norm)}]
        yield [_attention(model, block.attention, f"{layer}.self_attn")]
        if isinstance(block.feed_forward, GatedMlp):
            yield [_mlp(model, block.feed_forward, f"{layer}.mlp")]
        elif model.config.architecture == "GraniteMoeForCausalLM":
            yield from _granite_experts(model, block.feed_forward, f"{layer}.block_sparse_moe")
        else:
            yield from _qwen_experts(model, block.feed_forward, f"{layer}.mlp")


def _whole(target: Tensor) -> Stored:
    return Stored(tuple(target.shape), [((_ALL,), target)])


def _rows(target: Tensor, cut: _Cut) -> Stored:
    return Stored((cut.total, *target.shape[1:]), [((cut.part,), target)])


def _columns(target: Tensor, cut: _Cut) -> Stored:
    return Stored((len(target), cut.total), [((_ALL, cut.part), target)])


def _vocabulary(model: Decoder, table: Tensor) -> Stored:
    size, own = model.config.vocab_size, model.slices.vocab
    real = range(own.start, min(own.stop, size))
    stored = _rows(table[: len(real)], _Cut.of(size, real))
    return stored if real else Stored(stored.shape)


def _split_outputs(linear: Linear, prefix: str, cuts: dict[str, _Cut]) -> Form:
    """A layer that stacks a rank's rows of projections which a checkpoint stores apart."""
    sizes = [part.stop - part.start for _, part in cuts.values()]
    return {
        f"{prefix}.{name}.{kind}": _rows(rows, cuts[name])
        for kind, parameter in linear.named_parameters()
        for name, rows in zip(cuts, parameter.split(sizes), strict=True)
    }


def _split_inputs(linear: Linear, name: str, cut: _Cut, *, bias: bool) -> Form:
    form = {f"{name}.weight": _columns(linear.weight, cut)}
    if bias:
        own = linear.bias
        form[f"{name}.bias"] = Stored((len(linear.weight),)) if own is None else _whole(own)
    return form


def _attention(model: Decoder, attention: Attention, prefix: str) -> Form:
    config, slices = model.config, model.slices
    query = _Cut.of(config.num_heads, slices.heads, config.head_dim)
    key = _Cut.of(config.num_kv_heads, slices.kv_heads, config.head_dim)
    form = _split_outputs(attention.qkv, prefix, {"q_proj": query, "k_proj": key, "v_proj": key})
    form |= _split_inputs(attention.out, f"{prefix}.o_proj", query, bias=config.attention_out_bias)
    if (norms := attention.qk_norm) is not None:
        form[f"{prefix}.q_norm.weight"], form[f"{prefix}.k_norm.weight"] = map(_whole, norms)
    return form


def _mlp(model: Decoder, mlp: GatedMlp, prefix: str) -> Form:
    inner = _Cut.of(model.config.intermediate_size, model.slices.mlp)
    form = _split_outputs(mlp.gate_up, prefix, {"gate_proj": inner, "up_proj": inner})
    return form | _split_inputs(mlp.down, f"{prefix}.down_proj", inner, bias=model.config.mlp_bias)


def _stacked_experts(model: Decoder, moe: MixtureOfExperts, gate_up: str, down: str) -> Form:
    config, hidden = moe.router.config, model.config.hidden_size
    width, inner = _Cut.of(config.intermediate_size, model.slices.expert_inner)
    gates_and_ups: list[tuple[Index, Tensor]] = []
    downs: list[tuple[Index, Tensor]] = []
    for slots, experts in _runs(model.slices.experts):
        downs.append(((experts, _ALL, inner), moe.down[slots]))
        if inner == slice(0, width):
            gates_and_ups.append(((experts,), moe.gate_up[slots]))
        else:
            gates, ups = moe.gate_up[slots].chunk(2, dim=1)
            up_rows = slice(width + inner.start, width + inner.stop)
            gates_and_ups += [((experts, inner), gates), ((experts, up_rows), ups)]
    return {
        gate_up: Stored((config.count, 2 * width, hidden), gates_and_ups),
        down: Stored((config.count, hidden, width), downs),
    }


def _runs(experts: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Yield slots that hold consecutive experts, and those experts."""
    for offset, run in groupby(range(len(experts)), lambda slot: experts[slot] - slot):
        slots = list(run)
        yield slice(slots[0], slots[-1] + 1), slice(slots[0] + offset, slots[-1] + 1 + offset)


def _fused_experts(model: Decoder, moe: MixtureOfExperts, prefix: str) -> Form:
    names = f"{prefix}.experts.gate_up_proj", f"{prefix}.experts.down_proj"
    return _stacked_experts(model, moe, *names)


def _qwen_experts(model: Decoder, moe: MixtureOfExperts, prefix: str) -> Iterator[list[Form]]:
    yield [{f"{prefix}.gate.weight": _whole(moe.router.gate.weight)}]
    config, hidden = moe.router.config, model.config.hidden_size
    inner = _Cut.of(config.intermediate_size, model.slices.expert_inner)
    held = dict(zip(model.slices.experts, zip(moe.gate_up, moe.down, strict=True), strict=True))
    one_by_one: Form = {}
    for expert in range(config.count):
        gate = up = Stored((inner.total, hidden))
        down = Stored((hidden, inner.total))
        if expert in held:
            gate, up = (_rows(half, inner) for half in held[expert][0].chunk(2))
            down = _columns(held[expert][1], inner)
        for name, stored in (("gate_proj", gate), ("up_proj", up), ("down_proj", down)):
            one_by_one[f"{prefix}.experts.{expert}.{name}.weight"] = stored
    yield [_fused_experts(model, moe, prefix), one_by_one]


def _granite_experts(model: Decoder, moe: MixtureOfExperts, prefix: str) -> Iterator[list[Form]]:
    gate = _whole(moe.router.gate.weight)
    yield [{f"{prefix}.router.weight": gate}, {f"{prefix}.router.layer.weight": gate}]
    published = f"{prefix}.input_linear.weight", f"{prefix}.output_linear.weight"
    yield [_fused_experts(model, moe, prefix), _stacked_experts(model, moe, *published)]
