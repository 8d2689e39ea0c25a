"""Each setting's type, default and help."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from moesaic.core.quantization import QuantizationFlag
from moesaic.core.setting_types import Hosts, JsonObject, LoraModules, Names, Origins, Words
from moesaic.core.step import MAX_DRAFTS

ToolCallParser = Literal[
    "auto",
    "hermes",
    "qwen3_coder",
    "granite",
    "llama3_json",
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "deepseek_v4",
    "kimi_k2",
    "openai",
    "gemma4",
    "glm45",
    "glm47",
    "minimax_m2",
    "mistral",
]
MAX_STEP_TOKENS = 65536


class SettingFields(BaseModel):
    """Each field is a key of a Serve config, and most are flags of `moesaic serve` too."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    model: str = Field(min_length=1, description="A name on the Hugging Face hub, or a folder.")
    served_model_name: Names | None = Field(
        default=None, description="The model's names in the APIs. Default: MODEL."
    )
    revision: str | None = Field(
        default=None, min_length=1, description="A branch, tag or commit on the hub. Default: main."
    )
    download_dir: str | None = Field(
        default=None,
        min_length=1,
        description="Where hub models are kept. Default: the hub's cache.",
    )
    hf_overrides: JsonObject = Field(
        default={}, description="A JSON object, whose values replace those of config.json."
    )
    runner: Literal["auto", "generate", "pooling"] = Field(
        default="auto",
        description="pooling serves embeddings or scores, and no text. auto takes it for a "
        "sentence-transformers model, and for an architecture that cannot generate.",
    )
    convert: Literal["auto", "none", "embed", "classify"] = Field(
        default="auto",
        description="Whether a pooling model gives embeddings or scores. auto asks the checkpoint.",
    )
    pooler_config: JsonObject = Field(
        default={},
        description="A JSON object whose pooling_type, use_activation and dimensions replace the "
        "checkpoint's.",
    )
    chat_template: str | None = Field(
        default=None,
        min_length=1,
        description="A Jinja file, or the template itself. Default: the model's.",
    )
    default_chat_template_kwargs: JsonObject = Field(
        default={}, description="A JSON object of variables for the template. A request's own win."
    )
    generation_config: str = Field(
        default="auto",
        min_length=1,
        description="Where sampling defaults come from. auto is the model's "
        "generation_config.json, vllm is none, and anything else is a folder with that file.",
    )
    override_generation_config: JsonObject = Field(
        default={},
        description="A JSON object, whose values replace those defaults. "
        "Its max_new_tokens limits every reply.",
    )
    tool_call_parser: ToolCallParser = Field(
        default="auto", description="How the model writes tool calls. auto reads its template."
    )
    host: str = Field(default="127.0.0.1", description="The address that both APIs listen on.")
    port: int = Field(default=8000, ge=1, le=65535, description="The HTTP port.")
    grpc_port: int = Field(default=9000, ge=1, le=65535, description="The gRPC port.")
    ssl_certfile: str | None = Field(
        default=None, min_length=1, description="A PEM certificate chain. Both APIs then need TLS."
    )
    ssl_keyfile: str | None = Field(
        default=None, min_length=1, description="Its private key. Default: in the same file."
    )
    allowed_origins: Origins = Field(
        default=(),
        description="Origins whose pages may call the HTTP API, such as https://app.example.com, "
        "or * for all. Default: none.",
    )
    routers: int = Field(
        default=1, ge=1, le=64, description="Processes that tokenise and stream, on a core each."
    )
    drain_timeout: float | None = Field(
        default=None,
        ge=1,
        le=3600,
        description="Seconds that open requests have to finish when their group or router stops. "
        "Default: 20, or 300 on a cluster.",
    )
    log_format: Literal["text", "json"] = Field(default="text", description="Of the log's lines.")
    log_level: Literal["debug", "info", "warning", "error", "critical"] = Field(
        default="info", description="The least that is logged."
    )
    log_requests: bool = Field(
        default=False, description="Log a line for each request, without any of its text."
    )
    otlp_traces_endpoint: str | None = Field(
        default=None,
        min_length=1,
        description="An OpenTelemetry collector, to get a span for each request. Default: none.",
    )
    torch_profiler_dir: str | None = Field(
        default=None, min_length=1, description="Where /stop_profile writes each rank's trace."
    )
    enable_sleep_mode: bool = Field(
        default=False, description="Let /sleep free the memory of the weights and the cache."
    )
    enable_return_routed_experts: bool = Field(
        default=False, description="Return the experts that each token was routed to."
    )
    received_weights_dir: str | None = Field(
        default=None,
        min_length=1,
        description="Where ranks keep the weights that a trainer sends. Default: under /tmp.",
    )
    gateway_metrics: bool = Field(
        default=False, description="Add the vllm: metrics that Kubernetes inference gateways read."
    )
    max_request_mib: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="The largest request, in MiB. Default: 16, or 64 if the model takes images.",
    )
    max_queued_seqs: int = Field(
        default=1024,
        ge=0,
        description="Sequences that may wait for each shard, beyond --max-num-seqs. "
        "Further requests are refused.",
    )
    max_retries: int = Field(
        default=3,
        ge=0,
        le=100,
        description="How often a request may continue after its group has failed. 0 is off.",
    )
    recovery_timeout: float = Field(
        default=600, ge=0, description="Seconds that such a request waits for another group."
    )
    device: Literal["auto", "cuda", "cpu"] = Field(
        default="auto", description="auto takes a GPU if there is one."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        default="auto",
        description="auto is float32 on the CPU. On a GPU it is bfloat16, unless the checkpoint "
        "is in float16.",
    )
    quantization: QuantizationFlag = Field(
        default="auto",
        description="auto keeps weights as they are stored. fp8 quantises 16-bit ones as they "
        "load. Any other value only checks the checkpoint's format.",
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        default="auto", description="auto is the model's type. fp8 holds twice the tokens."
    )
    load_format: Literal["auto", "safetensors", "dummy"] = Field(
        default="auto", description="dummy makes random weights, for benchmarks."
    )
    max_model_len: int | None = Field(
        default=None,
        ge=2,
        description="The most tokens in a prompt and its output together. "
        "Default: the model's limit, or what the cache holds if that is less.",
    )
    max_num_seqs: int = Field(
        default=256, ge=1, le=4096, description="The most sequences that a shard runs at once."
    )
    max_num_batched_tokens: int | None = Field(
        default=None,
        ge=1,
        le=MAX_STEP_TOKENS,
        description="The most tokens in a shard's step; longer prompts run in chunks. "
        "Default: 8192 on a GPU, or 2048 if memory is short; 512 on the CPU.",
    )
    gpu_memory_utilization: float = Field(
        default=0.9, gt=0, le=1, description="The share of the GPU's memory to use."
    )
    kv_cache_tokens: int | None = Field(
        default=None,
        ge=16,
        description="The size of a shard's KV cache. "
        "Default: the memory left on a GPU, at most 4 GiB on the CPU.",
    )
    kv_offloading_size: float | None = Field(
        default=None,
        ge=0,
        le=2**20,
        description="GiB of host memory for a shard's prefix cache, over all its ranks. 0 is off. "
        "Default: up to half of the memory for each GPU; off on the CPU.",
    )
    state_slots: int | None = Field(
        default=None,
        ge=1,
        le=65536,
        description="A hybrid model's recurrent states in a shard: one for each running sequence, "
        "and the rest for the prefix cache. Default: what half the cache's memory holds.",
    )
    enable_prefix_caching: bool = Field(
        default=True, description="Reuse the KV cache of prompts that start alike."
    )
    enforce_eager: bool = Field(default=False, description="Capture no graphs.")
    speculative_tokens: int | None = Field(
        default=None,
        ge=0,
        le=MAX_DRAFTS,
        description="The most tokens to draft in a step. 0 is off. "
        "Default: a drafter's own, 7 from a head, 15 from text, and 3 with recurrent layers.",
    )
    speculative_method: Literal["mtp", "ngram", "eagle3", "dflash", "dspark"] | None = Field(
        default=None,
        description="mtp drafts with the checkpoint's head, and ngram from the request's own text. "
        "Default: the first that the model and the memory allow, or mtp with --speculative-tokens. "
        "The others are those of a --speculative-model, whose config names its own.",
    )
    speculative_model: str | None = Field(
        default=None,
        min_length=1,
        description="An EAGLE-3, DFlash or DSpark drafter for the model: a hub name or a folder.",
    )
    speculative_revision: str | None = Field(
        default=None, description="The drafter's branch, tag or commit on the hub."
    )
    adaptive_speculation: bool = Field(
        default=True, description="Draft fewer tokens, or none, whenever that measures faster."
    )
    enable_lora: bool = Field(default=False, description="Make room for LoRA adapters.")
    lora_modules: LoraModules = Field(
        default=(),
        description="Adapters to serve, each as NAME=PATH, with a folder or a hub name. "
        "A request picks one by its `model`.",
    )
    max_loras: int | None = Field(
        default=None,
        ge=1,
        le=256,
        description="The adapters on a shard's devices at once. Others wait in host memory. "
        "Default: what fits in 2 GiB of a rank, from 1 to 16.",
    )
    max_lora_rank: int = Field(default=16, ge=1, le=512, description="The largest adapter's rank.")
    lora_target_modules: Words = Field(
        default=(),
        description="The layers that adapters may change, such as q_proj. Default: all.",
    )
    language_model_only: bool = Field(
        default=False, description="Leave out the vision tower and its memory, and refuse images."
    )
    max_images: int = Field(default=256, ge=1, description="The most images in a request.")
    max_image_tokens: int | None = Field(
        default=None,
        ge=1,
        description="Larger images are scaled down to this many tokens. "
        "It can also raise Gemma 4's budget, up to 1120. "
        "Default: what the checkpoint's image processor allows; for Qwen on the CPU, 2048.",
    )
    max_pixels: int | None = Field(
        default=None,
        ge=1,
        description="Qwen's images are scaled down to this area. Default: the checkpoint's.",
    )
    min_pixels: int | None = Field(
        default=None, ge=1, description="And up to this one. Default: the checkpoint's."
    )
    image_cache_tokens: int = Field(
        default=32768,
        ge=1,
        description="The size of a shard's cache of image embeddings. It always holds one image.",
    )
    allowed_media_domains: Hosts = Field(
        default=(),
        description="Hosts that image URLs may name: example.com, *.example.com or "
        "example.com:8080. Default: none, so that only data: URLs work.",
    )
    tensor_parallel_size: int = Field(
        default=1, ge=1, le=256, description="Ranks in a shard. They split its attention heads."
    )
    data_parallel_size: int = Field(
        default=1, ge=1, le=256, description="Shards in a group. Each has its own KV cache."
    )
    enable_expert_parallel: bool = Field(
        default=False,
        description="Give each rank of a group some whole experts, and not a slice of each.",
    )
    groups: int = Field(default=1, ge=1, le=1024, description="Independent copies of the model.")
    prefill_groups: int = Field(
        default=0,
        ge=0,
        le=1024,
        description="More groups, which compute long prompts for the others. 0 is off.",
    )
    prefill_config: JsonObject = Field(
        default={},
        description="A JSON object of the layout, sizes and scaling in which they differ, "
        'such as {"tensor_parallel_size": 4}.',
    )
    prefill_threshold: int = Field(
        default=512,
        ge=32,
        description="A prompt goes to a prefill group if this many of its tokens are not cached.",
    )
    all2all_backend: Literal["auto", "flashinfer", "nccl_ep", "collective"] = Field(
        default="auto",
        description="How tokens reach their experts. "
        "auto takes FlashInfer within a node and NCCL EP across nodes, where they can start.",
    )
    enable_dbo: bool = Field(
        default=False,
        description="Decode in two halves: one is computed while the other's tokens travel.",
    )
    dbo_decode_token_threshold: int = Field(
        default=64, ge=16, le=256, description="The fewest rows that --enable-dbo splits."
    )
    disable_custom_all_reduce: bool = Field(
        default=False, description="Sum a shard's results through NCCL alone, never FlashInfer."
    )
    enable_eplb: bool = Field(
        default=False, description="Move and copy experts, to balance the ranks' load."
    )
    num_redundant_experts: int | None = Field(
        default=None,
        ge=0,
        description="Room for copies of a layer's busiest experts, over the group. "
        "Default: one a rank with --enable-eplb, else 0.",
    )
    eplb_step_interval: int = Field(
        default=1000, ge=1, description="Steps between two rounds of balancing."
    )
    step_timeout: float | None = Field(
        default=None,
        ge=1,
        le=1500,
        description="Seconds after which a step counts as stalled, and its group is replaced. "
        "Default: 30 on a GPU, 300 on the CPU.",
    )
    placement_timeout: float = Field(
        default=120, ge=1, description="Seconds that a group waits for room in a Ray cluster."
    )
    startup_timeout: float = Field(
        default=3600, ge=1, description="Seconds that a group has to load, once it has room."
    )
    max_groups: int | None = Field(
        default=None, ge=1, le=1024, description="Scale from `groups` up to this. Default: do not."
    )
    target_queue_depth: float = Field(
        default=8, gt=0, description="Add groups while more sequences than this wait at a shard."
    )
    target_utilization: float = Field(
        default=0.8,
        gt=0,
        lt=1,
        description="Add groups while more than this share of the cache or max_num_seqs is used.",
    )
    upscale_delay: float = Field(
        default=30, ge=0, description="Seconds of too much load before a group is added."
    )
    downscale_delay: float = Field(
        default=600, ge=0, description="Seconds of too little load before a group is removed."
    )
    router_nodes: int = Field(
        default=0,
        ge=0,
        le=64,
        description="Spread the routers over this many nodes with the resource `router`, so that "
        "they outlive the head. With 0 they run on the head.",
    )
    max_surge_percent: int = Field(
        default=25,
        ge=0,
        le=100,
        description="Extra groups in an update, rounded up. With 0, an old group stops first.",
    )
