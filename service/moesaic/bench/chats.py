"""Workloads of chats that return turn after turn, and may outgrow the device's cache."""

import asyncio
import random
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from moesaic.bench.table import Report
from moesaic.bench.workload import Percentiles, random_ids
from moesaic.core.errors import MoesaicError, StartupError

_SETTLED_S = 2.0  # in which the host tier has not grown


class Agents(NamedTuple):
    """Chats with one system prompt. Each turn adds a tool's result and a reply."""

    chats: int
    start: int  # tokens, before the first turn
    end: int
    system: int = 2048
    turn: int = 1024  # on average, as the two below
    reply: int = 128
    pause: float = 0  # seconds between a reply and the next turn


class Evicted(NamedTuple):
    """One turn at a time, of chats that the others have pushed off the device."""

    length: int
    new: int


class Limits(NamedTuple):
    vocab_size: int
    max_model_len: int
    cache_tokens: int  # of all shards, as the next
    host_cache_tokens: int


class Counts(NamedTuple):
    """Fields of `ShardStats`, summed over the shards."""

    prompt_tokens: int
    device_hit_tokens: int
    host_hit_tokens: int
    preemptions: int
    host_total_bytes: int

    def since(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


class Reply(NamedTuple):
    first_token_s: float
    ids: list[int]


class Target(Protocol):
    """A server or an engine."""

    @property
    def limits(self) -> Limits: ...

    async def counts(self) -> Counts: ...

    async def generate(self, prompt: list[int], tokens: int) -> Reply:
        """Return this many greedy tokens. The id of a lone one may be left out."""


async def run_chats(target: Target, works: Sequence[Agents | Evicted], rounds: int) -> Report:
    limits = target.limits
    for work in works:
        longest = work.end if isinstance(work, Agents) else work.length + work.new + 1
        if longest > limits.max_model_len:
            raise StartupError(
                f"--work {_name(work)} needs --max-model-len {longest}, "
                f"and there is {limits.max_model_len}."
            )
    report: Report = limits._asdict() | {"warm_up_s": await _warm_up(target)}
    report["workloads"] = [
        await (_agents(target, w) if isinstance(w, Agents) else _evicted(target, w, rounds))
        for w in works
    ]
    return report


async def _warm_up(target: Target) -> float:
    """Send small requests until the host tier has all its memory, which it pins after readiness."""
    started = grown_at = time.perf_counter()
    size = 0
    while True:
        await target.generate(random_ids(1, target.limits.vocab_size), 1)
        if (now := (await target.counts()).host_total_bytes) > size:
            size, grown_at = now, time.perf_counter()
        if not target.limits.host_cache_tokens or time.perf_counter() - grown_at > _SETTLED_S:
            return time.perf_counter() - started
        await asyncio.sleep(0.2)


async def _agents(target: Target, work: Agents) -> Report:
    vocab_size, waits = target.limits.vocab_size, list[float]()
    system = random_ids(work.system, vocab_size)

    async def chat(number: int, ids: list[int]) -> None:
        # Its own generators make the work the same in any order of arrival.
        lengths, pauses, pause = random.Random(str(number)), random.Random(number), 0.0
        while True:
            result, tokens = (
                lengths.randint(n - n // 2, n + n // 2) for n in (work.turn, work.reply)
            )
            if len(ids) + result + tokens > work.end:
                return
            await asyncio.sleep(pause)
            ids = ids + random_ids(result, vocab_size)
            reply = await target.generate(ids, tokens)
            waits.append(reply.first_token_s)
            ids, pause = ids + reply.ids, work.pause * pauses.expovariate(1)

    chats = [system + random_ids(work.start - work.system, vocab_size) for _ in range(work.chats)]
    before, started = await target.counts(), time.perf_counter()
    await asyncio.gather(*(chat(number, ids) for number, ids in enumerate(chats)))
    seconds = time.perf_counter() - started
    return _row(work, seconds, waits, (await target.counts()).since(before))


async def _evicted(target: Target, work: Evicted, rounds: int) -> Report:
    limits, waits, counts, seconds = target.limits, list[float](), list[Counts](), 0.0
    # Even a cache that keeps all it can has no room for two of them.
    count = limits.cache_tokens // work.length + 2
    chats = [random_ids(work.length, limits.vocab_size) for _ in range(count)]
    for ids in chats:
        await target.generate(ids, 1)
    for ids in chats * rounds:
        before = await target.counts()
        reply = await target.generate(ids + random_ids(work.new, limits.vocab_size), 1)
        if (turn := (await target.counts()).since(before)).device_hit_tokens <= work.length // 100:
            waits.append(reply.first_token_s)
            counts.append(turn)
            seconds += reply.first_token_s
        if len(waits) == rounds:
            break
    if not waits:
        raise MoesaicError("No chat left the device. Is the cache smaller than the server says?")
    return _row(work, seconds, waits, Counts(*map(sum, zip(*counts, strict=True))))


def _name(work: Agents | Evicted) -> str:
    sizes = [size for name, size in work._asdict().items() if name not in work._field_defaults]
    return ":".join([type(work).__name__.lower(), *map(str, sizes)])


def _row(work: Agents | Evicted, seconds: float, waits: list[float], counts: Counts) -> Report:
    first_token, prompt_tokens = Percentiles.in_ms(waits)._asdict(), max(counts.prompt_tokens, 1)
    return {
        "work": _name(work),
        "pause_s": work.pause if isinstance(work, Agents) else None,
        "turns": len(waits),
        "turns_per_s": len(waits) / seconds,
        **{f"first_token_ms_{name}": ms for name, ms in first_token.items()},
        "prompt_tokens": counts.prompt_tokens,
        "device_hit_percent": 100 * counts.device_hit_tokens / prompt_tokens,
        "host_hit_percent": 100 * counts.host_hit_tokens / prompt_tokens,
        "preemptions": counts.preemptions,
    }
