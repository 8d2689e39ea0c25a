"""The forms in which checkpoints store an MoE's router and routed experts."""

from collections.abc import Iterator, Sequence
from itertools import groupby, product
from typing import NamedTuple

from moesaic.checkpoint.stored import ALL, Cut, Form, Index, Stored, Submatrix, Target, whole
from moesaic.layers.decoder import Decoder
from moesaic.layers.moe import MixtureOfExperts, RoutedExperts
from moesaic.models.spec import MoeSpec


def router_forms(spec: MoeSpec, moe: MixtureOfExperts, prefixes: Sequence[str]) -> Iterator[Form]:
    tensors = {"weight": whole(Submatrix.of(moe.router.gate))}
    if moe.router.gate.bias is not None:
        tensors["bias"] = whole(moe.router.gate.bias)
    if moe.router.table is not None:
        tensors["tid2eid"] = whole(moe.router.table)._replace(indices_below=spec.routing.experts)
    for prefix, router in product(prefixes, spec.names.routers):
        form = {f"{prefix}.{router}.{name}": stored for name, stored in tensors.items()}
        if moe.router.bias is not None:
            owner = f"{prefix}.{router}" if spec.names.correction_in_router else prefix
            form[f"{owner}.e_score_correction_bias"] = whole(moe.router.bias)
        yield form


class _Projection(NamedTuple):
    """The weights or the biases of every expert's gate, up or down."""

    shape: tuple[int, ...]  # of one expert's, as stored
    part: Index  # the rank's part of that
    target: Target | None  # a row for each of the rank's experts; None if another rank adds it


def expert_forms(
    model: Decoder, spec: MoeSpec, moe: MixtureOfExperts, prefixes: Sequence[str]
) -> Iterator[Form]:
    """Yield the routed experts' forms lazily, since those of single experts are long."""
    count = spec.routing.experts
    own = model.moved_experts.get(moe.layer) or model.part.experts(count)
    fused = _products(model, spec, moe.experts, apart=False)
    for prefix, names in product(prefixes, spec.names.stacked):
        yield {
            f"{prefix}.{_stack_name(name, kind)}": _stacked(parts, count, own)._replace(
                transposed=spec.names.transposed and kind == "weight",
                interleaved=spec.names.interleaved and name == names[0],
            )
            for name, kinds in zip(names, fused, strict=True)
            for kind, parts in kinds.items()
        }
    *gate_and_up, down = spec.names.single
    first, second = _products(model, spec, moe.experts, apart=True)
    single = {
        f"{name}.{kind}": projection
        for names, kinds in ((gate_and_up, first), ([down], second))
        for kind, projections in kinds.items()
        for name, projection in zip(names[-len(projections) :], projections, strict=True)
    }
    for prefix in prefixes:  # as `Checkpoint` folds single experts that are all alike
        yield {
            f"{prefix}.experts.*.{name}": _stacked([projection], count, own)
            for name, projection in single.items()
        }
    for prefix in prefixes:
        yield _one_by_one(single, count, own, prefix)


def _stack_name(weights: str, kind: str) -> str:
    return weights if kind == "weight" else f"{weights.removesuffix('_blocks')}_bias"


def _products(
    model: Decoder, spec: MoeSpec, experts: RoutedExperts, *, apart: bool
) -> tuple[dict[str, list[_Projection]], dict[str, list[_Projection]]]:
    """Return the projections of the first product and of the second, by the kind of tensor.

    Unless `apart`, a gate and an up that the rank holds whole count as one.
    """
    hidden = spec.token_size(model.spec.hidden_size)
    width, inner = Cut.of(spec.width, model.part.expert_columns(spec.width))

    def gate_and_up(both: Target, *depth: int) -> list[_Projection]:
        held = inner.stop - inner.start
        if held == width and not apart:
            return [_Projection(tuple(both.shape[1:]), (ALL,), both)]
        starts = range(0, both.shape[1], held)
        return [_Projection((width, *depth), (inner,), both[:, n : n + held]) for n in starts]

    first = {"weight": gate_and_up(Submatrix.of(experts.gate_up), hidden)}
    second = {"weight": [_Projection((hidden, width), (ALL, inner), Submatrix.of(experts.down))]}
    if experts.gate_up_bias is not None:
        first["bias"] = gate_and_up(experts.gate_up_bias)
    if spec.down_bias:
        second["bias"] = [_Projection((hidden,), (ALL,), experts.down_bias)]
    return first, second


def _stacked(projections: Sequence[_Projection], count: int, own: Sequence[int]) -> Stored:
    """Address a tensor of all experts, each with its projections' rows one after the other."""
    height, *depth = projections[0].shape
    pieces = []
    for n, (_, (rows, *columns), target) in enumerate(projections):
        rows = slice(*(n * height + edge for edge in rows.indices(height)[:2]))
        if target is not None:
            pieces += [((which, rows, *columns), target[local]) for local, which in _runs(own)]
    return Stored((count, len(projections) * height, *depth), pieces)


def _runs(experts: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Yield each run of consecutive experts: where the rank holds it, and which they are."""
    for offset, run in groupby(range(len(experts)), lambda local: experts[local] - local):
        local = list(run)
        yield slice(local[0], local[-1] + 1), slice(local[0] + offset, local[-1] + 1 + offset)


def _one_by_one(
    projections: dict[str, _Projection], count: int, own: Sequence[int], prefix: str
) -> Form:
    local = {expert: slice(n, n + 1) for n, expert in enumerate(own)}
    form: Form = {}
    for expert in range(count):
        for name, (shape, index, stack) in projections.items():
            pieces = [] if stack is None or expert not in local else [(index, stack[local[expert]])]
            form[f"{prefix}.experts.{expert}.{name}"] = Stored(shape, pieces)
    return form
