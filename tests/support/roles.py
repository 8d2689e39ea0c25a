"""A real router in front of a prefill group and a decode group of real ranks, without Ray."""

import asyncio
import json
import os
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from unittest import mock

import psutil
import pytest
import torch

from moesaic.core.sequence import SequenceRequest
from moesaic.core.shard import ShardKey
from moesaic.core.step import PAGE_SIZE
from moesaic.engine.engine import Engine
from moesaic.engine.loop import EngineLoop
from moesaic.rpc import loans
from moesaic.rpc.shard_client import ShardClient
from moesaic.rpc.shard_server import ShardServer
from moesaic.runner import transport
from moesaic.runner.copier import pools_of
from tests.support.admin import AdminStack
from tests.support.engines import GREEDY, tiny_engine
from tests.support.ranks import Ranks, start_ranks
from tests.support.router_stack import PATIENCE_S, LoopThread, RouterStack, eventually
from tests.support.server import is_alive

SIZES = {"kv_cache_tokens": 1024, "max_num_seqs": 4, "max_num_batched_tokens": 64}
EAGER = {"enforce_eager": True}
THRESHOLD = 64
_ROLES = {"prefill_groups": 1, "kv_offloading_size": 1 / 16}
_OF_THE_ROUTER = {"local", "enable_lora", "enable_return_routed_experts"}
_engines = []  # of this process


def _serve(rank, role):
    _engines.append(engine := Engine(rank, adaptive_speculation=False))
    shard = EngineLoop(engine)
    server = ShardServer(shard, f"secret of {role}", role, shard.pages)
    return LoopThread().run(server.start("127.0.0.1"))


def cached_pages(engine, prompt):
    """Each tensor's part of the prompt's whole pages, in the first pool."""
    sequence = engine.scheduler.sequence_for(SequenceRequest("", prompt, 1, GREEDY))
    keys, runner = sequence.keys(0, len(prompt) // PAGE_SIZE), engine.rank.runner
    pages = engine.scheduler.cache.page_groups[0].pool.find(keys)
    assert len(pages) == len(keys)
    parts = pools_of(runner.caches, runner.capacity)[0].parts
    return [part[pages].view(torch.float32).cpu() for part in parts]


def served_pages(_, prompt):
    return cached_pages(_engines[0], prompt)


def use_transport(name, _):
    os.environ.update(UCX_TLS=name, UCX_NET_DEVICES="lo")
    transport.READ_TIMEOUT_S = 3


def own_pid(*_):
    return os.getpid()


def before_reads(rank, strike):
    """Kill or suspend a process just before this rank's next read."""
    (pid, how), own = strike, rank.copies.transfers.transport

    def start(*arguments):
        del own.start
        getattr(victim := psutil.Process(pid), how)()
        eventually(lambda: not is_alive(victim) or victim.status() == psutil.STATUS_STOPPED)
        own.start(*arguments)

    own.start = start


@dataclass
class Group:
    role: str
    ranks: Ranks
    addresses: list

    def join(self, stack):
        for index, address in enumerate(self.addresses):
            client = stack.run(ShardClient.connect(address, f"secret of {self.role}"))
            stack.call(stack.router.add_shard, ShardKey(self.role, index), client)

    def count(self, stack, field):
        stats = stack.run(stack.router.fetch_stats())
        return sum(getattr(own, field) for key, own in stats.items() if key.group == self.role)


@dataclass
class Here(Group):
    shard: EngineLoop
    engine: Engine
    server: ShardServer
    thread: LoopThread

    def between_steps(self, call):
        done = Future()
        self.shard._post(lambda: done.set_result(call()))
        return done.result(PATIENCE_S)

    def vanish(self):
        self.thread.run(self.server._server.stop(0))

    def held_places(self):
        pools = self.engine.scheduler.cache.tier.pools
        return self.between_steps(lambda: sum(each.num_pages - each.num_free for each in pools))


@contextmanager
def group(folder, role, layout, device="cpu", **settings):
    with start_ranks(folder, layout, device, **SIZES | _ROLES | settings) as ranks:
        yield Group(role, ranks, ranks.on_leaders(_serve, [role] * ranks.layout.dp))


@contextmanager
def router_of(folder, *groups, **settings):
    own = {name: settings[name] for name in settings.keys() & _OF_THE_ROUTER}
    with AdminStack(folder, prefill_threshold=THRESHOLD, **own) as stack:
        for each in groups:
            each.join(stack)
        yield stack


@contextmanager
def split(folder, layouts, device="cpu", **settings):
    """Yield the router, the prefill group and the decode group."""
    with ExitStack() as held:
        groups = [
            held.enter_context(group(folder, role, layout, device, **settings))
            for role, layout in zip(("prefill", "decode"), layouts, strict=True)
        ]
        yield held.enter_context(router_of(folder, *groups, **settings)), *groups


def engine_with_a_role(folder, **settings):
    return tiny_engine(folder, **SIZES | EAGER | _ROLES | settings)


def shard_here(folder, role, **settings):
    """A group of one rank in this process."""
    engine = engine_with_a_role(folder, **settings)
    engine.rank.copies.copier.memory.wait()  # or an early transfer finds no room
    engine.follow_growth()
    shard = EngineLoop(engine)
    thread, server = LoopThread(), ShardServer(shard, f"secret of {role}", role, shard.pages)
    return Here(role, None, [thread.run(server.start("127.0.0.1"))], shard, engine, server, thread)


@contextmanager
def roles_here(folder, of_decode=(), **settings):
    """As `split`, in this process. In the end no page may be held."""
    prefill = shard_here(folder, "prefill", **settings)
    decode = shard_here(folder, "decode", **settings | dict(of_decode))
    with router_of(folder, prefill, decode, **settings) as stack:
        yield stack, prefill, decode
        assert_nothing_is_held(stack)
    for each in (prefill, decode):
        eventually(lambda each=each: not each.held_places())
        each.vanish()


def transfers(stack, decode):
    """How many have succeeded, and how many have failed."""
    return decode.count(stack, "transfers"), decode.count(stack, "failed_transfers")


@contextmanager
def around_loans(before=lambda: None, after=lambda: None):
    """Make calls before each loan is asked for, and between its reading and its confirmation."""
    loan_from = loans.loan_from

    @asynccontextmanager
    async def disturbed(*arguments):
        await asyncio.to_thread(before)
        async with loan_from(*arguments) as loan:
            yield loan
            await asyncio.to_thread(after)

    with mock.patch.object(loans, "loan_from", disturbed):
        yield


@contextmanager
def one_group(folder, device="cpu", **settings):
    with RouterStack(folder) as stack:
        settings = SIZES | EAGER | settings
        if settings.get("kv_cache_dtype") == "fp8":  # or it would fit scales of its own
            settings |= _ROLES
        stack.add_shard(shard=EngineLoop(tiny_engine(folder, device, **settings)))
        yield stack


def complete(stack, prompt, max_tokens=12, **options):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0}
    body |= {"return_token_ids": True, "ignore_eos": True}
    status, text = stack.request("/v1/completions", body | options)
    assert status == 200, text
    return json.loads(text)


def assert_same(reply, expected, tolerance=1e-3):
    """A random model's tokens hardly depend on its context, but their logprobs do."""
    for ours, theirs in zip(reply["choices"], expected["choices"], strict=True):
        assert ours["token_ids"] == theirs["token_ids"]
        assert ours["finish_reason"] == theirs["finish_reason"]
        logprobs = theirs["logprobs"]["token_logprobs"]
        assert ours["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=tolerance)


def assert_nothing_is_held(stack):
    def held():
        stats = stack.run(stack.router.fetch_stats()).values()
        return sum(each.used_pages + each.used_states + each.transferring for each in stats)

    eventually(lambda: not held())
