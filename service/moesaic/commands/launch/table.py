"""What becomes of each flag of `vllm serve`, as of vLLM 0.33, and of older ones still in use.

In a list of flags, `name` is on or off, `name=` takes a value and `name=+` several. Among refused
flags, `name=a|b` passes with those values, which ask for nothing, and so does any `--no-` form.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal

from moesaic.commands.flags import takes_several
from moesaic.commands.launch import values
from moesaic.commands.launch.flag import Apply, Flag, Launch
from moesaic.commands.launch.values import TUNING, chooses, same_as, sets
from moesaic.core.settings import CLUSTER_SETTINGS, Settings

# Other spellings. Some stand for one key of a flag that takes JSON.
ALIASES = {
    "-ac": "attention-config",
    "-asc": "api-server-count",
    "-cc": "compilation-config",
    "-dc": "diffusion-config",
    "-dcp": "decode-context-parallel-size",
    "-dp": "data-parallel-size",
    "-dpa": "data-parallel-address",
    "-dpb": "data-parallel-backend",
    "-dpe": "data-parallel-external-lb",
    "-dph": "data-parallel-hybrid-lb",
    "-dpl": "data-parallel-size-local",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-dpn": "data-parallel-rank",
    "-dpp": "data-parallel-rpc-port",
    "-dpr": "data-parallel-start-rank",
    "-ep": "enable-expert-parallel",
    "-n": "nnodes",
    "-O": "optimization-level",
    "-pcp": "prefill-context-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-q": "quantization",
    "-r": "node-rank",
    "-sc": "speculative-config",
    "-tp": "tensor-parallel-size",
    "--device-memory-utilization": "gpu-memory-utilization",
    "--num-speculative-tokens": "speculative-config.num_speculative_tokens",
    "--override-pooler-config": "pooler-config",
    "--rope-scaling": "hf-overrides.rope_scaling",
    "--rope-theta": "hf-overrides.rope_theta",
    "--spec-method": "speculative-config.method",
    "--spec-model": "speculative-config.model",
    "--spec-tokens": "speculative-config.num_speculative_tokens",
    "--speculative-model": "speculative-config.model",
}

_OWN_FILES = "Moesaic reads all of a model's files from one place. Put them in one folder."
_CLUSTER = "Across machines, Moesaic runs on a Ray cluster: see docs/deployment.md."

# Any other flag that has the name of one of our settings sets it.
_HONOURED: dict[str, Apply] = {
    "admin-key=+": values.admin_key,
    "all2all-backend=": values.all2all_backend,
    "api-key=+": values.api_key,
    "api-server-count=": sets("routers"),
    "disable-log-requests": values.no_request_log,
    "enable-log-requests": sets("log_requests"),
    "eplb-config=": values.eplb_config,
    "hf-token=": values.hf_token,
    "kv-cache-dtype=": values.kv_cache_dtype,
    "limit-mm-per-prompt=": values.limit_mm_per_prompt,
    "load-format=": chooses(
        "load_format",
        {"auto": "hf", "safetensors": "fastsafetensors runai_streamer instanttensor", "dummy": ""},
        "Convert the weights to safetensors.",
    ),
    "logging-config=": values.logging_config,
    "max-model-len=": values.max_model_len,
    "max-num-batched-tokens=": values.max_num_batched_tokens,
    "mm-processor-kwargs=": values.mm_processor_kwargs,
    "profiler-config=": values.profiler_config,
    "quantization=": values.quantization,
    "shutdown-timeout=": values.shutdown_timeout,
    "speculative-config=": values.speculative_config,
    "task=": values.task,
    "tool-call-parser=": values.tool_call_parser,
}

# These change nothing, unless their value asks for what we lack.
_CHECKED: dict[str, Apply] = {
    "data-parallel-size-local=": same_as("data-parallel-size", "1", _CLUSTER),
    "hf-config-path=": same_as("model", "", _OWN_FILES),
    "media-io-kwargs=": values.media_io_kwargs,
    "reasoning-parser=": values.reasoning_parser,
    "reasoning-parser-plugin=": values.reasoning_parser_plugin,
    "structured-outputs-config=": values.structured_outputs_config,
    "weight-transfer-config=": values.weight_transfer_config,
    "tokenizer=": same_as("model", "", _OWN_FILES),
    "tokenizer-revision=": same_as("revision", "main", _OWN_FILES),
}

_ACCEPTED = {
    "no code of a model's ever runs.": "trust-remote-code code-revision=",
    "a request may always set an image's least and most pixels.": "trust-request-mm-kwargs",
    "Moesaic always does this.": """
        async-scheduling enable-auto-tool-choice enable-chunked-prefill enable-ep-weight-filter
        enable-prompt-tokens-details enable-reasoning enable-request-id-headers
        interleave-mm-strings scheduler-reserve-full-isl""",
    "each request draws its own seed. For answers that repeat, send `seed` with it.": "seed=",
    "windows stay on. A --max-model-len within the window has the same effect.": """
        disable-sliding-window""",
    "requests run by `priority`, then mostly in order of arrival.": "scheduling-policy=",
    "a message's parts are passed in the form that the template takes.": """
        chat-template-content-format=""",
    "there are no pages of docs, and /openapi.json needs a key like any route.": """
        disable-fastapi-docs enable-offline-docs""",
    "Moesaic's log has --log-level, --log-format and --log-requests, and no user's text.": """
        aggregate-engine-logging disable-access-log-for-endpoints= disable-log-stats
        disable-uvicorn-access-log enable-log-deltas enable-logging-iteration-details
        fail-on-environ-validation jit-monitor-mode= jit-monitor-verbose log-config-file=
        log-error-stack max-log-len= use-tqdm-on-load uvicorn-log-level= watchdog-config=""",
    "Moesaic has metrics and spans of its own: see docs/monitoring.md.": """
        collect-detailed-traces=+ cudagraph-metrics custom-histogram-buckets=
        enable-layerwise-nvtx-tracing enable-mfu-metrics enable-server-load-tracking
        kv-cache-metrics kv-cache-metrics-sample= show-hidden-metrics-for-version=""",
    "`moesaic serve` starts, connects and replaces its ranks itself, on this machine.": """
        cpu-distributed-timeout-seconds= data-parallel-address= data-parallel-backend=
        data-parallel-rpc-port= data-parallel-supervisor-port= distributed-executor-backend=
        distributed-timeout-seconds= dp-supervisor-probe-failure-threshold=
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= enable-fault-tolerance
        fault-tolerance-config= master-addr= master-port= worker-use-ray""",
    TUNING: """
        attention-backend= attention-config= compilation-config= cuda-graph-sizes=+
        cudagraph-capture-sizes=+ disable-cascade-attn
        enable-flashinfer-autotune gdn-prefill-backend= guided-decoding-backend= ir-op-priority=
        kernel-config= linear-backend= max-cudagraph-capture-size= max-seq-len-to-capture=
        model-impl= moe-backend= monokernel optimization-level= performance-mode=
        sparse-indexer-topk-backend= use-fp64-gumbel

        block-size= disable-hybrid-kv-cache-manager enable-cumem-allocator
        enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint
        mamba-backend= mamba-block-size= mamba-cache-dtype= mamba-cache-mode=
        mamba-cache-philox-rounds= mamba-ssm-cache-dtype= mamba-ssu-algorithm=
        prefix-cache-retention-interval= prefix-caching-hash-algo= prefix-match-unit=
        enable-extensible-kv-cache swap-space= use-v2-block-manager

        disable-chunked-mm-input long-prefill-token-threshold=
        long-prefill-token-threshold-adaptive max-long-partial-prefills= max-num-active-seqs=
        max-num-partial-prefills= max-num-scheduled-tokens= ngram-prompt-lookup-max=
        ngram-prompt-lookup-min= num-lookahead-slots= num-scheduler-steps= preemption-mode=
        prefill-schedule-interval= scheduler-delay-factor= watermark=

        dbo-prefill-token-threshold=
        disable-nccl-for-dp-synchronization dp-sync-interval= enable-batch-sharded-sampling
        enable-shm-tensor-arena eplb-log-balancedness eplb-window-size=
        expert-placement-strategy= numa-bind numa-bind-cpus=+ numa-bind-nodes=+ ubatch-size=

        ignore-patterns=+ max-parallel-loading-workers= model-loader-extra-config=
        safetensors-load-strategy= safetensors-prefetch-block-size=
        safetensors-prefetch-num-threads=

        disable-frontend-multiprocessing renderer-num-workers= sse-keep-alive-interval=
        stream-interval= tokenizer-pool-size=

        disable-mm-preprocessor-cache mm-device-do-normalize mm-encoder-attn-backend=
        mm-encoder-tp-mode= mm-hasher-algorithm= mm-ipc-gpu-memory-gb= mm-processor-cache-gb=
        mm-processor-cache-type= mm-processor-device= mm-shm-cache-max-object-size-mb=
        mm-tensor-ipc= shm-tensor-arena-slot-mb= shm-tensor-arena-slots= skip-mm-profiling""",
    "belongs to a model or a feature that Moesaic lacks, and asks for nothing by itself.": """
        allow-deprecated-quantization cohere-format= cohere-is-reasoning-model
        enable-flash-late-interaction enable-hc-sp engram-config=
        kda-decode-backend= kda-prefill-backend= kv-sharing-fast-prefill pt-load-map-location=
        replayssm-buffer-len= swa-bounded-replay use-replayssm video-pruning-method=
        video-pruning-rate=

        cp-kv-cache-interleave-size= cpu-offload-params=+ dcp-comm-backend=
        dcp-kv-cache-interleave-size= dcp-q-replicate elastic-ep-max-dp-size=
        enable-nccl-comm-suspend mm-encoder-fp8-scale-path=
        mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-path= offload-backend=
        offload-num-in-group= offload-params=+ offload-prefetch-step= sleep-mode-backend=
        sleep-mode-offload-cudagraph sleep-preserve-parameter-names=+
        checkpoint-prepare-on-startup

        enable-mixed-moe-lora-format enable-moe-shared-loras enable-tower-connector-lora
        max-lora-cls-labels=""",
    "all adapters stay in host memory, in the model's type, and each is cut as its layer is.": """
        fully-sharded-loras lora-dtype= max-cpu-loras= specialize-active-lora""",
}

_PROXY = "Put a proxy in front for that."
_LOWER = "Use more GPUs, or --quantization fp8."

# What we lack, the nearest thing that we have, and the flags that ask for it.
LACKED = (
    ("prompt adapters, and adapters chosen by a request's media", "It has --lora-modules.",
     "default-mm-loras= enable-prompt-adapter prompt-adapters=+"),
    ("diffusion models", "It serves causal decoders.", "diffusion-config="),
    ("pipeline parallelism", "Use --tensor-parallel-size, or -dp with --enable-expert-parallel.",
     "pipeline-parallel-size=1"),
    ("context parallelism", "More shards, with --data-parallel-size, give more cache.",
     "decode-context-parallel-size=1 prefill-context-parallel-size=1"),
    ("a command for each node", _CLUSTER,
     """headless nnodes=1 node-rank=0 data-parallel-rank= data-parallel-start-rank=0
     data-parallel-external-lb data-parallel-hybrid-lb data-parallel-multi-port-external-lb"""),
    ("resizing a group", "On a cluster, max_groups adds whole groups.", "enable-elastic-ep"),
    ("offloading weights", _LOWER, "cpu-offload-gb=0|0.0 offload-group-size=0"),
    ("sharing or publishing the KV cache",
     "It has --prefill-groups, and --kv-offloading-size for its own host tier.",
     "kv-transfer-config= kv-events-config= kv-offloading-backend=native"),
    ("serving a model's stages apart", "Each group runs the whole model.",
     "ec-transfer-config= ec-manager-config= mm-encoder-only enable-scale-out"),
    ("a cache size in bytes or blocks", "Pass --kv-cache-tokens.",
     "kv-cache-memory-bytes= num-gpu-blocks-override="),
    ("finer choices of precision", "It has --quantization fp8 and --kv-cache-dtype fp8.",
     """quantization-config= calculate-kv-scales kv-cache-dtype-skip-layers=+
     mm-encoder-attn-dtype="""),
    ("Mistral's and other formats of config and tokenizer", "Serve the Hugging Face form.",
     "config-format=auto|hf tokenizer-mode=auto|hf|slow|deepseek_v32|deepseek_v4"),
    ("a mode without a tokenizer", "Send token ids as `prompt`, with `return_token_ids`.",
     "skip-tokenizer-init tokens-only return-tokens-as-token-ids"),
    ("embeddings as input", "Send text, token ids or images.",
     "enable-prompt-embeds enable-mm-embeds"),
    ("reading images from its own disk", "Send them as data: URLs.", "allowed-local-media-path="),
    ("plug-ins", "It loads no code but its own.",
     """additional-config={} io-processor-plugin= logits-processor-pattern= logits-processors=+
     model-class-overrides={} scheduler-cls= tool-parser-plugin= worker-cls=auto
     worker-extension-cls="""),
    ("middleware", _PROXY, "middleware=+"),
    ("client certificates, a choice of ciphers and reloading certificates",
     "It has --ssl-certfile and --api-key. " + _PROXY,
     "ssl-ca-certs= ssl-cert-reqs=0 ssl-ciphers= enable-ssl-refresh"),
    ("finer rules for browsers", "It has --allowed-origins, and uses no cookies.",
     'allow-credentials allowed-methods=["*"]|* allowed-headers=["*"]|*'),
    ("a Unix socket, a path prefix and a choice of limits on headers", _PROXY,
     "uds= root-path=/ h11-max-header-count= h11-max-incomplete-event-size="),
    ("serving gRPC on --port", "VllmEngine is always served on --grpc-port.", "grpc"),
    ("a queue limit in requests or tokens", "Pass --max-queued-seqs.",
     "max-num-queued-reqs= max-num-queued-tokens="),
    ("a flag that picks GPUs", "Set CUDA_VISIBLE_DEVICES.", "device-ids="),
    ("other kinds and limits of logprobs", "A request gets up to 20 of the model's own.",
     "max-logprobs=20 logprobs-mode=raw_logprobs"),
    ("templates from clients", "Pass --chat-template.", "trust-request-chat-template"),
    ("server-wide rules for tools", "A request decides, with `tools` and `strict`.",
     "exclude-tools-when-tool-choice-none tool-strict-level=auto tool-server="),
    ("server-wide rules for reasoning", "It has --default-chat-template-kwargs.",
     "reasoning-config= reasoning-effort-map= anthropic-disabled-thinking-effort=auto"),
    ("server-wide changes to replies", "A request can ask for usage, with `stream_options`.",
     """enable-force-include-usage response-role=assistant fingerprint-mode=none|full|hash
     fingerprint-value= watermark-config="""),
    ("the engine's details in replies", "--log-requests logs each request's timings.",
     """aux-output-config= enable-per-request-metrics enable-trace-replay
     per-request-spec-decode-metrics=none return-sampling-mask"""),
    ("/tokenizer_info", "It has /tokenize and /detokenize.", "enable-tokenizer-info-endpoint"),
    ("logging of users' text", "--log-requests logs all but that.", "enable-log-outputs"),
    ("profiling with Nsight", "It has --torch-profiler-dir.", "ray-workers-use-nsight"),
)  # fmt: skip


def _flags(
    listed: str, verdict: Literal["honoured", "accepted", "refused"], apply: Apply
) -> Iterator[tuple[str, Flag]]:
    for entry in listed.split():
        name, equals, rest = entry.partition("=")
        yield name, Flag("many" if rest == "+" else "one" if equals else "nothing", verdict, apply)


def _accepting(why: str) -> Apply:
    return lambda launch, flag, _: launch.note(flag, why)


def _refusing(entry: str, feature: str, nearest: str) -> Apply:
    harmless = ["", "None", *entry.partition("=")[2].removeprefix("+").split("|")]

    def apply(launch: Launch, flag: str, value: Any) -> None:
        if value and re.sub(r"\s", "", str(value)) not in harmless:
            launch.refuse(flag, f"Moesaic lacks {feature}. {nearest}")

    return apply


def _all_flags() -> Iterator[tuple[str, Flag]]:
    for name, field in Settings.model_fields.items():
        if name not in CLUSTER_SETTINGS:
            ending = "" if field.annotation is bool else "=+" if takes_several(name) else "="
            yield from _flags(name.replace("_", "-") + ending, "honoured", sets(name))
    for entry, apply in _HONOURED.items():
        yield from _flags(entry, "honoured", apply)
    for entry, apply in _CHECKED.items():
        yield from _flags(entry, "accepted", apply)
    for why, listed in _ACCEPTED.items():
        yield from _flags(listed, "accepted", _accepting(why))
    for feature, nearest, listed in LACKED:
        for entry in listed.split():
            yield from _flags(entry, "refused", _refusing(entry, feature, nearest))


FLAGS = dict(_all_flags())
