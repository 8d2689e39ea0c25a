"""From settings to a runner that is ready to serve."""

import logging
import socket
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from moesaic.checkpoint.adapter_layout import AdapterLayout
from moesaic.checkpoint.cache_scales import with_cache_scales, with_scales_of_one
from moesaic.checkpoint.config import config_for, read_config
from moesaic.checkpoint.declaration import declare_model
from moesaic.checkpoint.drafter import locate_target
from moesaic.checkpoint.hub import locate_model
from moesaic.checkpoint.loader import load_weights, randomize_weights, untie_if_stored_apart
from moesaic.checkpoint.pooling_weights import load_dense
from moesaic.checkpoint.revision import fingerprint, same_files, weights_digest
from moesaic.checkpoint.safetensors import Checkpoint
from moesaic.checkpoint.tokenizer_files import tokenizer_file
from moesaic.core.errors import StartupError
from moesaic.core.rank_info import ALONE, RankInfo
from moesaic.core.settings import Settings
from moesaic.engine.adapters import AdapterLibrary
from moesaic.engine.control import RankControl
from moesaic.engine.copies import FollowerCopies, LeaderCopies
from moesaic.engine.default_drafts import with_default_drafts
from moesaic.engine.drafter_startup import loaded_drafter, with_checked_drafter
from moesaic.engine.profiler import Profiler
from moesaic.engine.rank import ReadyRank
from moesaic.engine.sleep import Sleep
from moesaic.engine.tier_size import start_tier, tier_bytes
from moesaic.engine.transfer_startup import start_transfers
from moesaic.engine.updates import Updates
from moesaic.engine.weights import Drafts, LiveWeights, Origin
from moesaic.host.heap import return_large_blocks_when_freed
from moesaic.kernels.backends import CompileCounter, require_fp8, require_kernels
from moesaic.layers.decoder import Decoder
from moesaic.layers.linear import Matrix
from moesaic.models.spec import ModelSpec
from moesaic.parallel.choice import (
    Choice,
    StandIns,
    choose_backend,
    modelled_backend,
    start_dispatcher,
)
from moesaic.parallel.dispatch import Dispatcher
from moesaic.parallel.fused_sums import start_fused_sums
from moesaic.parallel.placement import Placement
from moesaic.parallel.topology import Topology, join
from moesaic.quant.formats import token_format
from moesaic.runner.adapters import Adapters
from moesaic.runner.balancer import Balancer
from moesaic.runner.budget import memory_budget
from moesaic.runner.memory import MemoryPlan, plan_memory
from moesaic.runner.runner import Halves, Runner
from moesaic.runner.transport import require_nixl
from moesaic.runner.warmup import warm_up
from moesaic.text.tokenizer import GrammarVocabulary, count_real_tokens, read_grammar_vocabulary

logger = logging.getLogger(__name__)


def start_rank(
    settings: Settings,
    rank_info: RankInfo = ALONE,
    store_socket: socket.socket | None = None,
    runner_type: type[Runner] = Runner,
    stand_ins: StandIns | None = None,
) -> ReadyRank:
    """Join the group, plan the memory, load the model and warm it up.

    The checks that cost nothing come first, so that most errors come at once. All the ranks of a
    group call this together. Rank 0 brings the socket at `rank_info.store`.
    """
    settings, folder = locate_target(settings)
    with same_files(settings, folder, on_rank=True):
        spec = config_for(settings, folder)
        published = read_config(folder, settings.hf_overrides, language_model_only=True)
        published = replace(published, pooling=spec.pooling)
        real_tokens, vocabulary = count_real_tokens(folder, spec), None
        if tokenizer_file(folder):
            vocabulary = read_grammar_vocabulary(folder, spec.eos_token_ids, spec.vocab_size)
    spec.check_layout(settings.layout)
    if spec.unknown_keys and rank_info.rank == 0:
        logger.warning(
            "config.json has keys that Moesaic does not know for %s, and that are ignored: %s. "
            "If the model's own code reads one, its answers may differ.",
            spec.architecture,
            ", ".join(spec.unknown_keys),
        )
    if stand_ins is None and len(rank_info.nodes) != settings.layout.size:
        raise StartupError(f"{settings.layout} needs a group of ranks. `moesaic serve` starts one.")
    device = choose_device(settings, rank_info.device_index)
    dtype = choose_dtype(settings, spec, device)
    require_kernels(device)
    if settings.prefill_groups:
        require_nixl()
    if spec.fp8_cache:
        require_fp8(device)
    if spec.vision and device.type == "cuda":  # on the CPU it would slow every tensor
        return_large_blocks_when_freed()
    budget = memory_budget(device, settings.gpu_memory_utilization, rank_info.ranks_on_node)
    on_gpu = device.type == "cuda"
    if spec.pooling and settings.kv_offloading_size is None:  # few inputs come a second time
        settings = settings.model_copy(update={"kv_offloading_size": 0})
    host_bytes = tier_bytes(settings, rank_info.ranks_on_node, on_gpu=on_gpu)
    budget -= 0 if on_gpu else host_bytes
    layout, asked = spec.in_step(settings.layout), settings.all2all_backend
    if stand_ins is None:
        topology = join(rank_info, layout, device, store_socket, settings.startup_timeout)
        routed = torch.empty((0, spec.routed_size), dtype=dtype, device=device)
        choice = choose_backend(asked, topology, routed)
    else:
        topology = stand_ins.topology(layout)
        sizes = dtype.itemsize, spec.routed_size, stand_ins.gpus_per_node
        choice = Choice(modelled_backend(asked, layout, *sizes))
    settings = settings.model_copy(update={"all2all_backend": choice.backend})
    # Ranks must have the same buckets and limits, so the poorest sets the plan.
    budget = min(topology.share("budget", budget))
    host_bytes = min(topology.share("host tier", host_bytes))
    plan = partial(plan_memory, dtype=dtype, budget=budget, on_gpu=on_gpu)
    memory = plan(spec, settings)
    logger.info("Memory plan%s: %s", " of each rank" * (len(rank_info.nodes) > 1), memory)
    if settings.max_model_len is None and memory.capacity.max_model_len < spec.max_positions:
        logger.warning(
            "The context is cut from %d tokens to what the cache holds. For more, %s%s.",
            spec.max_positions,
            "raise --gpu-memory-utilization or lower --max-num-seqs"
            if on_gpu and settings.kv_cache_tokens is None
            else "raise --kv-cache-tokens",
            ", or pass --language-model-only if you send no images" * bool(spec.vision),
        )
    if memory.capacity.max_model_len > spec.max_positions:
        logger.warning(
            "--max-model-len is over the %d tokens in config.json. "
            "Check that the model was trained for it.",
            spec.max_positions,
        )
    if with_weights := settings.load_format != "dummy":
        locate_model(settings, with_weights=True)
    try:
        with same_files(settings, folder, on_rank=True, with_weights=with_weights) as files:
            revision = _agreed(fingerprint(published, files), topology, folder)
            digest = weights_digest(folder, files) if with_weights else None
            checkpoint = Checkpoint(folder) if with_weights else None
            if checkpoint is not None:
                spec = with_cache_scales(untie_if_stored_apart(spec, checkpoint), checkpoint)
                spec = with_checked_drafter(spec, settings, checkpoint, topology)
                if (exact := plan(spec, settings, checkpoint=checkpoint)) != memory:
                    memory = exact
                    logger.info("Memory plan, by the tensors in the checkpoint: %s", memory)
            else:  # scales that suit random weights could clip those of a later update
                spec = with_scales_of_one(spec)
            if settings.drafts_by_default and not spec.pooling:
                plan = partial(plan, checkpoint=checkpoint)
                spec, memory = with_default_drafts(
                    spec, memory, settings, plan, checkpoint, topology
                )
            elif method := settings.asked_drafter:
                most = memory.capacity.drafts_that_fit(1)
                logger.info("Drafting up to %d tokens by %s, as asked.", most, method)
            model = declare_model(spec, spec.part(topology.layout, topology.world.rank), checkpoint)
            sleep = Sleep(device, enabled=settings.enable_sleep_mode)
            _load_model(model, checkpoint, device, dtype, sleep)
            if model.pooling_head is not None:
                load_dense(model.pooling_head, folder, device)
            del checkpoint, plan  # closes the files
        return _make_ready(
            model,
            settings,
            topology,
            choice,
            memory,
            host_bytes,
            real_tokens,
            vocabulary,
            Origin(folder, published, revision, digest),
            sleep,
            runner_type,
            stand_ins,
        )
    except torch.OutOfMemoryError:
        raise StartupError(
            f"The GPU ran out of memory under this plan: {memory} Lower --gpu-memory-utilization."
        ) from None


def _agreed(revision: str, topology: Topology, folder: Path) -> str:
    """Return the revision if all ranks have it. The deploying node may have pinned no weights."""
    revisions = topology.share("revision", revision)
    if others := [rank for rank, each in enumerate(revisions) if each != revisions[0]]:
        raise StartupError(
            f"Ranks 0 and {others[0]} found different models in {folder}. "
            "It must hold the same files on every node."
        )
    return revision


def _load_model(
    model: Decoder,
    checkpoint: Checkpoint | None,
    device: torch.device,
    dtype: torch.dtype,
    sleep: Sleep,
) -> None:
    formats = (each.format for each in model.modules() if isinstance(each, Matrix))
    names = {scheme.name for each in formats for scheme in each.shares() if scheme.quantized}
    quantized = " and ".join(sorted(names))
    types = str(dtype).removeprefix("torch.") + f" with {quantized} weights" * bool(quantized)
    logger.info("Loading %s on %s, in %s", model.spec.architecture, device, types)
    with sleep.allocating("weights"):
        model.allocate(device, dtype)
    if checkpoint is None:
        randomize_weights(model)
    else:
        load_weights(model, checkpoint)


def _make_ready(
    model: Decoder,
    settings: Settings,
    topology: Topology,
    choice: Choice,
    memory: MemoryPlan,
    host_bytes: int,
    real_tokens: int,
    vocabulary: GrammarVocabulary | None,
    origin: Origin,
    sleep: Sleep,
    runner_type: type[Runner],
    stand_ins: StandIns | None,
) -> ReadyRank:
    moe, like, layout = model.spec.moe, model.embedding, topology.layout
    compiles, revision = CompileCounter(like.device), origin.revision
    placement = balancer = None
    if moe and layout.spreads_experts:
        experts, layers = moe.routing.experts, model.spec.moe_layers
        placement = Placement(experts, layers, layout, topology.world.rank, like.device)
    formats = (each.experts.down.format for each in model.each_moe())
    routed = like.new_empty((0, model.spec.routed_size))
    tokens = token_format(formats, routed, moe.routing.top_k if moe else 0)
    most = memory.capacity.max_step_tokens
    if stand_ins is None:
        twins = settings.enable_dbo
        dispatcher = start_dispatcher(choice, topology, placement, most, tokens, twins=twins)
        start_fused_sums(topology, like[:0], most, wanted=not settings.disable_custom_all_reduce)
    else:
        experts = moe.routing.experts if moe else 0
        dispatcher = stand_ins.dispatcher(topology, placement, most, tokens, experts)
    drafter = loaded_drafter(model, settings)
    with sleep.allocating("kv_cache"):
        runner = runner_type(
            model, memory.capacity, real_tokens, topology.shard, dispatcher, drafter
        )
        if settings.enable_lora:
            sites = AdapterLayout(model.spec, model.part, settings)
            runner.adapters = Adapters(sites, model, memory.capacity, placement)
    control = RankControl(topology)
    library = AdapterLibrary(runner.adapters, settings, control.gather) if runner.adapters else None
    if settings.enable_dbo:
        runner.halves = _halves(settings, dispatcher)
    copier = start_tier(runner, settings, host_bytes)
    # Each rank would fit its own scales, and no other group could then read its pages.
    warmup = warm_up(runner, memory.buckets, fits_scales=not settings.prefill_groups)
    if placement is not None:
        interval = settings.eplb_step_interval if layout.balances else None
        balancer = Balancer(model, placement, topology, interval)
    topology.heartbeat.exchanges = 0
    copies, links, heartbeat = None, topology.links, topology.heartbeat
    if copier is not None:
        copier.memory.start_pinning(is_serving=lambda: heartbeat.step > 1)
        transfers = None
        if settings.prefill_groups:
            transfers = start_transfers(runner, copier, settings, topology, revision)
        copies = (
            FollowerCopies(copier, links.leader, transfers)
            if links.leader
            else LeaderCopies(copier, links.followers, transfers)
        )
    sleep.runner, weights = runner, LiveWeights(runner, origin, settings)
    control.parts += [sleep, weights, Drafts(runner), *([library] if library else [])]
    control.do_task = Updates(weights, topology.world.rank, like.device).do
    control.parts.append(Profiler(settings.torch_profiler_dir, topology.rank_info.rank))
    return ReadyRank(
        runner,
        topology,
        balancer,
        memory,
        warmup,
        compiles,
        vocabulary,
        revision,
        copies,
        control,
        library,
    )


def _halves(settings: Settings, dispatcher: Dispatcher) -> Halves | None:
    if settings.enforce_eager or (twin := dispatcher.twin()) is None:
        logger.warning(
            "--enable-dbo has no effect. It needs graphs, and an all-to-all by NCCL EP, "
            "or by collectives with --tensor-parallel-size 1."
        )
        return None
    logger.info(
        "Decode steps of %d rows or more run in halves", settings.dbo_decode_token_threshold
    )
    return Halves(twin, settings.dbo_decode_token_threshold)


def choose_device(settings: Settings, index: int = 0) -> torch.device:
    if settings.device != "cpu" and torch.cuda.is_available():
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    if settings.device == "cuda":
        raise StartupError(f"--device is cuda, but torch {torch.__version__} sees no GPU.")
    return torch.device("cpu")


def choose_dtype(settings: Settings, spec: ModelSpec, device: torch.device) -> torch.dtype:
    if settings.dtype == "float16" and not spec.fits_float16:
        raise StartupError(f"{spec.architecture} overflows in float16. Pass --dtype bfloat16.")
    if settings.dtype != "auto":
        dtype: torch.dtype = getattr(torch, settings.dtype)
        return dtype
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if spec.dtype == "float16" and spec.fits_float16 else torch.bfloat16
