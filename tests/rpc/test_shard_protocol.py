import asyncio
import random
from dataclasses import astuple, replace
from queue import SimpleQueue

import grpc
import pytest

from moesaic.core.errors import InvalidRequestError, UnavailableError
from moesaic.core.sequence import (
    FinishReason,
    Image,
    SamplingParams,
    SequenceRequest,
    SequenceUpdate,
    ThinkingBudget,
    TokenRules,
)
from moesaic.core.shard import ExpertLoad, ShardStats
from moesaic.rpc import frames, shard_server
from moesaic.rpc.internal import shard_pb2 as pb
from moesaic.rpc.internal.shard_pb2_grpc import ShardServiceStub
from moesaic.rpc.shard_client import ShardClient
from moesaic.rpc.shard_server import ShardServer
from tests.support.router_stack import PATIENCE_S, LoopThread, eventually
from tests.support.scripted_shard import INFO, SECRET, ScriptedShard, scored

ROUTER = [("authorization", SECRET)]


class Rig(LoopThread):
    def __init__(self):
        super().__init__()
        self.shard = ScriptedShard()
        self.server = ShardServer(self.shard, SECRET)
        self.address = self.run(self.server.start("127.0.0.1"))
        self.clients = []

    def connect(self):
        self.clients.append(self.run(ShardClient.connect(self.address, SECRET)))
        return self.clients[-1]

    def submit(self, client, *requests):
        inbox = Inbox()
        self.call(client.submit, requests, inbox)
        return inbox

    def open(self, client, id_):
        inbox = self.submit(client, SequenceRequest(id_, (1,), 2))
        eventually(lambda: id_ in self.shard.open)
        return inbox


class Inbox(SimpleQueue):
    on_update = on_error = SimpleQueue.put

    def on_lost(self, *, planned):
        self.put("stopped" if planned else "lost")

    def next(self):
        return self.get(timeout=PATIENCE_S)


@pytest.fixture
def rig():
    rig = Rig()
    yield rig
    for client in rig.clients:
        rig.run(client.close())
    rig.run(rig.server.stop(0))
    rig.close()


def test_info_and_stats_arrive_unchanged(rig):
    client = rig.connect()
    load = tuple(ExpertLoad(rank, layer, rank << 40) for rank in range(8) for layer in range(94))
    lists = {"expert_load": load, "queue_counts": (0, 2**40), "drafted": (5, 3), "accepted": (2, 1)}
    rig.shard.stats = ShardStats(waiting=3, late_compiles=2**40, idle_steps=5, **lists)
    assert (client.info, rig.run(client.fetch_stats())) == (INFO, rig.shard.stats)


def test_closing_during_a_scrape_is_an_error_and_not_a_cancellation(rig):
    client = rig.connect()

    async def close_while_asking():
        return await asyncio.gather(client.close(), client.fetch_stats(), return_exceptions=True)

    assert isinstance(rig.run(close_while_asking())[1], UnavailableError)


def test_requests_arrive_unchanged_and_choices_share_their_prompt(rig):
    prompt = (5, 0, 7)
    sampling = SamplingParams(0.7, 3, 0.9, 0.1, 0.2, -0.3, 1.1, ((0, -1.5), (4, 2)), 2**64 - 1, 0)
    requests = [
        SequenceRequest("a", prompt, 4, sampling, 0, frozenset({0, 9})),
        SequenceRequest("b", prompt, 4, sampling, 1),
        SequenceRequest("c", (8,), 1, grammar="start: /a/", prompt_logprobs=0, priority=-5),
        SequenceRequest("d", (8,), 3, grammar="start: /a/", output_ids=(1, 2), min_tokens=2),
        SequenceRequest("e", (8,), 1, cache_salt=b"salt"),
    ]
    rig.submit(rig.connect(), *requests)
    eventually(lambda: rig.shard.submitted)
    assert rig.shard.submitted == requests
    assert rig.shard.submitted[0].prompt_ids is rig.shard.submitted[1].prompt_ids


def test_what_sequences_share_is_sent_and_kept_once():
    sampling = SamplingParams(logit_bias=tuple((id_, 1.0) for id_ in range(1000)))
    rules = TokenRules((*range(1000),), ((1,), (2, 3)), ThinkingBudget(0, "", "</", (4, 5)))
    requests = [
        SequenceRequest(str(n), (n,), 1, replace(sampling, seed=n), rules=rules) for n in range(50)
    ]
    frame = frames.encode_submit([*requests, plain := SequenceRequest("plain", (1,), 1)])
    assert frame.ByteSize() < 1.5 * frames.encode_submit(requests[:1]).ByteSize()
    first, *others, last = frames.decode_submit(frame.submit, {})
    assert (first.sampling, astuple(first.rules), last) == (sampling, astuple(rules), plain)
    assert [each.sampling.seed for each in others] == [*range(1, 50)]
    for each in others:
        assert each.rules is first.rules
        assert each.sampling.logit_bias is first.sampling.logit_bias


def test_updates_survive_a_frame_and_cached_tokens_are_sent_once():
    updates = [
        SequenceUpdate("a", (1,)),
        SequenceUpdate("b", (2, 3), (scored(2, 2), scored(3, 0)), FinishReason.STOP),
        SequenceUpdate("c", (), finish_reason=FinishReason.LENGTH),
        SequenceUpdate("e", (), prompt_logprobs=(scored(1, 2),)),
        SequenceUpdate("f", (), grammar_error="too complex"),
        SequenceUpdate("g", (5,), queue_seconds=0.3),
        SequenceUpdate("h", (6,), preemptions=2),
        SequenceUpdate("d", (4,), cached_tokens=16),
    ]
    told = dict.fromkeys("abcdefgh", 0)
    assert list(frames.decode_step(frames.encode_step(updates, told).step)) == updates
    assert not frames.encode_step(updates[-1:], told).step.details


@pytest.mark.parametrize("seed", range(5))
def test_every_row_of_a_frame_keeps_its_own_logprobs(seed):
    rng = random.Random(seed)

    def some(most):
        return tuple(scored(rng.randrange(99), rng.randrange(4)) for _ in range(most))

    updates = []
    for row in range(30):
        tokens = tuple(rng.choices(range(99), k=rng.randrange(4)))
        logprobs, of_prompt = some(rng.choice((0, len(tokens)))), some(rng.choice((0, 0, 3)))
        updates.append(SequenceUpdate(str(row), tokens, logprobs, prompt_logprobs=of_prompt))
    frame = frames.encode_step(updates, {update.id: 0 for update in updates})
    assert list(frames.decode_step(frame.step)) == updates


def test_a_step_is_one_frame_with_only_that_routers_sequences(rig):
    other = rig.open(rig.connect(), "other")
    outgoing = SimpleQueue()
    outgoing.put(frames.encode_submit([SequenceRequest(str(i), (1,), 9) for i in range(50)]))
    with grpc.insecure_channel(rig.address) as channel:
        incoming = ShardServiceStub(channel).Connect(iter(outgoing.get, None), metadata=ROUTER)
        assert next(incoming).HasField("info")
        eventually(lambda: len(rig.shard.open) == 51)
        for token in (7, 8):
            rig.shard.step(dict.fromkeys(rig.shard.open, token))
            ids = list(map(str, range(50)))
            assert next(f for f in incoming if f.HasField("step")).step == pb.Step(
                ids=ids, token_counts=[1] * 50, token_ids=[token] * 50
            )
        outgoing.put(None)
    assert other.next() == SequenceUpdate("other", (7,))


def test_a_router_that_leaves_loses_only_its_own_sequences(rig):
    leaving, staying = rig.connect(), rig.connect()
    lost, kept = rig.open(leaving, "lost"), rig.open(staying, "kept")
    rig.run(leaving.close())
    assert lost.next() == "lost"
    eventually(lambda: rig.shard.aborted == ["lost"])
    rig.shard.step({"kept": 7})
    assert kept.next().token_ids == (7,)


@pytest.mark.parametrize(
    ("bad", "field"),
    [(SequenceRequest("bad", (-1,), 1), "prompt"), (SequenceRequest("kept", (1,), 1), "id")],
)
def test_a_rejected_submit_queues_nothing_and_disturbs_nobody(rig, bad, field):
    kept, client = rig.open(rig.connect(), "kept"), rig.connect()
    error = rig.submit(client, SequenceRequest("good", (1,), 1), bad).next()
    assert (type(error), error.field) == (InvalidRequestError, field)
    assert rig.call(lambda: (client.load, client.accepting)) == (0, True)
    assert list(rig.shard.open) == ["kept"]
    rig.shard.step({"kept": 7})
    assert kept.next().token_ids == (7,)


def test_a_failure_delivers_earlier_tokens_and_then_the_loss(rig):
    client = rig.connect()
    inbox = rig.open(client, "a")
    failure = RuntimeError("out of memory")
    rig.shard.step({"a": 7})
    rig.shard.fail(failure)
    assert inbox.next() == SequenceUpdate("a", (7,))
    assert inbox.next() == "lost"
    assert (rig.server.failure, client.accepting) == (failure, False)
    with pytest.raises(UnavailableError):
        rig.connect()


def test_stop_ends_what_outlives_the_grace(rig):
    inbox = rig.open(rig.connect(), "a")
    rig.run(rig.server.stop(0.05))
    assert inbox.next() == "stopped"
    assert rig.shard.aborted == ["a"]


def test_stop_does_not_wait_for_idle_routers(rig):
    client = rig.connect()
    rig.run(rig.server.stop(600))
    eventually(lambda: client.closed)
    with pytest.raises(UnavailableError):
        rig.run(client.fetch_stats())


def test_a_submit_that_crosses_the_notice_to_drain_is_served(rig):
    outgoing = SimpleQueue()
    rig.shard.say(7)
    with grpc.insecure_channel(rig.address) as channel:
        incoming = ShardServiceStub(channel).Connect(iter(outgoing.get, None), metadata=ROUTER)
        assert [next(incoming).WhichOneof("kind") for _ in range(2)] == ["info", "state"]
        stopping = rig.spawn(rig.server.stop(600))
        assert next(incoming).HasField("draining")
        outgoing.put(frames.encode_submit([SequenceRequest("late", (1,), 1)]))
        assert next(incoming).step.token_ids == [7]
        outgoing.put(None)
        stopping.result(PATIENCE_S)
    assert rig.shard.aborted == []


def test_an_abort_or_a_drain_may_cross_the_request_for_patches(rig):
    client, inbox = rig.connect(), Inbox()
    images = [(Image(0, 1, 1, name.encode(), b"patches"),) for name in "ab"]

    def submit_and_leave():
        for name, own in zip("ab", images, strict=True):
            client.submit([SequenceRequest(name, (1,), 2, images=own)], inbox)
        client.abort(["a"])
        client.drain()

    rig.call(submit_and_leave)
    eventually(lambda: "b" in rig.shard.open)
    assert [request.images for request in rig.shard.submitted] == images[1:]


@pytest.mark.parametrize(
    "metadata", [(), [("authorization", "")], [("authorization", SECRET[:-1])]]
)
def test_only_a_caller_with_the_secret_is_served(rig, metadata):
    submit = frames.encode_submit([SequenceRequest("a", (1,), 1)])
    with grpc.insecure_channel(rig.address) as channel:
        stub = ShardServiceStub(channel)
        calls = (
            stub.Connect(iter([submit]), metadata=metadata),
            stub.GetStats.future(pb.GetStatsRequest(), metadata=metadata),
        )
        assert [call.code() for call in calls] == [grpc.StatusCode.UNAUTHENTICATED] * 2
    assert rig.shard.submitted == []


def test_a_router_that_does_not_read_is_dropped_and_its_sequences_freed(rig, monkeypatch):
    monkeypatch.setattr(shard_server, "MAX_UNSENT_FRAMES", 5)
    outgoing, kept = SimpleQueue(), rig.open(rig.connect(), "kept")
    outgoing.put(frames.encode_submit([SequenceRequest("stalled", (1,), 100)]))
    with grpc.insecure_channel(rig.address) as channel:
        call = ShardServiceStub(channel).Connect(iter(outgoing.get, None), metadata=ROUTER)
        eventually(lambda: "stalled" in rig.shard.open)
        big = [SequenceUpdate("stalled", (7,) * 2**16)]  # to fill the transport's own buffers
        eventually(lambda: rig.call(rig.server._on_step, big) or rig.shard.aborted)
        call.cancel()
        outgoing.put(None)
    rig.shard.step({"kept": 7})
    assert (rig.shard.aborted, kept.next().token_ids) == (["stalled"], (7,))
