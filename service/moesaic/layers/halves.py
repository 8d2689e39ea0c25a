"""Runs a decode step as two halves, so that one's tokens travel while the other is computed.

Both share a stream, and the first is ahead: at each layer the second finds its keys in the cache.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from moesaic.core.step import halves_of
from moesaic.kernels.inputs import Dim, StepInputs, registry_of
from moesaic.layers.context import StepContext
from moesaic.layers.pacing import Paced, run_in_turns
from moesaic.layers.stack import Stack

_REGISTRY = registry_of(StepInputs)


def run_in_halves(stack: Stack, out: Tensor, x: Tensor, ctx: StepContext) -> None:
    assert ctx.twin is not None
    whole, passes = ctx.caches.group_inputs, []
    for rows, dispatcher in zip(halves_of(len(x)), (ctx.dispatcher, ctx.twin), strict=True):
        groups = _cut(whole, rows)
        own = replace(
            ctx,
            shape=replace(ctx.shape, num_tokens=rows.stop - rows.start),
            inputs=groups[0],
            dispatcher=dispatcher,
            first_token=rows.start,
            layer_inputs=None if ctx.layer_inputs is None else ctx.layer_inputs[rows],
            taps=[(layers, stream[rows]) for layers, stream in ctx.taps],
        )
        passes.append(_focused(stack.paced(out[rows], x[rows], own), groups, own))
    run_in_turns(*passes)
    ctx.caches.focus(whole, 0)


def _cut(groups: Sequence[StepInputs], rows: slice) -> list[StepInputs]:
    """Return the inputs of a step that has only these rows."""
    cuts: dict[Dim | int, slice] = {Dim.ROWS: rows, Dim.TOKENS: rows}
    renumbered = {
        "token_rows": (groups[0].token_rows[rows] - rows.start).clamp_(min=-1),
        "query_ends": (groups[0].query_ends[rows] - rows.start).clamp_(min=0),
    }
    return [
        StepInputs._make(
            tensor[tuple(cuts.get(dim, slice(None)) for dim in buffer.shape)]
            for tensor, buffer in zip(group, _REGISTRY.values(), strict=True)
        )._replace(**renumbered)
        for group in groups
    ]


def _focused(paced: Paced[None], groups: list[StepInputs], ctx: StepContext) -> Paced[None]:
    """Turn the caches to this half whenever it goes on."""
    arrived = None
    while True:
        ctx.caches.focus(groups, ctx.first_token)
        try:
            trip = paced.send(arrived)
        except StopIteration:
            return
        arrived = yield trip
