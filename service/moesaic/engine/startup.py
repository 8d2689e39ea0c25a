"""From settings to a runner that is ready to serve."""

import logging
from dataclasses import dataclass

import torch

from moesaic.core.errors import StartupError
from moesaic.core.model_config import ModelConfig
from moesaic.core.settings import Settings
from moesaic.kernels.backends import CompileCounter, require_kernels
from moesaic.models.decoder import Decoder
from moesaic.runner.memory import MemoryPlan, memory_budget, plan_memory
from moesaic.runner.runner import Runner
from moesaic.runner.warmup import WarmupReport, warm_up
from moesaic.weights.checkpoint import Checkpoint
from moesaic.weights.config import count_real_tokens, read_config
from moesaic.weights.hub import locate_model
from moesaic.weights.loading import load_weights, randomize_weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ReadyRank:
    runner: Runner
    memory: MemoryPlan
    warmup: WarmupReport
    compiles: CompileCounter


def start_rank(settings: Settings) -> ReadyRank:
    """Do the checks that cost nothing first, so that most errors come at once."""
    folder = locate_model(settings.model, with_weights=False)
    config = read_config(folder)
    device = choose_device(settings)
    dtype = choose_dtype(settings, config, device)
    require_kernels(device)
    budget = memory_budget(device, settings.gpu_memory_utilization)
    memory = plan_memory(config, settings, dtype, budget, on_gpu=device.type == "cuda")
    logger.info("Memory plan: %s", memory)
    if settings.max_model_len is None and memory.capacity.max_model_len < config.max_positions:
        logger.warning(
            "The context is cut from %d tokens to what the cache holds. For more, %s.",
            config.max_positions,
            "raise --gpu-memory-utilization or lower --max-num-seqs"
            if device.type == "cuda" and settings.kv_cache_tokens is None
            else "raise --kv-cache-tokens",
        )
    real_tokens = count_real_tokens(folder, config)
    compiles = CompileCounter(device)
    try:
        logger.info("Loading %s on %s, in %s", config.architecture, device, str(dtype)[6:])
        model = Decoder(config).allocate(device, dtype)
        if settings.load_format == "dummy":
            randomize_weights(model)
        else:
            load_weights(model, Checkpoint(locate_model(settings.model, with_weights=True)))
        runner = Runner(model, memory.capacity, real_tokens)
        return ReadyRank(runner, memory, warm_up(runner, memory.buckets), compiles)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"The GPU ran out of memory under this plan: {memory} Lower --gpu-memory-utilization."
        ) from None


def choose_device(settings: Settings) -> torch.device:
    if settings.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if settings.device == "cuda":
        raise StartupError(f"--device is cuda, but torch {torch.__version__} sees no GPU.")
    return torch.device("cpu")


def choose_dtype(settings: Settings, config: ModelConfig, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        dtype: torch.dtype = getattr(torch, settings.dtype)
        return dtype
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if config.dtype == "float16" else torch.bfloat16
