"""What can be refused before any GPU is reserved, and before any weights are downloaded."""

from pathlib import Path

from moesaic.core.settings import Settings
from moesaic.weights.config import config_for


def check_model(settings: Settings, folder: Path) -> None:
    config = config_for(settings, folder)
    settings.context_within(config.max_positions)
    settings.layout.check(config)
