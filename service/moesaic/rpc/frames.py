"""Converts the engine's values to the shard protocol's messages, and back."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from itertools import islice
from typing import Any

import numpy as np

from moesaic.core.packed_ids import PackedIds
from moesaic.core.routed_experts import RoutedShape
from moesaic.core.sequence import (
    LOWEST_LOGPROB,
    FinishReason,
    Image,
    Lender,
    LogitBias,
    SamplingParams,
    SequenceRequest,
    SequenceUpdate,
    ThinkingBudget,
    TokenLogprobs,
    TokenRules,
)
from moesaic.core.shard import ExpertLoad, ShardInfo, ShardStats
from moesaic.rpc.internal import shard_pb2 as pb

_STATS_LISTS = ("drafted", "accepted", "queue_counts")
_NO_SAMPLING = SamplingParams()
PATCH_FRAME_BYTES = 2**20
# For both ends. The router limits sizes. gRPC answers pings without the GIL, so a busy peer
# passes and a vanished one does not.
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 10_000),  # `keepalive_timeout_ms` would leave it at 60 s
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 2_000),
)
CLIENT_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a new connection inherits no back-off
)


def credentials(secret: str) -> tuple[tuple[str, str]]:
    return (("authorization", secret),)


def encode_info(info: ShardInfo) -> pb.Info:
    return pb.Info(**asdict(info))


def decode_info(message: pb.Info) -> ShardInfo:
    values = {field.name: getattr(message, field.name) for field in fields(ShardInfo)}
    values["eos_token_ids"] = tuple(message.eos_token_ids)
    values["routed"] = RoutedShape(*message.routed) if message.routed else None
    return ShardInfo(**values)


def encode_stats(stats: ShardStats) -> pb.Stats:
    values = {field.name: getattr(stats, field.name) for field in fields(ShardStats)}
    del values["expert_load"]
    lists = {name: values.pop(name) for name in _STATS_LISTS}
    message = pb.Stats(values=values, **lists)
    for rank, layer, tokens in stats.expert_load:
        message.expert_load.add(rank=rank, layer=layer, tokens=tokens)
    return message


def decode_stats(message: pb.Stats) -> ShardStats:
    load = tuple(ExpertLoad(entry.rank, entry.layer, entry.tokens) for entry in message.expert_load)
    lists: dict[str, Any] = {name: tuple(getattr(message, name)) for name in _STATS_LISTS}
    return ShardStats(**message.values, expert_load=load, **lists)


def encode_patches(
    requests: Sequence[SequenceRequest], wanted: Container[bytes]
) -> Iterator[pb.RouterFrame]:
    """Yield the wanted images' patches in small frames, as a large one holds up every stream."""
    patches = {image.digest: image.patches for request in requests for image in request.images}
    for digest, values in patches.items():
        for start in range(0, len(values), PATCH_FRAME_BYTES) if digest in wanted else ():
            part = values[start : start + PATCH_FRAME_BYTES]
            yield pb.RouterFrame(patches=pb.Patches(digest=digest, values=part))


def encode_submit(requests: Sequence[SequenceRequest]) -> pb.RouterFrame:
    frame, previous = pb.RouterFrame(), None
    for request in requests:
        repeats = bool(previous and request.shares_prompt(previous))
        bias = previous.sampling.logit_bias if previous else ()
        sampling = _encode_sampling(request.sampling, bias) if request.pooled_from is None else None
        grammar = None if previous and previous.grammar == request.grammar else request.grammar
        same_rules = request.rules is (previous and previous.rules)
        previous, images = request, () if repeats else request.images
        frame.submit.sequences.add(
            id=request.id,
            prompt_ids=b"" if repeats else PackedIds.of(request.prompt_ids).data,
            repeats_previous_prompt=repeats,
            max_tokens=request.max_tokens,
            sampling=sampling,
            choice=request.choice,
            stop_token_ids=request.stop_token_ids,
            boundaries=request.boundaries,
            images=[
                pb.Image(start=start, rows=rows, columns=columns, digest=digest)
                for start, rows, columns, digest, _ in images
            ],
            grammar=grammar,
            output_ids=request.output_ids,
            has_moved=request.has_moved,
            min_tokens=request.min_tokens,
            prompt_logprobs=request.prompt_logprobs,
            pooled_from=request.pooled_from,
            experts_from=request.experts_from,
            priority=request.priority,
            cache_salt=request.cache_salt,
            adapter=request.adapter,
            rules=None if same_rules else _encode_rules(request.rules or TokenRules()),
            hands_over=request.hands_over,
            lent_tokens=request.lent_tokens,
            aborts=request.aborts,
        )
    if previous and previous.lender:
        frame.submit.lender.CopyFrom(pb.Lender(**asdict(previous.lender)))
    return frame


def decode_submit(message: pb.Submit, patches: Mapping[bytes, bytes]) -> list[SequenceRequest]:
    requests = []
    prompt_ids: Sequence[int] = ()
    images: tuple[Image, ...] = ()
    grammar, rules, sampling = "", None, _NO_SAMPLING
    address, secret = message.lender.address, message.lender.secret
    lender = Lender(address, secret) if address else None
    for sequence in message.sequences:
        if sequence.HasField("sampling"):  # a pooled sequence has none
            sampling = _decode_sampling(sequence.sampling, sampling.logit_bias)
        grammar = sequence.grammar if sequence.HasField("grammar") else grammar
        rules = _decode_rules(sequence.rules) if sequence.HasField("rules") else rules
        scores = sequence.prompt_logprobs if sequence.HasField("prompt_logprobs") else None
        if not sequence.repeats_previous_prompt:
            prompt_ids = PackedIds(sequence.prompt_ids)
            images = tuple(
                Image(each.start, each.rows, each.columns, each.digest, patches[each.digest])
                for each in sequence.images
            )
        requests.append(
            SequenceRequest(
                id=sequence.id,
                prompt_ids=prompt_ids,
                max_tokens=sequence.max_tokens,
                sampling=sampling,
                choice=sequence.choice,
                stop_token_ids=frozenset(sequence.stop_token_ids),
                boundaries=tuple(sequence.boundaries),
                images=images,
                grammar=grammar,
                output_ids=tuple(sequence.output_ids),
                has_moved=sequence.has_moved,
                min_tokens=sequence.min_tokens,
                prompt_logprobs=scores,
                pooled_from=sequence.pooled_from if sequence.HasField("pooled_from") else None,
                experts_from=sequence.experts_from if sequence.HasField("experts_from") else None,
                priority=sequence.priority,
                cache_salt=sequence.cache_salt,
                adapter=sequence.adapter,
                rules=rules,
                hands_over=sequence.hands_over,
                lender=lender,
                lent_tokens=sequence.lent_tokens,
                aborts=sequence.aborts if sequence.HasField("aborts") else None,
            )
        )
    return requests


def _encode_rules(rules: TokenRules) -> pb.TokenRules:
    budget = rules.thinking_budget
    return pb.TokenRules(
        allowed_ids=rules.allowed_ids,
        bad_words=[pb.Word(ids=word) for word in rules.bad_words],
        thinking_budget=pb.ThinkingBudget(**budget._asdict()) if budget else None,
    )


def _decode_rules(message: pb.TokenRules) -> TokenRules | None:
    if not message.ListFields():
        return None
    words, budget = tuple(tuple(word.ids) for word in message.bad_words), None
    if message.HasField("thinking_budget"):
        sent = message.thinking_budget
        budget = ThinkingBudget(sent.length, sent.opening, sent.end, (*sent.closing_ids,))
    return TokenRules(tuple(message.allowed_ids), words, budget)


def _encode_sampling(sampling: SamplingParams, previous_bias: LogitBias) -> pb.Sampling:
    values = {field.name: getattr(sampling, field.name) for field in fields(SamplingParams)}
    repeats = bool(previous_bias) and sampling.logit_bias is previous_bias
    values.update(
        logit_bias={} if repeats else dict(sampling.logit_bias), seed=sampling.seed % 2**64
    )
    return pb.Sampling(**values, repeats_previous_bias=repeats)


def _decode_sampling(message: pb.Sampling, previous_bias: LogitBias) -> SamplingParams:
    values = {field.name: getattr(message, field.name) for field in fields(SamplingParams)}
    bias = tuple(sorted(message.logit_bias.items()))
    values.update(
        logit_bias=previous_bias if message.repeats_previous_bias else bias,
        logprobs=message.logprobs if message.HasField("logprobs") else None,
    )
    return SamplingParams(**values)


def encode_step(updates: Sequence[SequenceUpdate], cached_tokens: dict[str, int]) -> pb.ShardFrame:
    """Encode a step's updates.

    `cached_tokens` holds what each sequence has been told so far, and is brought up to date.
    """
    frame = pb.ShardFrame()
    step = frame.step
    step.ids.extend([update.id for update in updates])
    step.token_counts.extend([len(update.token_ids) for update in updates])
    step.token_ids.extend([token_id for update in updates for token_id in update.token_ids])
    if scored := [each for update in updates for each in update.logprobs]:
        step.logprob_counts.extend([len(update.logprobs) for update in updates])
        step.logprobs.CopyFrom(_encode_logprobs(scored))
    for row, update in enumerate(updates):
        if (
            update.finish_reason
            or update.prompt_logprobs
            or update.routed_experts
            or not update.token_ids
            or update.queue_seconds
            or update.preemptions
            or update.lent_tokens is not None
            or update.cached_tokens != cached_tokens[update.id]
        ):
            cached_tokens[update.id], of_prompt = update.cached_tokens, update.prompt_logprobs
            step.details.add(
                row=row,
                finish_reason=update.finish_reason or "",
                cached_tokens=update.cached_tokens,
                prompt_logprobs=_encode_logprobs(of_prompt) if of_prompt else None,
                vector=update.vector,
                routed_experts=update.routed_experts,
                grammar_error=update.grammar_error,
                queue_seconds=update.queue_seconds,
                preemptions=update.preemptions,
                lent_tokens=update.lent_tokens,
            )
    return frame


def decode_step(step: pb.Step) -> Iterator[SequenceUpdate]:
    """Yield a step's updates. `cached_tokens` is 0 in those where it was not sent."""
    token_ids = tuple(step.token_ids)
    details = {detail.row: detail for detail in step.details}
    logprob_counts, scored = step.logprob_counts[:], _decode_logprobs(step.logprobs)
    end = 0
    for row, (id_, count) in enumerate(zip(step.ids, step.token_counts, strict=True)):
        start, end = end, end + count
        logprobs = tuple(islice(scored, logprob_counts[row])) if logprob_counts else ()
        if (detail := details.get(row)) is None:
            yield SequenceUpdate(id_, token_ids[start:end], logprobs)
        else:
            yield SequenceUpdate(
                id_,
                token_ids[start:end],
                logprobs,
                FinishReason(detail.finish_reason) if detail.finish_reason else None,
                detail.cached_tokens,
                tuple(_decode_logprobs(detail.prompt_logprobs)),
                detail.grammar_error,
                detail.queue_seconds,
                detail.preemptions,
                vector=detail.vector,
                routed_experts=detail.routed_experts,
                lent_tokens=detail.lent_tokens if detail.HasField("lent_tokens") else None,
            )


def _encode_logprobs(tokens: Sequence[TokenLogprobs]) -> pb.Logprobs:
    return pb.Logprobs(
        sampled=[token.sampled for token in tokens],
        top_counts=[len(token.top) for token in tokens],
        top_ids=[id_ for token in tokens for id_, _ in token.top],
        top_logprobs=[logprob for token in tokens for _, logprob in token.top],
    )


def _decode_logprobs(message: pb.Logprobs) -> Iterator[TokenLogprobs]:
    if not message.sampled:  # as in most rows' details
        return
    top = zip(message.top_ids[:], _finite(message.top_logprobs), strict=True)
    for sampled, count in zip(_finite(message.sampled), message.top_counts, strict=True):
        yield TokenLogprobs(sampled, tuple(islice(top, count)))


def _finite(logprobs: Sequence[float]) -> list[float]:
    bounded: list[float] = np.fmax(logprobs[:], LOWEST_LOGPROB).tolist()  # a slice is read in C
    return bounded
