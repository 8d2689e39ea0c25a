"""Strikes every part of a cluster on loopback, under load: python -m scripts.fault_soak

It fails if a token is lost or repeated, or a stream ends whose own router and proxy lived.
"""

import argparse
import asyncio
import json
import math
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tests.support.checked_streams import CheckedStreams
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.faults import ROUTER, haproxies
from tests.support.link_relay import LinkRelay
from tests.support.ray_cluster import ROUTER_HOSTS, kill, ray_cluster_with_redis
from tests.support.server import is_alive
from tests.support.tools import ROOT

CONFIG = (ROOT / "deploy" / "serve" / "router-nodes.yaml").read_text()
GROUPS, PREFILL_GROUPS, STREAMS = 2, 1, 12
SETTINGS = {
    "device": "cpu",
    "groups": GROUPS,
    "prefill_groups": PREFILL_GROUPS,
    "prefill_threshold": 64,
    "kv_offloading_size": 0.1,
    "enforce_eager": True,
    "max_num_seqs": 16,
    "kv_cache_tokens": 16384,
    "step_timeout": 10,
}
# Of 200. The slow ones are rare.
MIX = {
    "kill_rank": 18,
    "freeze_rank": 3,
    "kill_group": 8,
    "kill_prefill_rank": 12,
    "freeze_prefill_rank": 3,
    "kill_prefill_group": 6,
    "reset_transfer": 30,
    "silence_transfer": 4,
    "kill_router": 20,
    "freeze_router": 4,
    "kill_proxy": 25,
    "freeze_proxy": 4,
    "kill_proxy_manager": 6,
    "kill_head": 5,
    "reset_link": 48,
    "silence_link": 4,
}
GAUGES = ["cache_pages_used", "requests_open"]
GAUGES += [f"sequences_{state}" for state in ("transferring", "waiting", "running")]


@dataclass
class Fault:
    kind: str
    node: int | None = None  # whose proxy it ends
    router: int | None = None  # the process that it ends


async def until(condition, limit_s=300):
    async with asyncio.timeout(limit_s):
        while not await asyncio.to_thread(condition):
            await asyncio.sleep(0.25)


class Soak:
    def __init__(self, cluster, folder, seed):
        self.cluster, self.folder = cluster, folder
        self.relay, self.transfers = LinkRelay(), LinkRelay()  # from routers; from decode shards
        self.rng = random.Random(seed)

    def start(self, desks):
        model = save_tiny_checkpoint("qwen3_moe", self.folder / "model")
        watched = {"SOAK_RELAYS": " ".join(map(str, desks)), "SOAK_REQUESTS": str(self.folder)}
        watched["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, ROOT / "service"]))
        self.worker = self.cluster.add_worker(cpus=GROUPS + PREFILL_GROUPS)
        self.nodes = [
            self.cluster.add_router_node(host, "tests.support.watched_routers", **watched)
            for host in ROUTER_HOSTS
        ]
        self.cluster.deploy(CONFIG, model=str(model), **SETTINGS)
        self.cluster.wait_until_quiet()
        self.streams = CheckedStreams([node.api for node in self.nodes], STREAMS)

    def is_whole(self):
        """Every router reaches every group, and every node's proxy a router."""
        links = Counter(link.port for link in list(self.relay.links) if not link.silent)
        return (
            list(links.values()) == [len(self.nodes)] * (GROUPS + PREFILL_GROUPS)
            and len(self.cluster.replicas("Router", "RUNNING")) == len(self.nodes)
            and all(node.api.answers() for node in self.nodes)
        )

    async def strike(self, kind):
        """Return once the service has healed, and has answered more through each node."""
        how, _, part = kind.partition("_")
        self.streams.begin(fault := Fault(kind))
        if part == "head":
            await asyncio.to_thread(kill, self.cluster.head)
            await self.more_replies()
            await asyncio.to_thread(self.cluster.restart_head)
        elif part == "link":
            link = self.rng.choice(self.relay.links)
            link.silent = how == "silence"
            if not link.silent:
                link.reset()
            await until(lambda: link not in self.relay.links)
        elif part == "transfer":
            await self.fail_transfers(how)
        else:
            victim = await asyncio.to_thread(self.choose_victim, part, fault)
            victim.kill() if how == "kill" else victim.suspend()
            await until(lambda: not is_alive(victim))
        await self.more_replies()
        await until(self.is_whole)
        self.streams.fault = None
        await self.more_replies()

    async def fail_transfers(self, how):
        """Spoil new transfers, each at another point, until a shard has counted a failure."""

        def spoil(link):
            link.silent = how == "silence"
            link.bytes_left = math.inf if link.silent else self.rng.randrange(4096)

        before = await asyncio.to_thread(self.count, "failed_transfers")
        self.transfers.on_link = spoil
        await until(lambda: self.count("failed_transfers") > before)
        self.transfers.on_link = lambda link: None

    def count(self, name):
        return self.nodes[0].api.metric(f"moesaic_{name}_total")

    def prefills(self, rank):
        return any(each.laddr.port in self.transfers.servers for each in rank.net_connections())

    def choose_victim(self, part, fault):
        of_prefill = part.startswith("prefill")
        if part.endswith("rank"):
            ranks = self.worker.processes_named("ray::Rank")
            return self.rng.choice([each for each in ranks if self.prefills(each) == of_prefill])
        if part.endswith("group"):
            name = f"ray::ServeReplica:moesaic:{'Prefill' * of_prefill}Group"
            return self.rng.choice([p for node in self.nodes for p in node.processes_named(name)])
        node = self.rng.choice(self.nodes)
        if part == "router":
            [victim] = node.processes_named(ROUTER)
            fault.router = victim.pid
            return victim
        fault.node = self.nodes.index(node)
        found = haproxies(node) if part == "proxy" else node.processes_named("ray::HAProxyManager")
        return max(found, key=lambda each: each.create_time())

    async def more_replies(self):
        whole = self.streams.whole
        before = whole.copy()
        await until(lambda: all(whole[node] > before[node] for node in range(len(self.nodes))))

    def unexcused(self):
        """The failed streams whose own proxy and router were not struck."""
        routers = {
            salt: int(file.name)
            for file in self.folder.glob("[0-9]*")
            for salt in file.read_text().split()
        }

        def ends(fault, stream):
            # A request that no router has seen may have been on its way to the one that died.
            own_router = fault.router and routers.get(stream.salt, fault.router) == fault.router
            return own_router or fault.node == stream.node

        failed = self.streams.failed
        return [each for each in failed if not any(ends(fault, each) for fault in each.struck)]

    def is_free(self):
        return not any(self.nodes[0].api.metric(f"moesaic_{name}") for name in GAUGES)


def draw_faults(count, rng):
    """Each kind once, then in the mix's shares."""
    rest = list((Counter(MIX) - Counter(MIX.keys())).elements()) * (1 + count // 200)
    return [*MIX, *rng.sample(rest, len(rest))][:count]


async def soak(arguments):
    seconds = {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        cluster = stack.enter_context(ray_cluster_with_redis(Path(folder)))
        run = Soak(cluster, Path(folder), arguments.seed)
        await asyncio.to_thread(run.start, [await run.relay.start(), await run.transfers.start()])
        await until(run.is_whole)
        streams = run.streams
        await streams.learn_replies()
        load = asyncio.create_task(streams.run())
        await run.more_replies()
        for number, kind in enumerate(arguments.only or draw_faults(arguments.faults, run.rng), 1):
            began = time.monotonic()
            await run.strike(kind)
            seconds.setdefault(kind, []).append(time.monotonic() - began)
            print(f"{number}: {kind}, healed in {seconds[kind][-1]:.1f} s", file=sys.stderr)
            assert not streams.wrong, streams.wrong
            assert not run.unexcused(), run.unexcused()
        streams.stopping = True
        await load
        assert not streams.wrong + run.unexcused()
        await until(run.is_free)
        continued = await asyncio.to_thread(run.count, "continuations")
    await until(lambda: not run.relay.links + run.transfers.links)
    return {
        "faults": {kind: len(each) for kind, each in seconds.items()},
        "whole": streams.whole.total(),
        "continued": continued,
        "transfers": run.transfers.joined,
        "cut_with_their_router_or_proxy": sum(bool(each.tokens) for each in streams.failed),
        "refused": sum(not each.tokens for each in streams.failed),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=MIX, help="these faults, in this order")
    parser.add_argument("--seed", type=int, default=0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the cluster would outlive it
    print(json.dumps(asyncio.run(soak(parser.parse_args()))))


if __name__ == "__main__":
    main()
