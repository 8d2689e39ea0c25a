"""What can be refused before any GPU is reserved, and before any weights are downloaded."""

import logging
from pathlib import Path

from moesaic.checkpoint.config import config_for
from moesaic.checkpoint.drafter import about_drafter
from moesaic.checkpoint.hub import check_weights, locate_model
from moesaic.checkpoint.other_formats import ADAPTER_FILE
from moesaic.checkpoint.revision import of_drafter
from moesaic.cluster.vllm_variables import check_vllm_variables
from moesaic.core.settings import Settings
from moesaic.router.request.generation_config import GenerationConfig

logger = logging.getLogger(__name__)


def check_model(settings: Settings, folder: Path) -> None:
    check_vllm_variables(settings)
    spec = config_for(settings, folder)
    spec.context(settings.max_model_len)
    for own in settings.roles:
        spec.check_layout(own.layout)
    GenerationConfig.read(settings, folder)
    if settings.load_format != "dummy":
        check_weights(settings, folder)
        if drafter := of_drafter(settings):
            with about_drafter(drafter.model):
                check_weights(drafter, locate_model(drafter, with_weights=False))
        if (folder / ADAPTER_FILE).exists():
            logger.warning(
                "The adapter in %s is not applied, unless it was merged.", settings.model
            )
