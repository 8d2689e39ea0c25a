# Written by scripts/generate_protos.py.
# ruff: noqa
# fmt: off
# mypy: ignore-errors
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RouterFrame(_message.Message):
    __slots__ = ("submit", "abort", "patches", "command")
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    submit: Submit
    abort: Abort
    patches: Patches
    command: Command
    def __init__(self, submit: _Optional[_Union[Submit, _Mapping]] = ..., abort: _Optional[_Union[Abort, _Mapping]] = ..., patches: _Optional[_Union[Patches, _Mapping]] = ..., command: _Optional[_Union[Command, _Mapping]] = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("sequences", "lender")
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    LENDER_FIELD_NUMBER: _ClassVar[int]
    sequences: _containers.RepeatedCompositeFieldContainer[Sequence]
    lender: Lender
    def __init__(self, sequences: _Optional[_Iterable[_Union[Sequence, _Mapping]]] = ..., lender: _Optional[_Union[Lender, _Mapping]] = ...) -> None: ...

class Lender(_message.Message):
    __slots__ = ("address", "secret")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    address: str
    secret: str
    def __init__(self, address: _Optional[str] = ..., secret: _Optional[str] = ...) -> None: ...

class Patches(_message.Message):
    __slots__ = ("digest", "values")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    values: bytes
    def __init__(self, digest: _Optional[bytes] = ..., values: _Optional[bytes] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("start", "rows", "columns", "digest")
    START_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    start: int
    rows: int
    columns: int
    digest: bytes
    def __init__(self, start: _Optional[int] = ..., rows: _Optional[int] = ..., columns: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...

class Sequence(_message.Message):
    __slots__ = ("id", "prompt_ids", "repeats_previous_prompt", "max_tokens", "sampling", "choice", "stop_token_ids", "boundaries", "images", "output_ids", "min_tokens", "grammar", "prompt_logprobs", "priority", "cache_salt", "has_moved", "rules", "pooled_from", "experts_from", "adapter", "hands_over", "lent_tokens", "aborts")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_IDS_FIELD_NUMBER: _ClassVar[int]
    REPEATS_PREVIOUS_PROMPT_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BOUNDARIES_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_IDS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    HAS_MOVED_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    POOLED_FROM_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FROM_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    HANDS_OVER_FIELD_NUMBER: _ClassVar[int]
    LENT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ABORTS_FIELD_NUMBER: _ClassVar[int]
    id: str
    prompt_ids: bytes
    repeats_previous_prompt: bool
    max_tokens: int
    sampling: Sampling
    choice: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    boundaries: _containers.RepeatedScalarFieldContainer[int]
    images: _containers.RepeatedCompositeFieldContainer[Image]
    output_ids: _containers.RepeatedScalarFieldContainer[int]
    min_tokens: int
    grammar: str
    prompt_logprobs: int
    priority: int
    cache_salt: bytes
    has_moved: bool
    rules: TokenRules
    pooled_from: int
    experts_from: int
    adapter: str
    hands_over: bool
    lent_tokens: int
    aborts: int
    def __init__(self, id: _Optional[str] = ..., prompt_ids: _Optional[bytes] = ..., repeats_previous_prompt: bool = ..., max_tokens: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., choice: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., boundaries: _Optional[_Iterable[int]] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ..., output_ids: _Optional[_Iterable[int]] = ..., min_tokens: _Optional[int] = ..., grammar: _Optional[str] = ..., prompt_logprobs: _Optional[int] = ..., priority: _Optional[int] = ..., cache_salt: _Optional[bytes] = ..., has_moved: bool = ..., rules: _Optional[_Union[TokenRules, _Mapping]] = ..., pooled_from: _Optional[int] = ..., experts_from: _Optional[int] = ..., adapter: _Optional[str] = ..., hands_over: bool = ..., lent_tokens: _Optional[int] = ..., aborts: _Optional[int] = ...) -> None: ...

class TokenRules(_message.Message):
    __slots__ = ("allowed_ids", "bad_words", "thinking_budget")
    ALLOWED_IDS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    THINKING_BUDGET_FIELD_NUMBER: _ClassVar[int]
    allowed_ids: _containers.RepeatedScalarFieldContainer[int]
    bad_words: _containers.RepeatedCompositeFieldContainer[Word]
    thinking_budget: ThinkingBudget
    def __init__(self, allowed_ids: _Optional[_Iterable[int]] = ..., bad_words: _Optional[_Iterable[_Union[Word, _Mapping]]] = ..., thinking_budget: _Optional[_Union[ThinkingBudget, _Mapping]] = ...) -> None: ...

class Word(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class ThinkingBudget(_message.Message):
    __slots__ = ("length", "opening", "end", "closing_ids")
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    CLOSING_IDS_FIELD_NUMBER: _ClassVar[int]
    length: int
    opening: str
    end: str
    closing_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, length: _Optional[int] = ..., opening: _Optional[str] = ..., end: _Optional[str] = ..., closing_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "seed", "logprobs", "repeats_previous_bias")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    REPEATS_PREVIOUS_BIAS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    seed: int
    logprobs: int
    repeats_previous_bias: bool
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., seed: _Optional[int] = ..., logprobs: _Optional[int] = ..., repeats_previous_bias: bool = ...) -> None: ...

class Abort(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...

class ShardFrame(_message.Message):
    __slots__ = ("info", "step", "rejection", "draining", "patches_wanted", "bulletin", "outcome", "state")
    INFO_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    REJECTION_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    PATCHES_WANTED_FIELD_NUMBER: _ClassVar[int]
    BULLETIN_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    info: Info
    step: Step
    rejection: Rejection
    draining: Draining
    patches_wanted: PatchesWanted
    bulletin: Bulletin
    outcome: Outcome
    state: str
    def __init__(self, info: _Optional[_Union[Info, _Mapping]] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., rejection: _Optional[_Union[Rejection, _Mapping]] = ..., draining: _Optional[_Union[Draining, _Mapping]] = ..., patches_wanted: _Optional[_Union[PatchesWanted, _Mapping]] = ..., bulletin: _Optional[_Union[Bulletin, _Mapping]] = ..., outcome: _Optional[_Union[Outcome, _Mapping]] = ..., state: _Optional[str] = ...) -> None: ...

class Info(_message.Message):
    __slots__ = ("architecture", "vocab_size", "max_model_len", "max_num_seqs", "cache_tokens", "eos_token_ids", "dtype", "device", "revision", "host_cache_tokens", "takes_commands", "role", "page_format", "routed")
    ARCHITECTURE_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    HOST_CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TAKES_COMMANDS_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    PAGE_FORMAT_FIELD_NUMBER: _ClassVar[int]
    ROUTED_FIELD_NUMBER: _ClassVar[int]
    architecture: str
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    cache_tokens: int
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    device: str
    revision: str
    host_cache_tokens: int
    takes_commands: bool
    role: str
    page_format: str
    routed: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, architecture: _Optional[str] = ..., vocab_size: _Optional[int] = ..., max_model_len: _Optional[int] = ..., max_num_seqs: _Optional[int] = ..., cache_tokens: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., device: _Optional[str] = ..., revision: _Optional[str] = ..., host_cache_tokens: _Optional[int] = ..., takes_commands: bool = ..., role: _Optional[str] = ..., page_format: _Optional[str] = ..., routed: _Optional[_Iterable[int]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("ids", "token_counts", "token_ids", "details", "logprob_counts", "logprobs")
    IDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_COUNTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_COUNTS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    token_counts: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    details: _containers.RepeatedCompositeFieldContainer[RowDetail]
    logprob_counts: _containers.RepeatedScalarFieldContainer[int]
    logprobs: Logprobs
    def __init__(self, ids: _Optional[_Iterable[str]] = ..., token_counts: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., details: _Optional[_Iterable[_Union[RowDetail, _Mapping]]] = ..., logprob_counts: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Union[Logprobs, _Mapping]] = ...) -> None: ...

class RowDetail(_message.Message):
    __slots__ = ("row", "finish_reason", "cached_tokens", "prompt_logprobs", "grammar_error", "queue_seconds", "preemptions", "vector", "routed_experts", "lent_tokens")
    ROW_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_ERROR_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    VECTOR_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    LENT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    row: int
    finish_reason: str
    cached_tokens: int
    prompt_logprobs: Logprobs
    grammar_error: str
    queue_seconds: float
    preemptions: int
    vector: bytes
    routed_experts: bytes
    lent_tokens: int
    def __init__(self, row: _Optional[int] = ..., finish_reason: _Optional[str] = ..., cached_tokens: _Optional[int] = ..., prompt_logprobs: _Optional[_Union[Logprobs, _Mapping]] = ..., grammar_error: _Optional[str] = ..., queue_seconds: _Optional[float] = ..., preemptions: _Optional[int] = ..., vector: _Optional[bytes] = ..., routed_experts: _Optional[bytes] = ..., lent_tokens: _Optional[int] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("sampled", "top_counts", "top_ids", "top_logprobs")
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    TOP_COUNTS_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    sampled: _containers.RepeatedScalarFieldContainer[float]
    top_counts: _containers.RepeatedScalarFieldContainer[int]
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, sampled: _Optional[_Iterable[float]] = ..., top_counts: _Optional[_Iterable[int]] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Rejection(_message.Message):
    __slots__ = ("ids", "field", "problem")
    IDS_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    field: str
    problem: str
    def __init__(self, ids: _Optional[_Iterable[str]] = ..., field: _Optional[str] = ..., problem: _Optional[str] = ...) -> None: ...

class PatchesWanted(_message.Message):
    __slots__ = ("ids", "digests")
    IDS_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    digests: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, ids: _Optional[_Iterable[str]] = ..., digests: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Bulletin(_message.Message):
    __slots__ = ("others_load", "prompts")
    OTHERS_LOAD_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    others_load: int
    prompts: _containers.RepeatedCompositeFieldContainer[Blocks]
    def __init__(self, others_load: _Optional[int] = ..., prompts: _Optional[_Iterable[_Union[Blocks, _Mapping]]] = ...) -> None: ...

class Blocks(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, keys: _Optional[_Iterable[int]] = ...) -> None: ...

class Draining(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Command(_message.Message):
    __slots__ = ("number", "json")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    number: int
    json: str
    def __init__(self, number: _Optional[int] = ..., json: _Optional[str] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("number", "field", "problem", "report")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    number: int
    field: str
    problem: str
    report: str
    def __init__(self, number: _Optional[int] = ..., field: _Optional[str] = ..., problem: _Optional[str] = ..., report: _Optional[str] = ...) -> None: ...

class LoanRequest(_message.Message):
    __slots__ = ("page_format", "pools")
    PAGE_FORMAT_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    page_format: str
    pools: _containers.RepeatedCompositeFieldContainer[Keys]
    def __init__(self, page_format: _Optional[str] = ..., pools: _Optional[_Iterable[_Union[Keys, _Mapping]]] = ...) -> None: ...

class Keys(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Loan(_message.Message):
    __slots__ = ("ranks", "pools")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedCompositeFieldContainer[RankMemory]
    pools: _containers.RepeatedCompositeFieldContainer[Places]
    def __init__(self, ranks: _Optional[_Iterable[_Union[RankMemory, _Mapping]]] = ..., pools: _Optional[_Iterable[_Union[Places, _Mapping]]] = ...) -> None: ...

class RankMemory(_message.Message):
    __slots__ = ("agent", "addresses")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    agent: bytes
    addresses: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, agent: _Optional[bytes] = ..., addresses: _Optional[_Iterable[int]] = ...) -> None: ...

class Places(_message.Message):
    __slots__ = ("places",)
    PLACES_FIELD_NUMBER: _ClassVar[int]
    places: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, places: _Optional[_Iterable[int]] = ...) -> None: ...

class GetStatsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Stats(_message.Message):
    __slots__ = ("values", "expert_load", "drafted", "accepted", "queue_counts")
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    VALUES_FIELD_NUMBER: _ClassVar[int]
    EXPERT_LOAD_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    QUEUE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    values: _containers.ScalarMap[str, int]
    expert_load: _containers.RepeatedCompositeFieldContainer[ExpertLoad]
    drafted: _containers.RepeatedScalarFieldContainer[int]
    accepted: _containers.RepeatedScalarFieldContainer[int]
    queue_counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, values: _Optional[_Mapping[str, int]] = ..., expert_load: _Optional[_Iterable[_Union[ExpertLoad, _Mapping]]] = ..., drafted: _Optional[_Iterable[int]] = ..., accepted: _Optional[_Iterable[int]] = ..., queue_counts: _Optional[_Iterable[int]] = ...) -> None: ...

class ExpertLoad(_message.Message):
    __slots__ = ("rank", "layer", "tokens")
    RANK_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    layer: int
    tokens: int
    def __init__(self, rank: _Optional[int] = ..., layer: _Optional[int] = ..., tokens: _Optional[int] = ...) -> None: ...
