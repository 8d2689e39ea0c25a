"""Stopping, failing and starting again."""

import signal

import pytest

from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.clients import grpc_client
from tests.support.lifecycle import (
    ENDLESS,
    SHORT,
    assert_ends_in_an_error,
    assert_nothing_is_left,
    open_request,
    read_chunks,
    wait_for_sequences,
)
from tests.support.served_models import QUICK_FLAGS
from tests.support.server import launch, serve, wait_until


def test_sigterm_drains_and_an_immediate_restart_works(tiny_checkpoint):
    with serve(tiny_checkpoint, *QUICK_FLAGS) as first:
        expected = first.post("/v1/completions", SHORT)["choices"]
        [rank] = first.processes_named("ray::Rank")
        rank.suspend()  # so that the short stream is still open at the signal, on any machine
        with (
            open_request(first, 50, stream=True) as finishing,
            open_request(first, ENDLESS, stream=True) as endless,
        ):
            wait_until(lambda: first.metric("moesaic_requests_open") == 2)
            first.signal(signal.SIGTERM)
            wait_until(lambda: not first.is_healthy())
            assert first.request("POST", "/v1/completions", SHORT)[0] == 503
            rank.resume()
            choices = [chunk["choices"][0] for chunk in read_chunks(finishing)]
            assert sum(len(choice["token_ids"]) for choice in choices) == 50
            assert choices[-1]["finish_reason"] == "length"
            assert_ends_in_an_error(endless)
        assert first.wait() == 0
        assert_nothing_is_left(first)

    with serve(tiny_checkpoint, *QUICK_FLAGS, ports=(first.port, first.grpc_port)) as second:
        assert second.post("/v1/completions", SHORT)["choices"] == expected
        with open_request(second, ENDLESS, stream=True):
            wait_for_sequences(second, 1)
            second.signal(signal.SIGINT)
            second.wait_for_line("Stopping")
            second.signal(signal.SIGINT)  # a second Ctrl-C does not wait for the stream
            assert second.wait() == 0
        assert_nothing_is_left(second)


@pytest.mark.parametrize(
    ("number", "awaited"), [(signal.SIGINT, "ray::"), (signal.SIGTERM, "ray::Rank")]
)
def test_a_signal_during_start_up_leaves_nothing(tiny_checkpoint, number, awaited):
    with launch(tiny_checkpoint, *QUICK_FLAGS) as server:
        wait_until(lambda: server.processes_named(awaited))
        server.signal(number)
        assert server.wait() == 0
        assert "ready in" not in server.log
        assert_nothing_is_left(server)


@pytest.mark.slow
def test_sigkill_leaves_nothing(tiny_checkpoint):
    with launch(tiny_checkpoint, *QUICK_FLAGS) as server:
        wait_until(lambda: server.processes_named("ray::Rank"))
        server.signal(signal.SIGKILL)
        server.wait()
        wait_until(lambda: not server.processes())
        assert_nothing_is_left(server)


@pytest.mark.slow
def test_a_dead_rank_is_replaced_and_its_requests_go_on(tiny_checkpoint):
    with serve(tiny_checkpoint, *QUICK_FLAGS) as server, grpc_client(server) as stub:
        expected = server.post("/v1/completions", SHORT)["choices"]
        request = pb.GenerateRequest(token_ids={"ids": [1]}, max_tokens=600, sampling={"seed": 1})
        undisturbed = stub.Generate(request).choices[0].token_ids

        def kill_the_rank():
            [rank] = server.processes_named("ray::Rank")
            rank.kill()
            wait_until(lambda: not server.is_healthy())

        with (
            open_request(server, ENDLESS, stream=True),
            open_request(server, 600, stream=False) as whole,
        ):
            wait_for_sequences(server, 2)
            first = next(call := stub.GenerateStream(request))
            kill_the_rank()
            choices = [choice for message in (first, *call) for choice in message.choices]
            assert [id_ for choice in choices for id_ in choice.token_ids] == undisturbed
            assert whole.getresponse().status == 200
        assert server.metric("moesaic_continuations_total") >= 2
        wait_for_sequences(server, 0)

        kill_the_rank()  # while idle: no request is needed to notice it
        wait_until(server.is_healthy)
        assert server.post("/v1/completions", SHORT)["choices"] == expected
        assert len(server.processes_named("ray::Rank")) == 1
        assert len(server.processes_named("ray::ServeReplica:moesaic:Group")) == 1
        assert server.log.count("Rank 0 has failed") == 2
        assert server.metric("moesaic_group_restarts_total") == 2

        # Without Ray nothing could be replaced again, so the server must end and say why.
        [raylet] = [process for process in server.processes() if process.name() == "raylet"]
        raylet.kill()
        assert server.wait() == 1
        assert "Ray stopped unexpectedly" in server.log
        assert_nothing_is_left(server)
