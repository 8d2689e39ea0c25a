"""What tests ask of a rank's process. Each takes the rank and one argument."""

from typing import NamedTuple
from unittest import mock

import torch

from moesaic.core.sequence import SamplingParams, SequenceRequest
from moesaic.core.step import StepShape
from moesaic.engine.engine import Engine
from moesaic.graphs.buckets import Buckets
from moesaic.parallel.agree import agree, announce
from moesaic.runner import runner as runners
from moesaic.runner.narrow_head import head_to_narrow
from moesaic.runner.results import PendingResult
from tests.support.engines import run_all


class Stepped(NamedTuple):
    shape: StepShape
    logits: torch.Tensor
    bytes_sent: int


def plan_ahead(_index):
    """A `set_up`: read each step's tokens only after the next is launched, as on a GPU."""
    PendingResult.overlaps = True


def run_plans(rank, steps):
    """`steps` has a plan for each step, and whether to run it eagerly."""
    runner, topology, results = rank.runner, rank.topology, []
    launch = runner.launch

    def keep(plan, shape, masks):
        before = topology.world.bytes_sent
        output = launch(plan, shape, masks)
        logits = output.logits.to("cpu", torch.float32, copy=True)
        results.append(Stepped(shape, logits, topology.world.bytes_sent - before))
        return output

    with mock.patch.object(runner, "launch", keep):
        for plan, eager in steps:
            shape = agree(plan, Buckets() if eager else rank.memory.buckets, topology.links.peers)
            if shape is not None:
                announce(plan, shape, topology.links.followers)
                rank.launch(plan, shape)
    return results


def run_requests(rank, script):
    """Step as often as `script` is long. Its entries are requests to add, or ids to abort."""
    engine, tokens = Engine(rank, adaptive_speculation=False), {}
    for arrivals in script:
        engine.add([each for each in arrivals if isinstance(each, SequenceRequest)])
        engine.abort([each for each in arrivals if isinstance(each, str)])
        for update in engine.step():
            tokens.setdefault(update.id, []).extend(update.token_ids)
    assert not engine.has_work
    return tokens, engine.stats()


def run_pooled(rank, requests):
    """Return each request's vector. Every shard steps equally often."""
    engine = Engine(rank)
    engine.add(requests)
    vectors = {update.id: update.vector for _ in range(40) for update in engine.step()}
    return [memoryview(vectors[request.id]).cast("f").tolist() for request in requests]


def run_turns(rank, turns):
    """A shard that is done steps on, until its peers are too."""
    engine, results = Engine(rank, adaptive_speculation=False), []
    for requests in turns:
        results += run_all(engine, requests)
        step = None
        while step != (step := rank.topology.heartbeat.step):
            engine.step()
    return results


def greedy(name, prompt, max_tokens):
    return SequenceRequest(name, prompt, max_tokens, SamplingParams(temperature=0))


def weights(rank, _):
    return {name: weight.cpu() for name, weight in rank.runner.model.state_dict().items()}


def narrow_every_head(_index):
    """A `set_up`: draft with the 4-bit projection, as a 16-bit model on a GPU does."""
    runners.head_to_narrow = lambda model, *_, **__: head_to_narrow(model, 2, on_gpu=True)
