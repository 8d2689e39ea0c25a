"""When a step may outgrow the largest graph."""

import random

import pytest

from moesaic.core.sequence import SequenceRequest
from moesaic.core.step import Capacity
from moesaic.scheduling.scheduler import Scheduler
from tests.support.toy_device import ToyDevice

GRAPH, STEP = 32, 128


def steps_with_prompts(decodes, *bursts, graph_tokens=GRAPH):
    """Each burst of prompts arrives once the last has been read. Return their steps' tokens."""
    capacity = Capacity(32, STEP, 512, 200)
    scheduler = Scheduler(capacity, prefix_caching=False, graph_tokens=graph_tokens)
    device, sizes = ToyDevice(random.Random(0), hybrid=False), []
    for number in range(decodes):
        scheduler.add(SequenceRequest(f"stream {number}", [1], 100))
    if decodes:
        scheduler.commit(device.run(scheduler.plan()))
    for burst in bursts:
        for number, length in enumerate(burst):
            scheduler.add(SequenceRequest(str(number), [1] * length, 1))
        while (plan := scheduler.plan()) and plan.prefills:
            sizes.append(plan.num_tokens)
            scheduler.commit(device.run(plan))
        if plan:
            scheduler.commit(device.run(plan))
    return sizes


@pytest.mark.parametrize("burst", [[40], [20, 20], [30, 10]])
def test_beside_decodes_a_few_tokens_too_many_wait_for_the_next_graph(burst):
    assert steps_with_prompts(2, burst) == [GRAPH, 12]


def test_a_backlog_gets_whole_steps_until_it_is_gone():
    assert steps_with_prompts(2, [300], [40]) == [GRAPH, STEP, STEP, 20, GRAPH, 12]


def test_with_no_stream_to_hold_up_a_prompt_runs_whole():
    assert steps_with_prompts(0, [40]) == [40]


def test_so_it_does_without_graphs():
    assert steps_with_prompts(2, [40], graph_tokens=0) == [42]


def test_and_where_decodes_would_leave_it_less_than_half_a_graph():
    assert steps_with_prompts(16, [40]) == [GRAPH, 40]
    assert steps_with_prompts(17, [40]) == [57]
