"""Where a request goes, given what was sent before. A toy token is a byte, and a block has 32."""

from contextlib import ExitStack
from dataclasses import replace

import openai
import pytest

from moesaic.core.sequence import Image
from moesaic.core.shard import ShardKey
from moesaic.router.dispatch import shard_pool
from moesaic.router.dispatch.prefixes import PrefixRecord, block_keys
from moesaic.rpc.shard_client import ShardClient
from tests.support.router_stack import RouterStack, eventually
from tests.support.scripted_shard import INFO, SECRET

DOCUMENT = "d" * 640


class Fleet(ExitStack):
    """Shards named by one letter, which each says first."""

    def __init__(self, stack):
        super().__init__()
        self.stack = stack

    def add(self, names, **info):
        for name in names:
            shard = self.stack.add_shard(name, **{"max_model_len": 1024, "max_num_seqs": 64} | info)
            shard.say(ord(name))

    def ask(self, prompt, **options):
        """Send a request that ends at once, and return its shard's name."""
        reply = self.stack.complete(prompt=prompt, max_tokens=1, **options)
        [name] = {choice.text for choice in reply.choices}
        return name

    def hold(self, prompt, **options):
        """Send a request that stays open, and return its shard's name."""
        stream = self.enter_context(self.stack.complete(prompt=prompt, stream=True, **options))
        return next(stream).choices[0].text


@pytest.fixture
def fleet(empty_stack):
    with Fleet(empty_stack) as fleet:
        yield fleet


def test_each_short_chat_stays_on_its_shard(fleet):
    fleet.add("abc")

    def turn(topic, turns):
        messages = [{"role": "user", "content": f"{topic}: what is it, in a few words?"}] * turns
        return fleet.stack.chat(messages=messages, max_tokens=1).choices[0].message.content

    assert [turn(topic, 1) for topic in "xyz"] == list("abc")
    assert [turn(topic, 2) for topic in "zzxyx"] == list("ccaba")


def test_prompts_with_no_hit_take_turns(fleet):
    fleet.add("abc")
    # They differ only at the start, which is enough to share no cache.
    assert [fleet.ask(f"{index}{DOCUMENT}") for index in range(6)] == list("abcabc")


def test_the_longest_hit_wins(fleet):
    fleet.add("ab")
    assert fleet.hold(DOCUMENT[:64], n=5) == "a"
    assert fleet.ask(DOCUMENT) == "b"
    assert fleet.hold("Hi", n=6) == "b"
    assert fleet.ask(DOCUMENT + "Why?") == "b"


@pytest.mark.parametrize(
    ("tokens", "load", "other_load", "expected"),
    [
        (32, 2, 1, "a"),
        (32, 3, 1, "b"),
        (640, 5, 1, "a"),
        (640, 6, 1, "b"),
        (640, 50, 40, "a"),
        (640, 51, 40, "b"),
    ],
)
def test_a_hit_makes_up_for_load_up_to_the_bound(fleet, tokens, load, other_load, expected):
    fleet.add("ab")
    assert [fleet.hold(DOCUMENT[:tokens], n=load), fleet.hold("Hi", n=other_load)] == list("ab")
    assert fleet.ask(DOCUMENT) == expected


def test_a_shared_system_prompt_spreads_and_reaches_a_new_shard(fleet):
    fleet.add("ab")
    names = [fleet.hold(f"{DOCUMENT}{index}") for index in range(12)]
    assert names.count("a") == names.count("b") == 6
    fleet.add("c")
    assert [fleet.hold(f"{DOCUMENT}{index}") for index in range(6)] == ["c"] * 6


@pytest.mark.parametrize(
    ("load", "other_load", "n", "expected"),
    [(3, 2, 1, "a"), (4, 3, 1, "b"), (3, 2, 2, "b"), (4, 3, 2, "b"), (5, 4, 1, "a")],
)
def test_room_comes_before_a_hit(fleet, load, other_load, n, expected):
    fleet.add("ab", max_num_seqs=4)
    assert [fleet.hold(DOCUMENT, n=load), fleet.hold("Hi", n=other_load)] == list("ab")
    assert fleet.ask(DOCUMENT, n=n) == expected


def test_several_prompts_go_together_and_are_all_remembered(fleet):
    fleet.add("ab")
    others = [f"{index:<32}" for index in range(12)]
    assert fleet.ask(DOCUMENT) == "a"
    assert fleet.ask([*others, DOCUMENT], n=2) == "a"
    assert {fleet.ask(prompt) for prompt in others} == {"a"}


def test_the_least_recently_used_prefix_is_forgotten(fleet):
    fleet.add("ab", cache_tokens=128)
    old, used, new = ("o" * 64, "u" * 64, "n" * 64)
    assert fleet.ask([used, old]) == "a"
    assert fleet.ask([used, new]) == "a"
    assert [fleet.ask(prompt) for prompt in (used, new, old)] == list("aab")


def test_a_prompt_is_forgotten_from_its_end(fleet):
    fleet.add("ab", cache_tokens=64)
    assert [fleet.ask(prompt) for prompt in (DOCUMENT, DOCUMENT[:32], DOCUMENT)] == list("aaa")


def test_a_shard_that_comes_back_is_taken_to_be_empty(fleet):
    fleet.add("ab")
    assert fleet.ask(DOCUMENT) == "a"
    fleet.stack.run(fleet.stack.servers["a"].stop(0))
    fleet.add("a")
    assert fleet.ask(DOCUMENT) == "b"


def test_a_refused_request_is_not_remembered(fleet):
    fleet.add("ab")
    with pytest.raises(openai.BadRequestError):
        fleet.stack.complete(prompt=DOCUMENT, max_tokens=1000)
    assert fleet.ask(DOCUMENT) == "b"


def test_nothing_is_hashed_when_it_cannot_help(toy_folder, monkeypatch):
    monkeypatch.delattr(shard_pool, "block_keys")
    with RouterStack(toy_folder, enable_prefix_caching=False) as stack, Fleet(stack) as fleet:
        fleet.add("ab")
        assert "".join(fleet.ask(DOCUMENT) for _ in range(4)) == "abab"


def test_a_chat_stays_when_a_second_shard_joins(fleet):
    fleet.add("a")
    assert fleet.ask(DOCUMENT[:64]) == "a"
    fleet.add("b")
    assert [fleet.ask("Hi"), fleet.ask(DOCUMENT)] == list("aa")


def test_the_host_tier_counts_as_cache(fleet):
    fleet.add("ab", cache_tokens=64, host_cache_tokens=256)
    prompts = [letter * 64 for letter in "wxyz"]
    assert fleet.ask(prompts) == "a"
    assert [fleet.ask(prompt) for prompt in prompts] == list("aaaa")


def test_a_long_hit_makes_up_for_more_load(fleet):
    fleet.add("ab", max_model_len=2**14, cache_tokens=2**15)
    assert fleet.hold("d" * 8192, n=8) == "a"
    assert [fleet.hold("d" * 8192), fleet.hold("d" * 8192)] == list("ab")


def test_idle_chats_with_one_system_prompt_do_not_pile_up(fleet):
    fleet.add("abc", cache_tokens=2**15)
    chats = [f"{DOCUMENT}{index:<64}" for index in range(18)]
    homes = [fleet.ask(chat) for chat in chats]
    assert [homes.count(name) for name in "abc"] == [6, 6, 6]
    assert [fleet.ask(chat + "and" * 30) for chat in reversed(chats)] == homes[::-1]


def test_blocks_tile_a_prompt_and_follow_its_salt_and_images():
    prompt = list(range(100_000))
    keys = block_keys(prompt)
    record = PrefixRecord(replace(INFO, cache_tokens=keys[-1] >> 32))
    record.add(keys)
    assert len(keys) < 200
    assert record.all_keys() == keys
    for length in (32, 500, 1500, 20_000, 99_999):
        hit = record.match(block_keys([*prompt[:length], *[7] * 5000])).tokens
        assert length - max(32, length // 16) < hit <= length
    assert record.match(block_keys(prompt, salt=b"x")).tokens == 0
    assert record.match(block_keys(prompt, [Image(100, 1, 1, b"cat")])).tokens == 96
    record.add(block_keys([7] * 32))
    assert record.all_keys()[1:] == keys[:-1]


def join(stack, fleet):
    """Connect another router to the fleet's shards, and return its connections."""
    connections = {}
    for name, address in fleet.stack.addresses.items():
        connections[name] = stack.run(ShardClient.connect(address, SECRET))
        stack.call(stack.router.add_shard, ShardKey(name), connections[name])
    return connections


def test_a_router_learns_of_anothers_prompts_and_load(fleet, toy_folder):
    def knows(text):
        return stack.call(shards[homes[text]].prefixes.match, block_keys([*text.encode()])).tokens

    fleet.add("abc")
    homes = {text * 64: fleet.ask(text * 64) for text in "uvw"}  # before the other router starts
    with RouterStack(toy_folder) as stack, Fleet(stack) as other:
        shards = join(stack, fleet)
        homes |= {text * 64: fleet.ask(text * 64) for text in "xyz"}
        eventually(lambda: all(map(knows, homes)))
        assert list(homes.values()) == list("abcabc")
        assert all(other.ask(text + "More") == homes[text] for text in reversed(homes))
        assert fleet.hold("u" * 64, n=9) == "a"
        eventually(lambda: shards["a"].others_load == 9)
        assert other.ask("u" * 64) != "a"
        fleet.close()  # its streams
        eventually(lambda: shards["a"].others_load == 0)
