"""Keeps a rank's weights at those of the server's state."""

import logging
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from moesaic.checkpoint.loader import randomize_weights, some_of
from moesaic.checkpoint.revision import weights_digest
from moesaic.checkpoint.update import Update, require_same_config, require_updatable
from moesaic.core.control import ServerState, Source
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.engine.control import Change
from moesaic.models.spec import ModelSpec
from moesaic.runner.runner import Runner

logger = logging.getLogger(__name__)

_Key = tuple[int, Source | None]  # a folder may come again, with changes that its digest misses


class Origin(NamedTuple):
    """The model that a rank has started with."""

    folder: Path
    published: ModelSpec
    revision: str
    digest: str | None  # of its weights, unless they are random


class LiveWeights:
    """A rank's weights are its origin's, with those of the latest update in their place."""

    def __init__(self, runner: Runner, origin: Origin, settings: Settings) -> None:
        self._runner, self._origin, self._settings = runner, origin, settings
        self._loaded: _Key | None = 0, None  # None once a sleep has discarded them
        self._updated: dict[int, str] = {}  # the latest update's `held`

    def folder_of(self, source: Source) -> Path:
        if source.received:
            store = self._settings.received_weights_dir or tempfile.gettempdir()
            return Path(store).expanduser() / source.folder
        return Path(source.folder) if source.folder else self._origin.folder

    def inspect(self, source: Source) -> Source:
        return source.model_copy(update={"digest": weights_digest(self._existing(source))})

    def prepare(self, old: ServerState, new: ServerState) -> Change | None:
        key, is_new = self._key(new), self._key(new) != self._key(old)
        if "weights" in new.asleep:
            update = self._open(key) if is_new else None
            return partial(self._note, update, discarded=new.sleep_level == 2)
        # An update often comes between the two halves of a wake, and would load them again.
        if key == self._loaded or ("kv_cache" in new.asleep and not is_new):
            return None
        update = self._open(key)
        lacks_origin = update is None or (self._loaded is None and bool(update.omitted))
        return partial(self._load, key, self._open_origin() if lacks_origin else None, update)

    def _key(self, state: ServerState) -> _Key:
        weights = state.weights_of(self._origin.revision)
        return weights.number, weights.source

    def _existing(self, source: Source) -> Path:
        if (folder := self.folder_of(source)).is_dir():
            return folder
        if source.received:
            raise StartupError(
                f"A node has none of the trainer's weights in {folder}. Send them (again), or "
                "let all nodes share --received-weights-dir."
            )
        raise StartupError(f"{folder} is not a folder on every node.")

    def _open(self, key: _Key) -> Update | None:
        if (source := key[1]) is None:
            return None
        model, folder = self._runner.model, self._existing(source)
        require_updatable(model)
        require_same_config(folder, self._origin.published, self._settings.hf_overrides)
        # What a trainer leaves out stays as it was, which will not do if that is random.
        whole = not source.received or self._origin.digest is None
        update = Update(model, folder, source.digest, whole=whole)
        if stale := [name for number, name in self._updated.items() if number in update.omitted]:
            raise StartupError(
                f"The update lacks {some_of(stale)}, which the one before it changed. "
                "Each must hold all that differs from the model that the server started with."
            )
        return update

    def _open_origin(self) -> Change:
        model, (folder, _, _, digest) = self._runner.model, self._origin
        if digest is None:
            return partial(randomize_weights, model)
        return Update(model, folder, digest, whole=True).load

    def _note(self, update: Update | None, *, discarded: bool) -> None:
        self._updated = update.held if update else self._updated
        self._loaded = None if discarded else self._loaded

    def _load(self, key: _Key, load_origin: Change | None, update: Update | None) -> None:
        began = time.perf_counter()
        if load_origin:
            load_origin()
        if update:
            update.load()
        self._loaded, self._updated = key, update.held if update else {}
        logger.info("Loaded the weights in place, in %.2f s.", time.perf_counter() - began)


class Drafts:
    """Keeps what drafts remember from outliving the cache. It must follow the weights."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def prepare(self, old: ServerState, new: ServerState) -> Change | None:
        due = new.cache_key != old.cache_key or old.asleep
        return self._runner.start_over if due and not new.asleep else None
