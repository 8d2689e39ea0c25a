"""The forms in which checkpoints store routed experts."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from torch import Tensor

from moesaic.layers.feed_forward import MixtureOfExperts
from moesaic.models.decoder import Decoder
from moesaic.weights.stored import ALL, Cut, Form, Index, Stored, columns, rows, whole


def _stacked_experts(model: Decoder, moe: MixtureOfExperts, gate_up: str, down: str) -> Form:
    config, hidden = moe.router.config, model.config.hidden_size
    width, inner = Cut.of(config.intermediate_size, model.slices.expert_inner)
    gates_and_ups: list[tuple[Index, Tensor]] = []
    downs: list[tuple[Index, Tensor]] = []
    for slots, experts in _runs(model.slices.experts):
        downs.append(((experts, ALL, inner), moe.experts.down.weight[slots]))
        if inner == slice(0, width):
            gates_and_ups.append(((experts,), moe.experts.gate_up.weight[slots]))
        else:
            gates, ups = moe.experts.gate_up.weight[slots].chunk(2, dim=1)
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


def qwen_experts(model: Decoder, moe: MixtureOfExperts, prefix: str) -> Iterator[Iterable[Form]]:
    yield [{f"{prefix}.gate.weight": whole(moe.router.gate.weight)}]
    if moe.router.bias is not None:
        yield [{f"{prefix}.gate.e_score_correction_bias": whole(moe.router.bias)}]
    # Lazily: the second form is long, and only a checkpoint can need it.
    yield (form(model, moe, prefix) for form in (_fused_experts, _single_experts))


def _single_experts(model: Decoder, moe: MixtureOfExperts, prefix: str) -> Form:
    config, hidden = moe.router.config, model.config.hidden_size
    inner = Cut.of(config.intermediate_size, model.slices.expert_inner)
    slots = zip(moe.experts.gate_up.weight, moe.experts.down.weight, strict=True)
    held = dict(zip(model.slices.experts, slots, strict=True))
    one_by_one: Form = {}
    for expert in range(config.count):
        gate = up = Stored((inner.total, hidden))
        down = Stored((hidden, inner.total))
        if expert in held:
            gate, up = (rows(half, inner) for half in held[expert][0].chunk(2))
            down = columns(held[expert][1], inner)
        for name, stored in (("gate_proj", gate), ("up_proj", up), ("down_proj", down)):
            one_by_one[f"{prefix}.experts.{expert}.{name}.weight"] = stored
    return one_by_one


def granite_experts(model: Decoder, moe: MixtureOfExperts, prefix: str) -> Iterator[Iterable[Form]]:
    gate = whole(moe.router.gate.weight)
    yield [{f"{prefix}.router.weight": gate}, {f"{prefix}.router.layer.weight": gate}]
    published = f"{prefix}.input_linear.weight", f"{prefix}.output_linear.weight"
    yield [_fused_experts(model, moe, prefix), _stacked_experts(model, moe, *published)]
