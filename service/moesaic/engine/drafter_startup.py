"""Checks and loads the drafter that the settings name, on one rank."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from moesaic.checkpoint.drafter import about_drafter
from moesaic.checkpoint.drafter_weights import (
    declare_drafter,
    drafter_tensors,
    load_drafter,
    match_drafter,
    with_own_tables,
)
from moesaic.checkpoint.hub import locate_model
from moesaic.checkpoint.loader import randomize_weights
from moesaic.checkpoint.revision import Digests, of_drafter, same_files
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.layers.decoder import Decoder
from moesaic.layers.draft_model import DraftModel
from moesaic.models.spec import ModelSpec
from moesaic.parallel.topology import Topology

logger = logging.getLogger(__name__)


def with_checked_drafter(
    spec: ModelSpec, settings: Settings, its: Checkpoint, topology: Topology
) -> ModelSpec:
    """Settle which tables the drafter shares, and raise whatever its loading would."""
    if spec.drafter is None:
        return spec
    with _opened(settings) as (checkpoint, files):
        if any(each != files for each in topology.share("drafter", files)):
            raise StartupError("the ranks found different files. Every node must hold the same.")
        spec = with_own_tables(spec, its, checkpoint)
        assert spec.drafter is not None
        match_drafter(declare_drafter(spec.drafter, spec.part()), checkpoint)
    return spec


def loaded_drafter(target: Decoder, settings: Settings) -> DraftModel | None:
    if (spec := target.spec.drafter) is None:
        return None
    logger.info("Loading the drafter %s, which is %s", settings.speculative_model, spec.method)
    if spec.model.unknown_keys and target.part.rank == 0:
        logger.warning(
            "The drafter's config.json has keys that Moesaic does not know, and that are ignored: "
            "%s. If its own code reads one, fewer drafts may be accepted.",
            ", ".join(spec.model.unknown_keys),
        )
    like = target.embedding
    model = declare_drafter(spec, target.part).allocate(like.device, like.dtype)
    if settings.load_format == "dummy":
        randomize_weights(model, drafter_tensors(model))
    else:
        with _opened(settings) as (checkpoint, _):
            load_drafter(model, checkpoint)
    return model


@contextmanager
def _opened(settings: Settings) -> Iterator[tuple[Checkpoint, Digests]]:
    own = of_drafter(settings)
    assert own is not None
    with about_drafter(own.model):
        folder = locate_model(own, with_weights=True)
        with same_files(own, folder, on_rank=True, with_weights=True) as files:
            yield Checkpoint(folder), files
