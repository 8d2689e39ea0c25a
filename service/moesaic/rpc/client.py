"""A typed client for the public gRPC API. Programs import it as `moesaic.client`."""

import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import grpc

from moesaic.rpc.v1 import inference_pb2 as pb
from moesaic.rpc.v1.inference_pb2_grpc import InferenceServiceStub

# A text, token ids, a list of messages such as {"role": "user", "content": "Hi"}, or a whole chat.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any] | pb.ChatMessage] | pb.Chat

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # logprobs can pass 4 MiB
    ("grpc.use_local_subchannel_pool", 1),  # or it would inherit another client's back-off
)
_make_stub: Callable[[Any], Any] = InferenceServiceStub


class Options(TypedDict, total=False):
    """The fields of GenerateRequest and of its Sampling, side by side."""

    model: str  # an adapter's name
    max_tokens: int
    min_tokens: int
    n: int
    stop: Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    logprobs: int
    prompt_logprobs: int
    echo: bool
    json_object: bool
    json_schema: str
    regex: str
    choices: Sequence[str]
    grammar: str
    priority: int
    cache_salt: str
    include_stop_string: bool
    keep_special_tokens: bool
    no_special_tokens_added: bool
    truncate_prompt_tokens: int
    bad_words: Sequence[str]
    allowed_token_ids: Sequence[int]
    thinking_token_budget: int
    min_pixels: int
    max_pixels: int
    return_routed_experts: bool
    routed_experts_prompt_start: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    seed: int


class _PoolingOptions(TypedDict, total=False):
    model: str
    use_activation: bool
    prompt_name: str
    truncate_prompt_tokens: int
    truncate_left: bool
    priority: int
    cache_salt: str


class EmbedOptions(_PoolingOptions, total=False):
    """The fields of EmbedRequest and of its PoolingOptions, side by side."""

    dimensions: int
    no_special_tokens_added: bool
    special_tokens_around_chats: bool


class RerankOptions(_PoolingOptions, total=False):
    """The fields of RerankRequest, its PairOptions and its PoolingOptions."""

    top_n: int
    instruction: str
    template_kwargs_json: str
    max_tokens_per_query: int
    max_tokens_per_doc: int


class _Connection:
    _grpc: Any

    def __init__(
        self,
        address: str = "127.0.0.1:9000",
        *,
        api_key: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        timeout: float | None = None,
    ) -> None:
        """`tls` may name a file of trusted certificates. `timeout` is each call's deadline.

        A call that fails raises `grpc.RpcError`.
        """
        if tls is False:
            self._channel = self._grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        else:
            trust = grpc.ssl_channel_credentials(None if tls is True else Path(tls).read_bytes())
            self._channel = self._grpc.secure_channel(address, trust, _CHANNEL_OPTIONS)
        self._stub = _make_stub(self._channel)
        metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self._call: dict[str, Any] = {"metadata": metadata, "timeout": timeout}


class Client(_Connection):
    """A blocking client. A `with` block closes it."""

    _grpc = grpc

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> pb.GenerateResponse:
        response: pb.GenerateResponse = self._stub.Generate(_request(prompt, options), **self._call)
        return response

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Iterator[pb.GenerateResponse]:
        """Yield responses as they come, without keep-alives. Closing it ends the request."""
        call = self._stub.GenerateStream(_request(prompt, options), **self._call)
        try:
            yield from (response for response in call if response.choices)
        finally:
            call.cancel()

    def embed(
        self, inputs: str | Sequence[Prompt], **options: Unpack[EmbedOptions]
    ) -> list[list[float]]:
        """Return each input's embedding. A lone text is one input."""
        return _vectors(self._stub.Embed(_embed_request(inputs, options), **self._call))

    def rerank(
        self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]
    ) -> list[pb.RankedDocument]:
        """Return the documents' indices and scores, best first."""
        return list(
            self._stub.Rerank(_rerank_request(query, documents, options), **self._call).results
        )

    def tokenize(self, prompt: Prompt) -> list[int]:
        return list(
            self._stub.Tokenize(pb.TokenizeRequest(**_prompt(prompt)), **self._call).token_ids
        )

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return str(
            self._stub.Detokenize(pb.DetokenizeRequest(token_ids=token_ids), **self._call).text
        )

    def model_info(self) -> pb.GetModelInfoResponse:
        info: pb.GetModelInfoResponse = self._stub.GetModelInfo(
            pb.GetModelInfoRequest(), **self._call
        )
        return info

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """An asyncio client that generates as `Client` does. Make it on the loop that uses it."""

    _grpc = grpc.aio

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> pb.GenerateResponse:
        response: pb.GenerateResponse = await self._stub.Generate(
            _request(prompt, options), **self._call
        )
        return response

    async def stream(
        self, prompt: Prompt, **options: Unpack[Options]
    ) -> AsyncIterator[pb.GenerateResponse]:
        call = self._stub.GenerateStream(_request(prompt, options), **self._call)
        try:
            async for response in call:
                if response.choices:
                    yield response
        finally:
            call.cancel()

    async def embed(
        self, inputs: str | Sequence[Prompt], **options: Unpack[EmbedOptions]
    ) -> list[list[float]]:
        return _vectors(await self._stub.Embed(_embed_request(inputs, options), **self._call))

    async def rerank(
        self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]
    ) -> list[pb.RankedDocument]:
        request = _rerank_request(query, documents, options)
        return list((await self._stub.Rerank(request, **self._call)).results)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


def _prompt(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str | pb.Chat):
        return {"text" if isinstance(prompt, str) else "chat": prompt}
    if prompt and isinstance(prompt[0], Mapping | pb.ChatMessage):
        return {"chat": {"messages": prompt}}
    return {"token_ids": {"ids": prompt}}


def _take(fields: dict[str, Any], message: Any) -> dict[str, Any]:
    """Move out the fields that belong to a nested message."""
    names = fields.keys() & message.DESCRIPTOR.fields_by_name.keys()
    return {name: fields.pop(name) for name in names}


def _embed_request(inputs: str | Sequence[Prompt], options: EmbedOptions) -> pb.EmbedRequest:
    fields: dict[str, Any] = dict(options)
    prompts = [_prompt(each) for each in ([inputs] if isinstance(inputs, str) else inputs)]
    return pb.EmbedRequest(inputs=prompts, options=_take(fields, pb.PoolingOptions), **fields)


def _vectors(response: pb.EmbedResponse) -> list[list[float]]:
    return [vector.values[:] for vector in response.vectors]


def _rerank_request(
    query: str, documents: Sequence[str], options: RerankOptions
) -> pb.RerankRequest:
    fields: dict[str, Any] = dict(options)
    pairs, common = _take(fields, pb.PairOptions), _take(fields, pb.PoolingOptions)
    texts = [documents] if isinstance(documents, str) else documents
    return pb.RerankRequest(query=query, documents=texts, pairs=pairs, options=common, **fields)


def _request(prompt: Prompt, options: Options) -> pb.GenerateRequest:
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    sampling = _take(fields, pb.Sampling)
    for name in ("stop", "choices", "bad_words"):
        if isinstance(fields.get(name), str):  # or each of its characters would be one
            fields[name] = [fields[name]]
    if not fields.get("json_object"):  # even False would displace another constraint
        fields.pop("json_object", None)
    constraints = pb.GenerateRequest.DESCRIPTOR.oneofs_by_name["constraint"].fields
    if len(given := [each.name for each in constraints if each.name in fields]) > 1:
        raise ValueError(f"Give one constraint, not {' and '.join(given)}.")
    if "choices" in fields:
        fields["choices"] = {"texts": fields["choices"]}
    return pb.GenerateRequest(**_prompt(prompt), sampling=sampling, **fields)
