"""The server changes while a request is between a prefill group and a decode group."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from moesaic.core.sequence import SequenceRequest
from tests.rl.test_routed_experts import check_choices
from tests.support.admin import cached
from tests.support.checkpoints import tiny_model
from tests.support.engines import GREEDY, random_prompts
from tests.support.roles import (
    EAGER,
    around_loans,
    engine_with_a_role,
    roles_here,
    split,
    transfers,
)
from tests.support.router_stack import eventually
from tests.support.trainer import assert_logprobs_of, assert_serves, change, saved, stepped

PROMPT, OTHER = random_prompts([100, 100])


@pytest.fixture(scope="module")
def shared(llama):
    with roles_here(llama[1], enable_sleep_mode=True) as all_three:
        yield all_three


@pytest.fixture
def roles(shared):
    """With the model's own weights, and nothing cached."""
    shared[0].do("/collective_rpc", {"method": "reload_weights"})
    shared[0].do("/update_weight_version", {"new_version": "old"})
    return shared


@pytest.mark.parametrize("moment", ["before", "after"])
def test_pages_of_old_weights_are_not_used(llama, roles, tmp_path, moment):
    (old, _), (stack, _, decode) = llama, roles
    folder = saved(new := stepped(old, 1), tmp_path)
    with around_loans(**{moment: lambda: stack.load(folder, weight_version="new")}):
        [choice] = stack.sample(PROMPT, 6)["choices"]
    spans = [(each["version"], each["end"]) for each in choice["weight_versions"]]
    assert spans == [("old", 1), ("new", 6)]
    assert_logprobs_of(old, PROMPT, choice, end=1)
    assert_logprobs_of(new, PROMPT, choice, start=1)
    assert_serves(stack, new, PROMPT, "new")
    done, failed = transfers(stack, decode)
    assert_serves(stack, new, OTHER, "new")
    assert transfers(stack, decode) == (done + 1, failed)


@pytest.mark.parametrize(
    ("path", "undo"), [("/abort_requests", ""), ("/pause", "/resume"), ("/sleep", "/wake_up")]
)
def test_an_abort_ends_a_request_that_is_on_neither_shard(llama, roles, path, undo):
    stack, _, _ = roles
    with around_loans(after=lambda: stack.do(path)):
        [choice] = stack.sample(PROMPT)["choices"]
    assert (choice["finish_reason"], len(choice["token_ids"])) == ("abort", 1)
    if undo:
        stack.do(undo)
    assert_serves(stack, llama[0], OTHER, "old")


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize(
    ("path", "undo"), [("/pause?mode=keep", "/resume"), ("/sleep?mode=keep&level=2", "/wake_up")]
)
def test_a_kept_request_goes_on(llama, roles, path, undo, moment):
    stack, _, decode = roles
    done, failed = transfers(stack, decode)
    with around_loans(**{moment: lambda: stack.do(path)}), ThreadPoolExecutor() as client:
        reply = client.submit(stack.sample, PROMPT)
        eventually(lambda: decode.engine._held)
        stack.do(undo)
        assert_logprobs_of(llama[0], PROMPT, reply.result()["choices"][0])
    assert undo == "/wake_up" or transfers(stack, decode) == (done + 1, failed)


def test_a_sleeping_cache_is_not_read_for_a_prompt_that_has_just_ended(llama):
    """On a GPU, its memory is no longer mapped."""
    engine = engine_with_a_role(llama[1], enable_sleep_mode=True)
    engine.add([SequenceRequest("id", PROMPT, 2, GREEDY, hands_over=True)])
    while not (updates := engine.step()):
        pass
    assert updates[0].lent_tokens == 96
    change(engine, asleep=frozenset({"weights", "kv_cache"}), cache_key="new")
    with mock.patch.object(engine.rank.copies.copier, "start") as start_copy:
        engine.step()  # as before each command
    start_copy.assert_not_called()


@pytest.mark.slow
@pytest.mark.parametrize("layouts", ["tp2+ep tp1", "tp1 tp2+ep"])
def test_routed_experts_move_with_their_pages(tmp_path, layouts):
    model, options = tiny_model("qwen3_moe"), EAGER | {"enable_return_routed_experts": True}
    with split(saved(model, tmp_path), layouts.split(), **options) as (stack, prefill, decode):
        check_choices(stack, model, PROMPT, n=2, temperature=1)
        before = prefill.count(stack, "prompt_tokens")
        assert cached(check_choices(stack, model, PROMPT + OTHER[:9])) == 96
        assert prefill.count(stack, "prompt_tokens") == before
        assert transfers(stack, decode) == (1, 0)
