"""Real engines in both roles give one engine's replies, also when transfers go wrong."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest

from moesaic.core.errors import StartupError
from moesaic.core.settings import Settings
from moesaic.rpc import loans
from moesaic.runner.transport import Transport
from tests.support.engines import random_prompts
from tests.support.gemma_images import save_tokenizer
from tests.support.guided import PATTERN
from tests.support.roles import (
    THRESHOLD,
    around_loans,
    assert_nothing_is_held,
    assert_same,
    complete,
    one_group,
    roles_here,
    router_of,
    shard_here,
    transfers,
)
from tests.support.router_stack import PATIENCE_S, eventually
from tests.support.vision import IMAGE, TEMPLATE, save_vision_checkpoint

STATES = {"state_slots": 12}
NO_IMAGE = {"logit_bias": {str(IMAGE): -100}}
PROMPT, OTHER = random_prompts([100, 100], 256)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_vision_checkpoint("qwen3_5", folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    with one_group(folder, **STATES) as stack:
        yield stack


def roles(folder, **of_decode):
    return roles_here(folder, of_decode, **STATES)


@pytest.fixture(scope="module")
def shared(folder):
    with roles(folder) as all_three:
        yield all_three


def check(stack, alone, prompt=PROMPT, max_tokens=4, **options):
    reply, expected = (complete(each, prompt, max_tokens, **options) for each in (stack, alone))
    assert_same(reply, expected)
    assert reply["usage"] == expected["usage"]
    return reply, expected


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "temperature": 1, "seed": 1},
        {"prompt": [PROMPT, OTHER, PROMPT[:5]]},
        {"prompt": PROMPT[:96], "repetition_penalty": 1.6, "frequency_penalty": 1},
        {"guided_regex": PATTERN, "min_tokens": 4, "ignore_eos": False},
        {"prompt_logprobs": 0, "n": 2, "max_tokens": 2},
    ],
    ids=lambda options: ",".join(options),
)
def test_a_request_keeps_its_meaning(shared, alone, options, request):
    stack, _, decode = shared
    done, failed = transfers(stack, decode)
    reply, expected = check(stack, alone, cache_salt=request.node.name, **NO_IMAGE | options)
    assert transfers(stack, decode) == (done + 1, failed)
    for ours, theirs in zip(reply["choices"], expected["choices"], strict=True):
        assert len(ours.get("prompt_logprobs") or ()) == len(theirs.get("prompt_logprobs") or ())


def test_choices_that_end_with_their_first_token_are_not_handed_over(shared, alone):
    stack, _, decode = shared
    options = {"n": 4, "temperature": 9, "seed": 0, "allowed_token_ids": [*b"ab"]}
    for end in ({"stop": "a"}, {"stop_token_ids": [*b"a"]}):
        reply, _ = check(stack, alone, cache_salt=str(end), **options | end)
        assert {len(each["token_ids"]) == 1 for each in reply["choices"]} == {True, False}
    before = decode.count(stack, "prompt_tokens")
    check(stack, alone, max_tokens=1, cache_salt="one")
    assert decode.count(stack, "prompt_tokens") == before


def test_short_prompts_and_next_turns_stay_on_the_decode_group(shared, alone):
    stack, prefill, _ = shared
    check(stack, alone, cache_salt="turns")
    before = prefill.count(stack, "prompt_tokens")
    check(stack, alone, OTHER[: THRESHOLD - 1], cache_salt="turns")
    check(stack, alone, PROMPT + OTHER[:40], cache_salt="turns")
    assert prefill.count(stack, "prompt_tokens") == before


def test_only_what_is_lacking_moves(shared, alone):
    stack, _, decode = shared
    page, state = (pool.page_bytes for pool in decode.engine.rank.copies.copier.pools)
    for prompt, pages in ((PROMPT, 6), (PROMPT + OTHER, 12 - 6)):
        before = decode.count(stack, "transferred_bytes")
        check(stack, alone, prompt, cache_salt="lacking")
        assert decode.count(stack, "transferred_bytes") - before == pages * page + state


def test_a_client_leaves_during_its_transfer(shared):
    stack, _, decode = shared
    before, left = decode.count(stack, "prompt_tokens"), threading.Event()
    with around_loans(after=lambda: left.wait(PATIENCE_S)):
        body = {"prompt": PROMPT, "cache_salt": "leaves", "ignore_eos": True}
        with stack.post_without_reading("/v1/completions", body):
            eventually(lambda: decode.count(stack, "transferring") == 1)
        eventually(lambda: not decode.server._owners)
        left.set()
        assert_nothing_is_held(stack)
    assert decode.count(stack, "prompt_tokens") == before


def evicted(prefill, _):
    def evict():
        eventually(lambda: not prefill.engine.has_work)
        prefill.between_steps(prefill.engine.scheduler.cache.clear)

    return around_loans(before=evict)


@contextmanager
def silent(prefill, _):
    over = threading.Event()
    with (
        mock.patch.object(loans, "ANSWER_TIMEOUT_S", 0.1),
        around_loans(before=lambda: prefill.shard._post(over.wait)),
    ):
        yield
    over.set()


def unreadable(*_):
    return mock.patch.object(Transport, "_read_rows", side_effect=OSError("a read failed"))


@pytest.mark.parametrize("fault", [evicted, silent, unreadable])
def test_a_failed_transfer_costs_only_time(shared, alone, fault, caplog):
    stack, prefill, decode = shared
    done, failed = transfers(stack, decode)
    with fault(prefill, decode):
        check(stack, alone, cache_salt=fault.__name__)
    assert "so it is computed again" in caplog.text
    check(stack, alone, OTHER, cache_salt=fault.__name__)
    assert transfers(stack, decode) == (done + 1, failed + 1)


def test_pages_are_not_used_unless_their_lender_held_them_to_the_end(folder, alone):
    with roles(folder) as (stack, prefill, decode):

        def spoil():
            prefill.vanish()
            for pool in decode.engine.rank.copies.copier.memory.pools:
                pool.fill_(60)

        with around_loans(after=spoil):
            check(stack, alone, cache_salt="spoilt")
        check(stack, alone, OTHER, cache_salt="no prefill group")
        assert transfers(stack, decode) == (0, 1)


def test_groups_whose_pages_differ_swap_none(folder, alone, caplog):
    with roles(folder, speculative_tokens=1) as (stack, prefill, decode):
        check(stack, alone, cache_salt="apart")
        assert prefill.count(stack, "prompt_tokens") == 0
        assert "can swap pages with no group" in caplog.text
        decode.vanish()
        eventually(lambda: len(stack.call(lambda: stack.router.shard_keys)) == 1)
        check(stack, alone, cache_salt="no decode group")


@pytest.mark.slow
@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("steps", [0, 1])
def test_a_group_fails_while_it_has_the_request(folder, alone, role, steps):
    groups = {name: shard_here(folder, name, **STATES) for name in ("prefill", "decode")}
    engine = groups[role].engine
    step = engine.step
    engine.step = lambda: 1 / 0 if engine.stats().eager_steps == steps else step()
    with router_of(folder, *groups.values()) as stack:
        reply, expected = (complete(each, PROMPT, 6) for each in (stack, alone))
        assert_same(reply, expected)
        assert stack.metric("moesaic_continuations_total") == 1


@pytest.mark.slow
def test_a_request_too_long_for_the_prefill_group_waits_for_a_new_decode_group(folder, alone):
    prefill = shard_here(folder, "prefill", max_model_len=len(PROMPT) + 2, **STATES)
    first, second = (shard_here(folder, "decode", **STATES) for _ in range(2))
    computing = threading.Event()
    with router_of(folder, prefill, first, local=True) as stack, ThreadPoolExecutor() as client:
        prefill.shard._post(computing.wait)
        reply = client.submit(complete, stack, PROMPT, 6)
        eventually(lambda: prefill.server._owners)
        first.vanish()
        eventually(lambda: len(stack.call(lambda: stack.router.shard_keys)) == 1)
        computing.set()
        eventually(lambda: stack.metric("moesaic_output_tokens_total") == 1)
        second.join(stack)
        assert_same(reply.result(), complete(alone, PROMPT, 6))
        assert transfers(stack, second) == (1, 0)


@pytest.mark.slow
def test_a_window_moves_from_where_the_next_turn_resumes(tmp_path):
    """As when a template drops the reasoning that a reply was made to begin with."""
    save_vision_checkpoint("gemma3", tmp_path)
    opening = "{% if add_generation_prompt %}<start>"
    template = TEMPLATE.replace(opening, opening + "assistant, thinking:")
    save_tokenizer("gemma3", tmp_path, template)
    messages = [{"role": "user", "content": "Long ago, " * 20}]
    with roles_here(tmp_path, max_num_batched_tokens=320) as (stack, prefill, decode):
        first = stack.chat(messages=messages, max_tokens=2, extra_body={"ignore_eos": True}).usage
        messages += [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Yes."}]
        usage = stack.chat(messages=messages, max_tokens=1).usage
        assert transfers(stack, decode) == (1, 0)
        assert prefill.count(stack, "prompt_tokens") == first.prompt_tokens
        assert usage.prompt_tokens_details.cached_tokens == 208


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "gib"), [(0, 1 / 16), (1, 1 / 4096), (2, 1 / 16384)])
def test_crowds_with_shared_prefixes_and_failing_reads(folder, alone, seed, gib):
    rng, read_rows = random.Random(seed), Transport._read_rows
    texts = random_prompts([300] * 4, 256, seed)
    prompts = [
        rng.choice(texts)[: rng.randrange(200)] + rng.choice(texts)[: rng.randrange(1, 200)]
        for _ in range(40)
    ]

    def sometimes(*arguments):
        return read_rows(*arguments) if rng.random() > 0.1 else 1 / 0

    with (
        roles(folder, kv_offloading_size=gib) as (stack, _, decode),
        mock.patch.object(Transport, "_read_rows", sometimes),
        ThreadPoolExecutor(6) as clients,
    ):
        replies = list(clients.map(lambda each: complete(stack, each, 5, **NO_IMAGE), prompts))
        assert all(transfers(stack, decode))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_same(reply, complete(alone, prompt, 5, **NO_IMAGE))


def test_a_prefill_group_takes_the_rest_of_its_settings_from_the_others():
    own = '{"--tensor-parallel-size": "4", "max_num_seqs": null}'
    given = {"model": "m", "max_num_seqs": 7, "max_groups": 5, "prefill_config": own}
    decode, prefill = Settings.parse(given | {"prefill_groups": 2}).roles
    assert (decode.role, decode.layout.tp, decode.groups, decode.max_groups) == ("decode", 1, 1, 5)
    assert (prefill.role, prefill.layout.tp, prefill.groups) == ("prefill", 4, 2)
    assert (prefill.max_num_seqs, prefill.max_groups) == (7, None)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"prefill_groups": 0, "prefill_config": {"max_num_seqs": 1}}, "needs --prefill-groups"),
        ({"prefill_config": {"dtype": "half"}}, "cannot set dtype"),
        ({"prefill_config": {"max_groups": 1}}, "With prefill_config: max_groups is 1"),
        ({"prefill_config": {"kv_offloading_size": 0}}, "above 0"),
        ({"prefill_config": {"max_num_seqs": 1, "max-num-seqs": 2}}, "given twice"),
        ({"enable_prefix_caching": False}, "Leave prefix caching on"),
    ],
)
def test_settings_that_cannot_work_are_refused(given, said):
    with pytest.raises(StartupError, match=said):
        Settings.parse({"model": "m", "prefill_groups": 2} | given)
