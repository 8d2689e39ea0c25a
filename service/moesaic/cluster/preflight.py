"""What can be refused before any GPU is reserved, and before any weights are downloaded."""

from pathlib import Path

from moesaic.core.settings import Settings
from moesaic.weights.config import read_config


def check_model(settings: Settings, folder: Path) -> None:
    config = read_config(folder, language_model_only=settings.language_model_only)
    config = settings.model_to_run(config)
    settings.context_within(config.max_positions)
    settings.layout.check(config)
