"""Python without a server, in the shape of vLLM's offline API. docs/offline.md describes it."""

from moesaic.llm.adapters import LoRARequest
from moesaic.llm.inputs import InputError, TextPrompt, TokensPrompt
from moesaic.llm.llm import LLM
from moesaic.llm.outputs import CompletionOutput, Logprob, RequestOutput
from moesaic.llm.params import GuidedDecodingParams, SamplingParams, StructuredOutputsParams
from moesaic.llm.pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
)

__all__ = [
    "LLM",
    "ClassificationOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "GuidedDecodingParams",
    "InputError",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
