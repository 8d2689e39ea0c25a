"""The one settings model behind the command line and the Serve application's arguments."""

import re
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, Self

from pydantic import PrivateAttr, ValidationError, field_validator, model_validator

from moesaic.core.errors import StartupError
from moesaic.core.layout import Layout
from moesaic.core.quantization import FLAG_ALIASES
from moesaic.core.setting_fields import SettingFields
from moesaic.core.shard import Role
from moesaic.core.step import MAX_DRAFTS
from moesaic.core.vision_config import Scaling, Sizing, VisionConfig

DTYPE_ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
    "fp8_e4m3": "fp8",
}
TLS_VARIABLE = "MOESAIC_TLS_FILE"
# On a cluster, these belong in this part of the Serve config, or elsewhere.
SERVE_OPTIONS = {
    "host": "http_options",
    "port": "http_options",
    "grpc_port": "grpc_options",
    "ssl_certfile": f"the head's environment, as {TLS_VARIABLE}",
    "ssl_keyfile": f"the head's environment, as part of {TLS_VARIABLE}",
}
# These need a Ray cluster, so `moesaic serve` has no flags for them.
CLUSTER_SETTINGS = frozenset(
    {
        "max_groups",
        "target_queue_depth",
        "target_utilization",
        "upscale_delay",
        "downscale_delay",
        "max_surge_percent",
        "router_nodes",
    }
)
SERVER_SETTINGS = CLUSTER_SETTINGS | {
    *SERVE_OPTIONS,
    "routers",
    "drain_timeout",
    "log_format",
    "log_level",
    "log_requests",
    "otlp_traces_endpoint",
    "allowed_origins",
    "default_chat_template_kwargs",
    "generation_config",
    "override_generation_config",
    "gateway_metrics",
    "max_request_mib",
    "max_images",
    "allowed_media_domains",
    "chat_template",
    "tool_call_parser",
    "max_queued_seqs",
    "max_retries",
    "recovery_timeout",
    "prefill_groups",
    "prefill_config",
    "prefill_threshold",
}
GROUP_SETTINGS = frozenset(
    {
        "tensor_parallel_size",
        "data_parallel_size",
        "enable_expert_parallel",
        "groups",
        "all2all_backend",
        "enable_dbo",
        "dbo_decode_token_threshold",
        "disable_custom_all_reduce",
        "enable_eplb",
        "num_redundant_experts",
        "eplb_step_interval",
        "step_timeout",
        "placement_timeout",
        "startup_timeout",
    }
)
# What `prefill_config` may set. Anything else could change what a page means.
_OF_A_ROLE = (GROUP_SETTINGS | CLUSTER_SETTINGS) - {"groups", "router_nodes"} | {
    "max_num_seqs",
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "kv_cache_tokens",
    "kv_offloading_size",
    "state_slots",
    "image_cache_tokens",
    "enforce_eager",
}


class Settings(SettingFields):
    """Checks the fields against each other, and applies them to a model."""

    _prefills: bool = PrivateAttr(default=False)

    @model_validator(mode="before")
    @classmethod
    def _no_switch_for_a_number(cls, values: Any) -> Any:
        """Refuse a boolean for any other type: YAML's `on` and `no` would pass for 1 and 0."""
        for name, field in cls.model_fields.items():
            if isinstance(values.get(name), bool) and field.annotation is not bool:
                raise StartupError(f"Invalid settings. {name}: is not an on/off setting")
        return values

    @field_validator(
        "device",
        "dtype",
        "kv_cache_dtype",
        "load_format",
        "runner",
        "convert",
        "log_format",
        "log_level",
        "speculative_method",
        "all2all_backend",
        "tool_call_parser",
        mode="before",
    )
    @classmethod
    def _one_spelling(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return DTYPE_ALIASES.get(value.lower(), value.lower())

    @field_validator("speculative_method", mode="before")
    @classmethod
    def _one_method_for_text(cls, value: Any) -> Any:
        return "ngram" if str(value).lower() == "suffix" else value

    @field_validator("quantization", mode="before")
    @classmethod
    def _our_name(cls, value: Any) -> Any:
        return FLAG_ALIASES.get(value.lower(), value.lower()) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _experts_are_spread(self) -> Self:
        for asked, flag in (
            (self.enable_eplb, "--enable-eplb"),
            (self.num_redundant_experts, "--num-redundant-experts"),
            (self.all2all_backend == "flashinfer", "--all2all-backend flashinfer"),
            (self.all2all_backend == "nccl_ep", "--all2all-backend nccl_ep"),
        ):
            if asked and not self.layout.spreads_experts:
                raise StartupError(f"{flag} needs --enable-expert-parallel and at least two ranks.")
        return self

    @model_validator(mode="after")
    def _method_has_tokens(self) -> Self:
        if self.speculative_method not in (None, "mtp") and self.speculative_tokens == 0:
            raise StartupError(
                f"--speculative-method needs --speculative-tokens, from 1 to {MAX_DRAFTS}."
            )
        return self

    @model_validator(mode="after")
    def _drafter_is_used(self) -> Self:
        if self.speculative_model and self.asked_drafter in (None, "mtp", "ngram"):
            raise StartupError(
                "--speculative-model needs the method eagle3, dflash or dspark, "
                "and at least one token. Leave both out, and its config decides."
            )
        return self

    @model_validator(mode="after")
    def _offloading_has_a_cache(self) -> Self:
        if self.kv_offloading_size and not self.enable_prefix_caching:
            raise StartupError("--kv-offloading-size needs the prefix cache, which is off.")
        return self

    @model_validator(mode="after")
    def _conversion_pools(self) -> Self:
        if self.runner == "generate" and self.convert in ("embed", "classify"):
            raise StartupError(f"--convert {self.convert} needs --runner pooling.")
        return self

    @model_validator(mode="after")
    def _adapters_have_names(self) -> Self:
        if self.lora_modules and not self.enable_lora:
            raise StartupError("--lora-modules needs --enable-lora.")
        for name in dict(self.lora_modules).keys() & self.model_names:
            raise StartupError(f"--lora-modules gives an adapter the model's name, {name}.")
        return self

    @model_validator(mode="after")
    def _key_has_a_certificate(self) -> Self:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile.")
        return self

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.max_groups is not None and self.max_groups < self.groups:
            raise StartupError(f"max_groups is {self.max_groups}, below groups, at {self.groups}.")
        if self.routers < self.router_nodes:
            raise StartupError(
                f"routers is {self.routers}, below router_nodes, at {self.router_nodes}."
            )
        return self

    @model_validator(mode="after")
    def _roles_can_swap_pages(self) -> Self:
        if self.prefill_config and not self.prefill_groups:
            raise StartupError("--prefill-config needs --prefill-groups.")
        if self.prefill_groups and (self.kv_offloading_size == 0 or not self.enable_prefix_caching):
            raise StartupError(
                "--prefill-groups moves pages through the prefix cache's host tier. "
                "Leave prefix caching on, and --kv-offloading-size above 0."
            )
        if self.prefill_config:
            self._for_prefill()
        return self

    def _for_prefill(self) -> Self:
        own = _by_name(self.prefill_config)
        for key in sorted(own.keys() - _OF_A_ROLE):
            raise StartupError(
                f"prefill_config cannot set {key}. It takes {', '.join(sorted(_OF_A_ROLE))}."
            )
        own = {"groups": self.prefill_groups, "max_groups": None, "prefill_config": {}} | own
        try:
            parsed = Settings.parse(
                {key: getattr(self, key) for key in Settings.model_fields} | own
            )
        except StartupError as error:
            raise StartupError(f"With prefill_config: {error}") from None
        settings = self.model_copy(update={key: getattr(parsed, key) for key in own})
        settings._prefills = True
        return settings

    @property
    def prefill_keys(self) -> set[str]:
        return set(_by_name(self.prefill_config))

    @property
    def role(self) -> Role:
        if not self.prefill_groups:
            return ""
        return "prefill" if self._prefills else "decode"

    @property
    def roles(self) -> list[Self]:
        """The settings of each kind of group: these, and then any prefill groups'."""
        return [self, self._for_prefill()] if self.role == "decode" else [self]

    @property
    def layout(self) -> Layout:
        tp, dp = self.tensor_parallel_size, self.data_parallel_size
        redundant = self.num_redundant_experts
        if redundant is None:
            redundant = tp * dp if self.enable_eplb else 0
        return Layout(tp, dp, self.enable_expert_parallel, redundant, self.enable_eplb)

    @property
    def asked_drafter(self) -> str | None:
        """The method of drafting that was asked for, if any."""
        if self.speculative_tokens == 0:
            return None
        if self.speculative_model:
            return self.speculative_method or "a drafter"
        return self.speculative_method or ("mtp" if self.speculative_tokens else None)

    @property
    def drafts_by_default(self) -> bool:
        return self.speculative_tokens is None and self.asked_drafter is None

    @property
    def model_name(self) -> str:
        return self.model_names[0]

    @property
    def model_names(self) -> tuple[str, ...]:
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))

    def vision_to_run(self, vision: VisionConfig | None) -> VisionConfig | None:
        if vision is None or self.language_model_only:
            return None
        if self.min_pixels or self.max_pixels:
            vision = replace(vision, sizing=self._scaling(vision.sizing))
        return vision.within(self.max_image_tokens) if self.max_image_tokens else vision

    def _scaling(self, own: Sizing) -> Scaling:
        if not isinstance(own, Scaling):
            raise StartupError(
                "--min-pixels and --max-pixels do not suit a model that sizes images by tokens "
                "or cuts them into squares. Pass --max-image-tokens."
            )
        most = self.max_pixels or own.max_pixels
        if self.min_pixels and self.min_pixels > most:
            raise StartupError(f"--min-pixels is {self.min_pixels}, above the most, {most}.")
        return Scaling(self.min_pixels or min(own.min_pixels, most), most)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate what a user typed, and raise one readable StartupError if it is wrong."""
        try:
            return cls.model_validate(_by_name(values))
        except ValidationError as error:
            problems = []
            for detail in error.errors():
                key, problem = str(detail["loc"][0]), detail["msg"]
                if detail["type"] == "extra_forbidden":
                    [nearest] = get_close_matches(_snake_case(key), cls.model_fields, n=1, cutoff=0)
                    problem = f"no such setting; the nearest is {nearest}"
                problems.append(f"{key}: {problem}")
            raise StartupError("Invalid settings. " + "; ".join(problems)) from None


def _by_name(values: Mapping[str, Any]) -> dict[str, Any]:
    typed: dict[str, Any] = {}
    for key, value in values.items():
        if (name := str(key).replace("-", "_").lstrip("_")) in typed:
            raise StartupError(f"Invalid settings. {name}: is given twice")
        if value is not None or name not in Settings.model_fields:  # a key left empty is not set
            typed[name] = value
    return typed


def _snake_case(key: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower()
