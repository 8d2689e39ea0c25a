"""Under Ray, every layout gives the greedy tokens of transformers, as a single rank does."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import two_nodes
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.lifecycle import open_request, wait_for_sequences
from tests.support.ranks import layout_flags, layout_settings
from tests.support.served import Served
from tests.support.served_models import GRANITE
from tests.support.server import MOESAIC, launch, serve, wait_until

FLAGS = (
    "--device=cpu",
    "--dtype=float32",
    "--served-model-name=test",
    "--max-num-seqs=16",
    "--max-num-batched-tokens=2100",  # past the largest bucket
    "--kv-cache-tokens=8192",
    "--speculative-tokens=0",  # these tests count steps
)
LAYOUTS = [("tp2", 1), ("dp2+ep", 1), ("tp2+ep", 1), ("tp2xdp2+ep", 1), ("tp2xdp2+ep", 2)]
CASES = [
    pytest.param(
        (model, layout, nodes),
        id=f"{model.split('/')[0]}-{layout}-{nodes}",
        marks=[] if (model, nodes) == ("qwen3_moe", 2) else [pytest.mark.slow],
    )
    for model in ("qwen3_moe", GRANITE)
    for layout, nodes in LAYOUTS
]


@pytest.fixture(scope="module", params=CASES)
def served(request, tmp_path_factory):
    model, layout, nodes = request.param
    if model != GRANITE:
        folder = tmp_path_factory.mktemp(model)
        model = save_tiny_checkpoint(model, folder, max_position_embeddings=8192)
    command = MOESAIC if nodes == 1 else two_nodes.COMMAND
    with serve(model, *FLAGS, *layout_flags(layout), command=command, timeout_s=550) as server:
        wait_until(server.is_healthy)
        sizes = layout_settings(layout)
        served = Served.of(server, model)
        served.shards = sizes.get("data_parallel_size", 1)
        ranks = Counter(rank.ppid() for rank in server.processes_named("ray::Rank"))  # by raylet
        size = served.shards * sizes.get("tensor_parallel_size", 1)
        assert [*ranks.values()] == [size // nodes] * nodes
        yield served
        served.reference = None
        assert "has failed" not in server.log


def test_one_busy_shard_beside_idle_ones(served):
    idle = served.server.metric("moesaic_idle_steps_total")
    for start in (0, 20):  # each shard in turn
        prompt = served.prompt(start, 12)
        assert [served.over_http(prompt, 8)] == served.expected([prompt], 8)
    expected = idle + 16 * (served.shards - 1)
    wait_until(lambda: served.server.metric("moesaic_idle_steps_total") == expected)


def test_concurrent_requests_on_both_sides_of_bucket_edges(served):
    prompts = [served.prompt(40 + n, n) for n in (1, 7, 8, 9, 16, 17, 32, 33, 3)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        actual = list(pool.map(lambda prompt: served.over_http(prompt, 8), prompts))
    assert actual == served.expected(prompts, 8)


@pytest.mark.parametrize(
    ("length", "mode"), [(64, "piecewise"), (65, "piecewise"), (2049, "eager")]
)
def test_a_prefill_beside_a_decode_that_is_then_aborted(served, length, mode):
    if mode == "eager" and served.shards == 1:
        length = 4095  # on the decode's own shard, any shorter prompt is cut to fit two graphs
    server, prompt = served.server, served.prompt(length % 100 + 30, length)
    with open_request(server, 1000, stream=True) as decoding:
        decoding.getresponse().readline()
        steps = server.metric("moesaic_steps_total", mode=mode)
        assert [served.over_http(prompt, 3)] == served.expected([prompt], 3)
        assert server.metric("moesaic_steps_total", mode=mode) == steps + served.shards
    wait_for_sequences(server, 0)


def test_an_abort_in_mid_step_leaves_the_others_right(served):
    server, prompt = served.server, served.prompt(150, 10)
    [frozen, *_] = server.processes_named("ray::Rank")
    with ThreadPoolExecutor() as pool:
        with open_request(server, 1000, stream=True) as doomed:
            doomed.getresponse().readline()
            frozen.suspend()  # the others now wait for it, inside a step
            survivor = pool.submit(served.over_http, prompt, 8)
            wait_until(lambda: server.metric("moesaic_requests_open") == 2)
        wait_until(lambda: server.metric("moesaic_requests_open") == 1)
        frozen.resume()
        assert [survivor.result()] == served.expected([prompt], 8)
    wait_for_sequences(server, 0)
    assert server.metric("moesaic_cache_pages_used") == 0


@pytest.mark.slow
def test_a_cluster_that_is_too_small_says_what_is_missing(tiny_checkpoint):
    flags = ("--device=cpu", "--placement-timeout=1", *layout_flags("tp2xdp3"))
    with launch(tiny_checkpoint, *flags, command=two_nodes.COMMAND) as server:
        server.wait_for_line("A group of tp2xdp3 needs 6 CPUs, and 4 of the cluster's 4 are free.")
        assert not server.processes_named("ray::Rank")
