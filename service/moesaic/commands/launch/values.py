"""Turns the values of vLLM's flags into settings. A ValueError refuses the flag."""

import json
import re
from decimal import Decimal
from typing import Any, get_args

from moesaic.commands.launch.flag import Apply, Launch
from moesaic.core.quantization import FLAG_ALIASES, QuantizationFlag
from moesaic.core.setting_fields import MAX_STEP_TOKENS, ToolCallParser
from moesaic.core.settings import DTYPE_ALIASES
from moesaic.core.step import MAX_DRAFTS
from moesaic.router.api.keys import ADMIN_KEYS_VARIABLE, KEYS_VARIABLE, VLLM_KEY_VARIABLE

TUNING = "tunes a part of vLLM that Moesaic does in its own way."
_THINK_PARSERS = (
    *("deepseek_r1", "deepseek_v3", "deepseek_v4", "gemma4", "glm45", "glm47", "kimi_k2"),
    *("minimax_m2", "minimax_m2_append_think", "mistral", "nano_v3", "nemotron_v3"),
    *("openai_gptoss", "qwen3", "super_v3", "ultra_v3"),
)
_NEMOTRONS_PLUGIN = re.compile(r"(.*/)?(nano|super|ultra)_v3_reasoning_parser\.py")
_NO_VIDEO = "Moesaic takes no video or audio, and refuses a request that has any."


def json_object(value: Any) -> dict[str, Any]:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError("must be a JSON object.")
    return value


def count(value: Any) -> int:
    """Read a number. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if not (
        match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", str(value).replace("_", "").strip())
    ):
        raise ValueError(f"{value} is no number, such as 32768, 32k or 32K.")
    number, unit = Decimal(match[1]), match[2]
    if unit:
        number *= (1000 if unit.islower() else 1024) ** (1 + "kmg".index(unit.lower()))
    if number % 1:
        raise ValueError(f"{value} is no whole number.")
    return int(number)


def sets(name: str) -> Apply:
    return lambda launch, _, value: launch.settings.update({name: value})


def chooses(name: str, ours: dict[str, str], otherwise: str) -> Apply:
    """Make a flag that picks a setting's value. `ours` has vLLM's names for each value."""

    def apply(launch: Launch, _: str, value: str) -> None:
        matches = [own for own, names in ours.items() if value.lower() in (own, *names.split())]
        if not matches:
            raise ValueError(f"Moesaic lacks {value}. {otherwise}")
        launch.settings[name] = matches[0]

    return apply


def same_as(other: str, default: str, reason: str) -> Apply:
    def apply(launch: Launch, _: str, value: str) -> None:
        if value.rstrip("/") != str(launch.given.get(other, default)).rstrip("/"):
            raise ValueError(reason)

    return apply


def task(launch: Launch, flag: str, value: str) -> None:
    """Older releases have this in place of --runner and --convert."""
    if value.lower() in ("auto", "generate"):
        launch.settings["runner"] = value
        return
    # An embedding model scores too, so the checkpoint decides what `score` converts it to.
    kinds = {"embed": "embedding", "classify": "", "auto": "score"}
    chooses("convert", kinds, "It has generate, embed, classify and score.")(launch, flag, value)
    launch.settings["runner"] = "pooling"


quantization = chooses(
    "quantization",
    {
        own: " ".join(alias for alias, meant in FLAG_ALIASES.items() if meant == own)
        for own in get_args(QuantizationFlag)
    },
    "It reads FP8, MXFP4, NVFP4 and INT4, such as AWQ and GPTQ, and needs no flag for them.",
)
tool_call_parser = chooses(
    "tool_call_parser",
    dict.fromkeys(get_args(ToolCallParser), "")
    | {"hermes": "qwen3_json", "qwen3_coder": "qwen3_xml", "llama3_json": "llama4_json"},
    f"It has {', '.join(get_args(ToolCallParser))}.",
)
_cache_dtype = chooses(
    "kv_cache_dtype",
    {"auto": "bfloat16 float16", "fp8": "fp8_e4m3 fp8_ds_mla"},
    "The nearest is fp8, which is E4M3.",
)


def kv_cache_dtype(launch: Launch, flag: str, value: str) -> None:
    _cache_dtype(launch, flag, value)
    if value.lower().endswith("float16"):
        dtype = str(launch.given.get("dtype", "auto")).lower()
        if DTYPE_ALIASES.get(dtype, dtype) not in ("auto", value.lower()):
            raise ValueError("a cache that is not fp8 has the type of --dtype. Make the two agree.")
        launch.note(flag, "a cache that is not fp8 has the model's type, which --dtype sets.")


def all2all_backend(launch: Launch, flag: str, value: str) -> None:
    ours = {"allgather_reducescatter": "collective", "naive": "collective"}.get(value, value)
    if value.startswith(("deepep", "pplx", "mori", "moonep", "nixl", "flashinfer_")):
        launch.note(flag, "Moesaic takes FlashInfer's or NCCL EP's, and else collectives.")
        ours = "auto"
    launch.settings["all2all_backend"] = ours


def max_model_len(launch: Launch, _: str, value: str) -> None:
    fits = value.strip().lower() in ("-1", "auto")  # which is our default
    launch.settings["max_model_len"] = None if fits else count(value)


def max_num_batched_tokens(launch: Launch, flag: str, value: str) -> None:
    launch.settings["max_num_batched_tokens"] = min(count(value), MAX_STEP_TOKENS)
    if count(value) > MAX_STEP_TOKENS:
        launch.note(flag, f"a step has at most {MAX_STEP_TOKENS} tokens. Prompts run in chunks.")


def shutdown_timeout(launch: Launch, _: str, value: str) -> None:
    launch.settings["drain_timeout"] = max(count(value), 1)


def no_request_log(launch: Launch, _: str, value: bool) -> None:
    launch.settings["log_requests"] = not value


def api_key(launch: Launch, _: str, keys: list[str]) -> None:
    launch.variables |= {KEYS_VARIABLE: " ".join(keys), VLLM_KEY_VARIABLE: None}


def admin_key(launch: Launch, _: str, keys: list[str]) -> None:
    launch.variables[ADMIN_KEYS_VARIABLE] = " ".join(keys)


def profiler_config(launch: Launch, flag: str, value: Any) -> None:
    config = _stated(value)
    if config.pop("profiler", "torch") != "torch":
        raise ValueError("Moesaic has only torch's profiler.")
    if folder := config.pop("torch_profiler_dir", None):
        launch.settings["torch_profiler_dir"] = folder
    _note_rest(launch, flag, config, "a trace has torch's default contents.")


def weight_transfer_config(launch: Launch, flag: str, value: Any) -> None:
    if _stated(value).get("backend", "nccl") not in ("nccl", "disk"):
        raise ValueError("Moesaic takes weights over NCCL, or from a folder.")
    launch.note(flag, "the routes for new weights exist whenever --admin-key is set.")


def hf_token(launch: Launch, _: str, token: str) -> None:
    if token.lower() == "false":
        launch.variables["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
    elif token.lower() not in ("", "true"):  # these mean the one that is saved
        launch.variables["HF_TOKEN"] = token


_TEXT_METHODS = ("ngram", "ngram_gpu", "suffix")


def speculative_config(launch: Launch, flag: str, value: Any) -> None:
    if value in ("", "None", "null", "{}"):
        return
    config = {key.replace("-", "_"): each for key, each in _stated(value).items()}
    model = str(config.pop("model", launch.given.get("model")))
    own = model == str(launch.given.get("model"))
    guess = "ngram" if not own and model.strip("[]") in _TEXT_METHODS else ""
    method = str(config.pop("method", guess)).lower()
    if method in _TEXT_METHODS:
        launch.settings["speculative_method"] = "ngram"
    elif method.endswith("mtp") and own:
        launch.settings["speculative_method"] = "mtp"
    elif method in ("eagle3", "dflash", "dspark", ""):  # a drafter's config names its method
        named = {"method": method, "model": not own and model}
        named["revision"] = config.pop("revision", None)
        launch.settings |= {f"speculative_{key}": each for key, each in named.items() if each}
    else:
        raise ValueError(
            f"Moesaic lacks drafts from {'a draft model' if method.endswith('mtp') else method}. "
            'It has the methods "mtp", with the checkpoint\'s own head, "eagle3", "dflash", '
            '"dspark", "ngram" and "suffix".'
        )
    if config.get("rejection_sample_method") in ("synthetic", "fly"):  # these change the text
        raise ValueError("Moesaic keeps a draft only if the model samples it too.")
    if config.pop("parallel_drafting", False) is True and method == "eagle3":
        raise ValueError("Moesaic lacks parallel_drafting for eagle3.")
    if "num_speculative_tokens" in config:
        tokens = count(config.pop("num_speculative_tokens"))
        launch.settings["speculative_tokens"] = min(tokens, MAX_DRAFTS)
        if tokens > MAX_DRAFTS:
            launch.note(flag, f"at most {MAX_DRAFTS} tokens are drafted. The answers are the same.")
    _note_rest(launch, flag, config, TUNING)


def eplb_config(launch: Launch, flag: str, value: Any) -> None:
    config = _stated(value)
    for key, name in (
        ("num_redundant_experts", "num_redundant_experts"),
        ("step_interval", "eplb_step_interval"),
    ):
        if key in config:
            launch.settings[name] = config.pop(key)
    _note_rest(launch, flag, config, TUNING)


def limit_mm_per_prompt(launch: Launch, flag: str, value: Any) -> None:
    if isinstance(value, str) and re.match(r"\w+=", value):  # the older image=5,video=5
        value = dict(pair.strip().partition("=")[::2] for pair in value.split(","))
    for kind, limit in _stated(value).items():
        most = limit.get("count") if isinstance(limit, dict) else limit  # its sizes are hints
        if kind not in ("image", "video", "audio", "vision_chunk"):
            raise ValueError(f"has {kind}, which is not image, video or audio.")
        if most is None:
            continue
        if kind == "image":
            images = count(most)
            launch.settings |= {"max_images": images} if images else {"language_model_only": True}
        elif count(most):
            launch.note(f"{flag}.{kind}", _NO_VIDEO)


def mm_processor_kwargs(launch: Launch, flag: str, value: Any) -> None:
    config = _stated(value)
    config |= _stated(config.pop("images_kwargs", {}))
    edges = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}  # areas, to Qwen
    config |= {edges.get(key, key): x for key, x in _stated(config.pop("size", {})).items()}
    for key, setting in config.items():
        if key in edges.values():
            launch.settings[key] = count(setting)
        elif key == "max_soft_tokens":
            launch.settings["max_image_tokens"] = count(setting)
        elif re.search("video|audio|frames|fps", key):
            launch.note(f"{flag}.{key}", _NO_VIDEO)
        elif key in ("use_fast", "device"):
            launch.note(f"{flag}.{key}", TUNING)
        else:
            known = "min_pixels, max_pixels and max_soft_tokens"
            raise ValueError(f"Moesaic lacks {key}. It has {known}.")


def media_io_kwargs(launch: Launch, flag: str, value: Any) -> None:
    config = _stated(value)
    if config.pop("image", None):
        raise ValueError("Moesaic has no options for decoding images. Convert them in the client.")
    _note_rest(launch, flag, config, _NO_VIDEO)


def structured_outputs_config(launch: Launch, flag: str, value: Any) -> None:
    config = _stated(value)
    if parser := config.pop("reasoning_parser", None):
        reasoning_parser(launch, f"{flag}.reasoning_parser", str(parser))
    for key, setting in config.items():
        if setting and key not in ("backend", "disable_fallback", "disable_any_whitespace"):
            raise ValueError(f"Moesaic lacks {key}. A grammar holds as written, after reasoning.")
    _note_rest(launch, flag, config, "llguidance enforces every grammar, with compact JSON.")


def reasoning_parser(launch: Launch, flag: str, name: str) -> None:
    ours = "reasoning is returned apart whenever the chat template has tags for it."
    if name.lower() not in ("", "none", *_THINK_PARSERS):
        raise ValueError(f"Moesaic lacks {name}. Without the flag, {ours}")
    launch.note(flag, ours)


def reasoning_parser_plugin(launch: Launch, flag: str, path: str) -> None:
    if _NEMOTRONS_PLUGIN.fullmatch(path):
        launch.note(flag, "the file is not read. Moesaic parses Nemotron's reasoning itself.")
    elif path not in ("", "None"):
        raise ValueError("Moesaic lacks plug-ins. It loads no code but its own.")


def logging_config(launch: Launch, _: str, value: Any) -> None:
    for key, setting in _stated(value).items():
        if key not in (names := {"log_level": "log_level", "formatter": "log_format"}):
            raise ValueError(f"Moesaic lacks {key}. It has --log-level and --log-format.")
        launch.settings[names[key]] = setting


def _stated(value: Any) -> dict[str, Any]:
    return {key: each for key, each in json_object(value).items() if each is not None}


def _note_rest(launch: Launch, flag: str, config: dict[str, Any], text: str) -> None:
    for key in config:
        launch.note(f"{flag}.{key}", text)
