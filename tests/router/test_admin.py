"""The admin key, and the control plane between two routers and scripted shards."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from moesaic.core.errors import InvalidRequestError
from moesaic.core.shard import ShardKey
from moesaic.router.api.admin import ACTIONS
from moesaic.rpc.registration import ADMIN_SERVICE
from moesaic.rpc.v1 import admin_pb2 as pb
from moesaic.rpc.v1 import inference_pb2
from moesaic.rpc.v1.admin_pb2_grpc import AdminServiceStub
from tests.support.admin import ADMIN, METADATA, AdminStack
from tests.support.router_stack import RouterStack, eventually
from tests.support.scripted_shard import ScriptedShard


@pytest.fixture
def first(toy_folder):
    with AdminStack(toy_folder) as stack:
        yield stack


@pytest.fixture
def second(toy_folder):
    with AdminStack(toy_folder) as stack:
        yield stack


def applied(shard):
    return [command.state for command in shard.commands if command.verb == "apply"]


def refuse(command):
    raise InvalidRequestError("request", "is not for this shard")


def test_every_route_has_a_grpc_form():
    assert sorted(each.rpc for each in ACTIONS) == sorted(ADMIN_SERVICE.methods_by_name)


def test_without_an_admin_key_no_route_exists(toy_folder):
    with RouterStack(toy_folder) as stack:
        shard = stack.add_shard()
        for action in ACTIONS:
            body = b"" if action.method == "POST" else None
            status, text = stack.request(action.path, body, ADMIN)
            assert status == 404
            assert "--admin-key" in text
        with pytest.raises(grpc.RpcError) as refusal:
            AdminServiceStub(stack.channel).StartProfile(pb.StartProfileRequest())
        assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED
        assert "/reset_prefix_cache" not in stack.request("/openapi.json")[1]
        assert not shard.commands


@pytest.mark.parametrize("api_keys", ["client", None])
def test_only_the_admin_key_changes_the_server(toy_folder, monkeypatch, api_keys):
    if api_keys:
        monkeypatch.setenv("MOESAIC_API_KEYS", api_keys)
    with AdminStack(toy_folder) as stack:
        shard, client = stack.add_shard(), {"authorization": "Bearer client"}
        for action in ACTIONS:
            for headers in ({}, client):
                body = b"" if action.method == "POST" else None
                assert stack.request(action.path, body, headers)[0] == 401
        with pytest.raises(grpc.RpcError) as refusal:
            stack.admin.StartProfile(pb.StartProfileRequest(), metadata=[*client.items()])
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert not shard.commands
        assert stack.do("/reset_prefix_cache?reset_running_requests=true") == {"success": True}
        stack.admin.StartProfile(pb.StartProfileRequest(), metadata=METADATA)
        assert [state.profiling for state in applied(shard)] == [False, True]
        described = json.loads(stack.request("/openapi.json", headers=ADMIN)[1])["paths"]
        assert all(each.method.lower() in described[each.path] for each in ACTIONS)


def test_changes_from_two_routers_reach_all_shards_in_one_order(first, second):
    shards = [first.add_shard(key) for key in "abc"]
    for key in "cba":
        second.connect(key, first)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda stack: stack.do("/reset_prefix_cache"), [first, second] * 10))
    assert len({state.cache_key for state in applied(shards[0])}) == 20
    assert applied(shards[0]) == applied(shards[1]) == applied(shards[2])
    eventually(lambda: first.state == second.state == applied(shards[0])[-1])


def test_one_refusal_leaves_every_shard_as_it_was(first):
    willing, unwilling = first.add_shard("a"), first.add_shard("b")
    unwilling.before_command = refuse
    status, text = first.request("/start_profile", b"", ADMIN)
    assert status == 400
    assert "is not for this shard" in text
    assert not applied(willing)
    assert not first.state.profiling


def test_a_new_shard_gets_the_state_before_any_request(first):
    first.add_shard("old")
    first.do("/start_profile")
    first.call(first.router.remove_shard, ShardKey("old"))
    new, may_go_on = ScriptedShard(), threading.Event()
    new.before_command = lambda _: may_go_on.wait()
    first.add_shard("new", new)
    assert first.request("/v1/completions", {"prompt": "Hi"})[0] == 503
    may_go_on.set()
    eventually(lambda: first.call(lambda: first.router.ready))
    assert applied(new) == [first.state]
    assert not new.submitted


def test_a_new_router_learns_the_state_and_passes_it_on(first, second):
    first.add_shard("a")
    first.do("/start_profile")
    unknown_to_first = second.add_shard("b")
    second.connect("a", first)
    eventually(lambda: applied(unknown_to_first) == [first.state])


def test_a_shard_that_cannot_follow_is_left_out_and_blocks_nothing(first):
    first.add_shard("a")
    first.do("/start_profile")
    stuck = ScriptedShard()
    stuck.before_command = refuse
    first.add_shard("b", stuck)
    first.do("/reset_prefix_cache")
    assert first.call(lambda: first.router.shard_keys) == {ShardKey("a")}
    stuck.before_command = lambda _: None
    first.do("/stop_profile")
    assert len(first.call(lambda: first.router.shard_keys)) == 2


def test_a_router_that_dies_in_a_change_frees_the_shards(first, second):
    shard, may_go_on = first.add_shard("a"), threading.Event()
    second.connect("a", first)
    shard.before_command = lambda command: command.verb == "apply" and may_go_on.wait()
    with second.post_without_reading("/start_profile?", {}, ADMIN):
        eventually(lambda: applied(shard))
        second.run(second.router.close())
    may_go_on.set()
    first.do("/reset_prefix_cache")
    assert first.state.profiling
    assert first.state.cache_key


def test_every_api_reports_an_abort_before_the_first_token(toy_folder):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
    with AdminStack(toy_folder) as stack, ThreadPoolExecutor(6) as pool:
        shard = stack.add_shard()
        scored = {"prompt": "Hi there", "echo": True, "logprobs": 1, "n": 2}
        asked = inference_pb2.GenerateRequest(text="Hi there", prompt_logprobs=1)
        replies = [
            pool.submit(stack.do, "/v1/chat/completions", chat),
            pool.submit(stack.do, "/v1/completions", scored),
            pool.submit(stack.do, "/v1/messages", chat),
            pool.submit(stack.do, "/v1/responses", {"input": "Hi"}),
            pool.submit(stack.request, "/v1/chat/completions", chat | {"stream": True}, ADMIN),
            pool.submit(stack.grpc.Generate, asked),
        ]
        eventually(lambda: len(shard.open) == 7)
        shard.end_all()
        chatted, completed, message, response, (_, events), generated = (
            each.result() for each in replies
        )
    last = json.loads(events.split("data: ")[-2])
    choices = [*chatted["choices"], *completed["choices"], *last["choices"]]
    assert [choice["finish_reason"] for choice in choices] == ["abort"] * 4
    assert message["stop_reason"] == "pause_turn"
    assert (response["status"], response["incomplete_details"]) == ("incomplete", None)
    assert generated.choices[0].finish_reason == inference_pb2.FINISH_REASON_ABORT
    named = [each["weight_version"] for each in (chatted, completed, message, response, last)]
    assert [*named, generated.weight_version] == ["default"] * 6
