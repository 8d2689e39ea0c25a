"""A group of real rank processes on loopback, without Ray."""

import logging
import multiprocessing
import os
import pickle
import runpy
import traceback
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import wait
from pathlib import Path

import torch

from moesaic.core.heartbeat import Heartbeat
from moesaic.core.rank_info import RankInfo
from moesaic.core.settings import Settings
from moesaic.core.step import GraphMode
from moesaic.engine.loop import follow
from moesaic.engine.startup import start_rank
from moesaic.parallel.collectives import Collectives
from moesaic.parallel.links import listen
from tests.support.engines import drafts_only_if_named

SHARED_CARD = Path(__file__).with_name("shared_card")
_HOST = "127.0.0.1"
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__, "torch._dynamo"])


class RankError(Exception):
    pass


def layout_settings(name):
    """The settings for a layout as the logs spell it, such as tp2xdp2+ep."""
    keys = {"tp": "tensor_parallel_size", "dp": "data_parallel_size"}
    sizes = {keys[part[:2]]: int(part[2:]) for part in name.removesuffix("+ep").split("x")}
    return sizes | {"enable_expert_parallel": name.endswith("+ep")}


def layout_flags(name):
    return [
        f"--{key}" if value is True else f"--{key}={value}"
        for key, value in layout_settings(name).items()
        if value
    ]


def posing_as_cards(visible):
    """An environment in which `moesaic serve` has a GPU for each of these ids."""
    path = os.pathsep.join(filter(None, [str(SHARED_CARD), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ",".join(visible)}


def sharing_the_first_card(ranks):
    return posing_as_cards([os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]] * ranks)


class Ranks:
    def __init__(self, settings, pipes):
        self.layout, self._pipes = settings.layout, pipes
        self.logs = _replies(pipes)[0]

    def on_leaders(self, function, arguments):
        """Call `function(rank, argument)` on each shard's first rank, all at once."""
        leaders = self._pipes[:: self.layout.tp]
        for pipe, argument in zip(leaders, arguments, strict=True):
            pipe.send_bytes(pickle.dumps((function, argument)))
        return _replies(leaders, self._pipes)

    def on_all(self, function):
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, None)))
        return _replies(self._pipes)


@contextmanager
def start_ranks(folder, layout, device="cpu", *, set_up=None, nodes=None, **settings):
    """`set_up(index)` runs in each process before its rank starts."""
    defaults = {"dtype": "float32", "kv_cache_tokens": 8192, "gpu_memory_utilization": 0.1}
    defaults["kv_offloading_size"] = 0  # as on the CPU
    options = defaults | layout_settings(layout) | drafts_only_if_named(settings)
    settings = Settings(model=str(folder), device=device, **options)
    size, pipes, processes = settings.layout.size, [], []
    own_cards = device == "cuda" and torch.cuda.device_count() >= size
    try:
        with listen(_HOST) as store:
            for index in range(size):
                where = (nodes or ("here",) * size, _HOST, store.getsockname())
                rank_info = RankInfo(index, *where, b"secret", index if own_cards else 0)
                ours, theirs = _PROCESSES.Pipe()
                shares = device == "cuda" and not own_cards
                arguments = (theirs, settings, rank_info, None if index else store, shares, set_up)
                processes.append(_PROCESSES.Process(target=_be_rank, args=arguments, daemon=True))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
        ranks = Ranks(settings, pipes)
        with _no_late_compiles(ranks) if device == "cuda" else nullcontext():
            yield ranks
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


@contextmanager
def _no_late_compiles(ranks):
    when_ready = ranks.on_all(_count_compiles)
    yield
    assert ranks.on_all(_count_compiles) == when_ready


def _count_compiles(rank, _):
    return rank.compiles.count


def _replies(pipes, watched=None):
    """Raise at the first failure, since the other ranks may then never answer."""
    replies = {}
    while len(replies) < len(pipes):
        for pipe in wait(watched or pipes):
            replies[pipe] = pickle.loads(pipe.recv_bytes())
            if isinstance(replies[pipe], RankError):
                raise replies[pipe]
    return [replies[pipe] for pipe in pipes]


def _return_every_rows_logits(rank):
    """A rank has the logits of the rows that it samples, and tests compare them all."""
    runner, launch = rank.runner, rank.runner.launch
    uncounted = Collectives(rank.topology.shard._group)

    @torch.inference_mode()
    def launch_and_gather(plan, shape, masks=None):
        output = launch(plan, shape, masks)
        rows = shape.num_tokens if shape.mode is GraphMode.DECODE else plan.num_rows
        if not (plan.num_rows and runner._sampler._is_shared(rows)):
            return output
        logits = torch.zeros_like(output.logits)
        for _, own in runner._sampler._blocks(rows):
            logits[own] = output.logits[own]
        return output._replace(logits=uncounted.all_reduce(logits))

    runner.launch = launch_and_gather


def _be_rank(pipe, settings, rank_info, store, shares_card, set_up):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", RES_OPTIONS="attempts:0")
    torch.set_num_threads(1)
    logs, handler, logger = [], logging.Handler(), logging.getLogger("moesaic")
    handler.emit = lambda record: logs.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)

    def report(*_):
        pipe.send_bytes(pickle.dumps(RankError(f"rank {rank_info.rank}: {traceback.format_exc()}")))

    Heartbeat.fail = report  # of a follower's thread
    try:
        if shares_card:
            runpy.run_path(str(SHARED_CARD / "sitecustomize.py"))
        if set_up:
            set_up(rank_info.rank)
        rank = start_rank(settings, rank_info, store)
        _return_every_rows_logits(rank)
        if rank.topology.links.leader:
            follow(rank)
        reply = logs
        while True:
            pipe.send_bytes(pickle.dumps(reply))
            function, argument = pickle.loads(pipe.recv_bytes())
            reply = function(rank, argument)
    except Exception:
        report()
