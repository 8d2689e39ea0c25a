"""Finds an adapter's two files, pins them by content and reads its config. It imports no torch."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from moesaic.checkpoint.hub import download
from moesaic.checkpoint.other_formats import ADAPTER_FILE, MERGE, refuse_lfs_pointers
from moesaic.core.adapters import Adapter
from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "adapter_model.safetensors"
_FILES = ADAPTER_FILE, WEIGHTS_FILE
# These make something else than two factors added to the base's own matrix.
_VARIANTS = """
    use_dora lora_bias use_qalora use_bdlora alora_invocation_tokens layer_replication
    arrow_config kasa_config trainable_token_indices""".split()  # noqa: SIM905
# PEFT changes the base's weights as it loads an adapter that began like this.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
# These concern only training, or say what the tensors show anyway.
_UNREAD = """
    auto_mapping base_model_name_or_path bias corda_config astra_config ensure_weight_tying
    eva_config exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform loftq_config lora_dropout lora_ga_config megatron_config megatron_core
    modules_to_save monteclora_config peft_type peft_version qalora_group_size revision
    runtime_config target_modules task_type velora_config""".split()  # noqa: SIM905


class LoraConfig(BaseModel):
    """The keys of PEFT's config that enter the arithmetic, with its defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] = {}
    alpha_pattern: dict[re.Pattern[str], float] = {}
    target_parameters: list[str] = []

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        power = 0.5 if self.use_rslora else 1
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return float(alpha / self.rank(module) ** power)


def _by_pattern(values: dict[re.Pattern[str], Any], module: str, default: float) -> Any:
    """A pattern matches the end of a module's name, from a dot on."""
    for key, value in values.items():
        if re.fullmatch(rf"(?:.*\.)?(?:{key.pattern})", module):
            return value
    return default


class AdapterFiles(NamedTuple):
    config: LoraConfig
    weights: bytes


@contextmanager
def about_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"The adapter {name}: {error}") from None


def pin_adapter(path: str, settings: Settings) -> Adapter:
    """Find the files, download them if need be, and refuse what the config alone rules out."""
    folder, commit = _locate(path, None, settings)
    config, weights = _read(folder)
    if (rank := _parse(config, warn=True).r) > settings.max_lora_rank:
        raise StartupError(f"its rank is {rank}, and --max-lora-rank is {settings.max_lora_rank}.")
    where = path if commit else str(folder)
    return Adapter(path=where, commit=commit, digest=_digest(config, weights))


def read_adapter(adapter: Adapter, settings: Settings) -> AdapterFiles:
    config, weights = _read(_locate(adapter.path, adapter.commit, settings)[0])
    if _digest(config, weights) != adapter.digest:
        raise StartupError(
            f"{adapter.path} no longer holds the files that were loaded, or not on every node."
        )
    return AdapterFiles(_parse(config, warn=False), weights)


def _locate(path: str, commit: str | None, settings: Settings) -> tuple[Path, str | None]:
    try:
        local = Path(path).expanduser()
        is_folder, exists = local.is_dir(), local.exists()
    except (OSError, RuntimeError) as error:  # too long a name, or an unknown user's home
        raise StartupError(f"{path[:200]} is no folder: {error}") from None
    if is_folder and commit is None:
        return local.resolve(), None
    if exists and commit is None:
        raise StartupError(f"{path} is a file. Name the folder that holds {ADAPTER_FILE}.")
    folder = download(path, commit, _FILES, settings.download_dir)
    return folder, folder.name


def _read(folder: Path) -> list[bytes]:
    if not (folder / WEIGHTS_FILE).exists() and (folder / "adapter_model.bin").exists():
        raise StartupError(
            "its weights are a pickle, which can run code and is never read. If you trust it, "
            "load it with PEFT and call save_pretrained, which writes safetensors."
        )
    refuse_lfs_pointers(folder, _FILES)
    try:
        return [(folder / name).read_bytes() for name in _FILES]
    except OSError as error:
        raise StartupError(f"cannot read {error.filename}: {error.strerror}.") from None


def _digest(config: bytes, weights: bytes) -> str:
    """Of every byte, since two adapters with one digest would share cached pages."""
    hasher = hashlib.sha256(hashlib.sha256(config).digest())
    hasher.update(weights)
    return hasher.hexdigest()[:32]


def _parse(data: bytes, *, warn: bool) -> LoraConfig:
    try:
        keys = {name: value for name, value in json.loads(data).items() if value is not None}
    except (ValueError, AttributeError):
        raise StartupError(f"{ADAPTER_FILE} is not a JSON object.") from None
    if (kind := keys.get("peft_type", "LORA")) != "LORA":
        raise StartupError(f"its peft_type is {kind}, and only LORA is served.")
    for name in filter(keys.get, _VARIANTS):
        raise StartupError(f"it sets {name}, and only plain LoRA is served. {MERGE}")
    if (start := str(keys.get("init_lora_weights")).lower()).startswith(_CHANGES_BASE):
        raise StartupError(
            f"it began by {start}, which changes the base's weights too. Save it with PEFT's "
            f"path_initial_model_for_weight_conversion. Or: {MERGE}"
        )
    unknown = sorted(filter(keys.get, keys.keys() - {*_UNREAD, *LoraConfig.model_fields}))
    if unknown and warn:
        logger.warning("An adapter has keys that are unknown, and ignored: %s", unknown)
    try:
        return LoraConfig.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"{first['loc'][0]} in {ADAPTER_FILE}: {first['msg']}.") from None
