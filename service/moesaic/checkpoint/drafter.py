"""Finds and reads the drafter that the settings name. It imports no torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from moesaic.checkpoint.hub import locate_model
from moesaic.checkpoint.revision import of_drafter, same_files
from moesaic.core.errors import StartupError
from moesaic.core.json_files import read_json
from moesaic.core.settings import Settings
from moesaic.core.step import MAX_DRAFTS
from moesaic.models.drafters import drafter_spec
from moesaic.models.spec import ModelSpec


@contextmanager
def about_drafter(name: str) -> Iterator[None]:
    """Name the drafter in a refusal, which would otherwise seem to be about the model."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"The drafter {name}: {error}") from None


def with_drafter(spec: ModelSpec, settings: Settings) -> ModelSpec:
    """Give the model the drafter of these settings, if any. Raise unless that fits."""
    if (own := of_drafter(settings)) is None:
        if (method := settings.speculative_method) not in (None, "mtp", "ngram"):
            raise StartupError(f"--speculative-method {method} needs --speculative-model.")
        return spec
    with about_drafter(own.model):
        folder = locate_model(own, with_weights=False)
        with same_files(own, folder, on_rank=True):
            drafter = drafter_spec(read_json(folder / "config.json"), spec)
        if settings.speculative_method not in (None, drafter.method):
            raise StartupError(
                f"its method is {drafter.method}, and not {settings.speculative_method}."
            )
    drafter = drafter.drafting(settings.speculative_tokens or min(drafter.drafts, MAX_DRAFTS))
    model = replace(drafter.model, fp8_cache=spec.fp8_cache)
    return replace(spec, drafter=replace(drafter, model=model))


def locate_target(
    settings: Settings, locate: Callable[..., Path] = locate_model
) -> tuple[Settings, Path]:
    """Find the model's folder. A `speculators` drafter stands for its target, as in vLLM."""
    folder = locate(settings, with_weights=False)
    config = read_json(folder / "config.json")
    if "speculators_config" not in config:
        return settings, folder
    match config["speculators_config"]:
        case {"verifier": {"name_or_path": str(target)}} if not settings.speculative_model:
            moved: dict[str, object] = {"model": target, "revision": None}
            moved["served_model_name"] = settings.served_model_name or settings.model
            if settings.speculative_tokens != 0:
                moved["speculative_model"] = settings.model
                moved["speculative_revision"] = settings.revision
            with about_drafter(settings.model):
                settings = settings.model_copy(update=moved)
                return settings, locate(settings, with_weights=False)
    raise StartupError(
        f"{settings.model} is a drafter. Name its target, and pass it as --speculative-model."
    )
