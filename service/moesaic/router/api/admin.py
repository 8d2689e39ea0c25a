"""The routes that change the server, with vLLM's names and fields."""

from pydantic import Field

from moesaic.router.api import rollouts
from moesaic.router.api.action import Action, Fields
from moesaic.router.api.adapter import Json
from moesaic.router.control import actions
from moesaic.router.router import Router


class ResetPrefixCache(Fields):
    """Forget all that is cached. Open requests are computed again."""

    hints = frozenset({"reset_running_requests", "reset_external"})


async def _reset_prefix_cache(router: Router, _: ResetPrefixCache) -> Json:
    await actions.reset_prefix_cache(router.control)
    return {"success": True}


class StartProfile(Fields):
    """Start torch's profiler on every rank."""


async def _start_profile(router: Router, _: StartProfile) -> Json:
    await actions.start_profile(router.control)
    return {}


class StopProfile(Fields):
    """Stop the profiler, and write each rank's trace to --torch-profiler-dir."""


async def _stop_profile(router: Router, _: StopProfile) -> Json:
    await actions.stop_profile(router.control)
    return {}


class LoadLoraAdapter(Fields):
    """Serve a LoRA adapter, from a folder on every node or from the hub."""

    hints = frozenset({"is_3d_lora_weight"})  # its tensors show that

    lora_name: str = Field(min_length=1, max_length=1024)
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False


async def _load_lora_adapter(router: Router, fields: LoadLoraAdapter) -> Json:
    await router.adapters.load(fields.lora_name, fields.lora_path, replace=fields.load_inplace)
    return {"message": f"Success: LoRA adapter '{fields.lora_name}' added successfully."}


class UnloadLoraAdapter(Fields):
    """Stop serving an adapter. Its open requests finish."""

    hints = frozenset({"lora_int_id"})

    lora_name: str


async def _unload_lora_adapter(router: Router, fields: UnloadLoraAdapter) -> Json:
    await router.adapters.unload(fields.lora_name)
    return {"message": f"Success: LoRA adapter '{fields.lora_name}' removed successfully."}


ACTIONS = (
    Action("/v1/load_lora_adapter", "LoadLoraAdapter", LoadLoraAdapter, _load_lora_adapter),
    Action("/v1/unload_lora_adapter", "UnloadLoraAdapter", UnloadLoraAdapter, _unload_lora_adapter),
    Action("/reset_prefix_cache", "ResetPrefixCache", ResetPrefixCache, _reset_prefix_cache),
    Action("/start_profile", "StartProfile", StartProfile, _start_profile),
    Action("/stop_profile", "StopProfile", StopProfile, _stop_profile),
    *rollouts.ACTIONS,
)
