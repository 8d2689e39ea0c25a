"""Python without a server, in the shape of vLLM's offline API. docs/offline.md describes it."""

from moesaic.llm.inputs import InputError, TextPrompt, TokensPrompt
from moesaic.llm.llm import LLM
from moesaic.llm.outputs import CompletionOutput, Logprob, RequestOutput
from moesaic.llm.params import GuidedDecodingParams, SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "GuidedDecodingParams",
    "InputError",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
