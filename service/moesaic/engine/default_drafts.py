"""Chooses the drafter, if the settings leave that open. The choice never costs a start."""

import logging
from collections.abc import Callable
from dataclasses import replace

from moesaic.checkpoint.cache_scales import with_cache_scales
from moesaic.checkpoint.declaration import declare_model
from moesaic.checkpoint.loader import match_weights
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.core.step import Capacity
from moesaic.models.spec import ModelSpec, MoeSpec
from moesaic.parallel.topology import Topology
from moesaic.runner.memory import MemoryPlan

logger = logging.getLogger(__name__)

Planner = Callable[[ModelSpec, Settings], MemoryPlan]

_SOURCES = {"mtp": "the MTP head", "ngram": "text"}  # by method, best first
_LEAST_KEPT = 0.75  # of the cache and the states that there would be without drafts
_LEAST_CONTEXT = 0.9  # of one that is cut to the cache anyway, so that nobody chose its length


def with_default_drafts(
    spec: ModelSpec,
    plain: MemoryPlan,
    settings: Settings,
    plan: Planner,
    checkpoint: Checkpoint | None,
    topology: Topology,
) -> tuple[ModelSpec, MemoryPlan]:
    """Return the model and its plan with the first drafter that suits every rank, or with none."""
    reasons = ""
    for method, source in _SOURCES.items():
        chosen, memory, obstacle = spec, plain, ""
        try:
            if method == "mtp":
                chosen = _with_head(spec, settings, checkpoint, topology)
            memory = plan(chosen, settings.model_copy(update={"speculative_method": method}))
            _require_little_loss(memory.capacity, plain.capacity, spec, settings)
        except StartupError as error:
            obstacle = str(error)
        if not (obstacle := max(topology.share(f"drafts by {method}", obstacle))):
            most = memory.capacity.drafts_that_fit(1)
            logger.info("Drafting up to %d tokens from %s.%s", most, source, reasons)
            logger.info("Memory plan, with drafts: %s", memory)
            return chosen, memory
        reasons += f" Not from {source}: {obstacle}"
    logger.info("No tokens are drafted, unless --speculative-method asks for them.%s", reasons)
    return spec, plain


def _with_head(
    spec: ModelSpec, settings: Settings, checkpoint: Checkpoint | None, topology: Topology
) -> ModelSpec:
    """Switch the head on, and raise whatever its loading would."""
    if spec.draft is None:
        raise StartupError("The model has none.")
    if checkpoint and not any(name.startswith(f"{spec.draft_root}.") for name in checkpoint.names):
        raise StartupError("The checkpoint lacks its weights.")
    if any(isinstance(each.op, MoeSpec) and each.op != spec.moe for each in spec.draft.sublayers):
        raise StartupError("Its experts are unlike the model's.")
    spec = replace(spec, runs_draft=True)
    spec.check_layout(settings.layout)
    if checkpoint is not None:
        spec = with_cache_scales(spec, checkpoint)
    model = declare_model(spec, spec.part(topology.layout, topology.world.rank), checkpoint)
    if checkpoint is not None:
        match_weights(model, checkpoint)
    return spec


def _require_little_loss(
    drafting: Capacity, plain: Capacity, spec: ModelSpec, settings: Settings
) -> None:
    whole = plain.max_model_len == spec.context(settings.max_model_len)
    all_run = plain.max_sequences == settings.max_num_seqs
    for what, ours, theirs, share in (
        ("the context", drafting.max_model_len, plain.max_model_len, whole or _LEAST_CONTEXT),
        ("a step's tokens", drafting.max_step_tokens, plain.max_step_tokens, 1),
        ("the sequences", drafting.max_sequences, plain.max_sequences, all_run or _LEAST_KEPT),
        ("the cache's tokens", drafting.cache_tokens, plain.cache_tokens, _LEAST_KEPT),
        ("the states", drafting.num_states, plain.num_states, _LEAST_KEPT),
    ):
        if ours < share * theirs:
            raise StartupError(f"Its memory would cut {what} from {theirs:,} to {ours:,}.")
