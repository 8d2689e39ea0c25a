"""Random adapters, for an engine in this process."""

import torch

from moesaic.checkpoint.adapter_tensors import Update
from moesaic.engine.engine import Engine


def add_random_adapters(engine: Engine, count: int) -> list[str]:
    """Return their names. Each has the largest rank in every layer that may have one.

    They are copies of one, but each takes a slot of its own, and is read like any other.
    """
    library, slots = engine.rank.adapters, engine.scheduler.adapters
    assert library is not None
    assert slots is not None
    adapters, names = library.adapters, [f"random-{n}" for n in range(count)]
    if (packed := adapters.on_host.get(names[0])) is None:
        layout, updates = adapters.layout, {}
        for name, (*stack, outputs, inputs) in layout.updatable().items():
            a = torch.randn((*stack, layout.max_rank, inputs), device="cpu")
            b = torch.randn((*stack, outputs, layout.max_rank), device="cpu")
            updates[name] = Update(a, b, 0.05 / (inputs * layout.max_rank) ** 0.5)
        packed = adapters.staged(layout.pack(updates, engine.rank.runner.model.embedding.dtype))
    adapters.on_host |= dict.fromkeys(names, packed)
    slots.follow({**slots.digests, **{name: name for name in names}}, adapters.on_host)
    return names
