"""Turns a launch line into settings, or into one error that names all that is wrong with it."""

import logging
import os
from collections.abc import Sequence
from typing import get_args

from moesaic.commands.launch.flag import Launch
from moesaic.commands.launch.table import FLAGS
from moesaic.commands.launch.words import read_words
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings

logger = logging.getLogger(__name__)


def read_launch(words: Sequence[str]) -> Launch:
    """Read a launch line. It raises nothing, so the log can be set up before a fault is told."""
    launch = Launch()
    read_words(words, launch)
    level = os.environ.get("VLLM_LOGGING_LEVEL", "").lower()
    if level in get_args(Settings.model_fields["log_level"].annotation):
        launch.settings["log_level"] = level
    for name, value in launch.given.items():
        flag = f"--no-{name}" if value is False else f"--{name}"
        try:
            FLAGS[name].apply(launch, flag, value)
        except ValueError as error:
            launch.refuse(flag, str(error))
    return launch


def settings_of(launch: Launch) -> Settings:
    problems = lines_of(launch.refusals)
    try:
        settings = Settings.parse({"model": "MODEL"} | launch.settings)
    except StartupError as error:
        problems.append(str(error))
    if "model" not in launch.given and not problems:
        problems.append("Name a model: moesaic serve MODEL. `--help` lists the flags.")
    if len(problems) > 1:
        raise StartupError("\n  ".join([f"This line has {len(problems)} faults:", *problems]))
    if problems:
        raise StartupError(problems[0])
    return settings


def take_effect(launch: Launch) -> Settings:
    """Return a line's settings, after logging its notes and setting its variables."""
    settings = settings_of(launch)
    for line in lines_of(launch.notes):
        logger.warning("%s", line)
    for name, value in launch.variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    return settings


def lines_of(flags_by_text: dict[str, list[str]]) -> list[str]:
    return [f"{', '.join(flags)}: {text}" for text, flags in flags_by_text.items()]
