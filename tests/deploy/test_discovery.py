"""Which groups a router uses while they come and go. Real connections, and no Ray."""

import pytest

from moesaic.checkpoint.revision import PinnedSettings
from moesaic.cluster.discovery import ShardWatcher, group_metadata
from moesaic.core.settings import Settings
from moesaic.rpc.shard_server import ShardServer
from tests.support.router_stack import MODEL, RouterStack, eventually
from tests.support.scripted_shard import SECRET, ScriptedShard
from tests.support.server import free_port
from tests.support.toy_tokenizer import END, save_toy_tokenizer


class Rig(RouterStack):
    def __init__(self, folder):
        super().__init__(folder)
        self.watcher = ShardWatcher(self.router, Settings(model=MODEL))
        self.shards, self.metadata = {}, {}

    def start(self, name, **settings):
        """The group answers with its name."""
        self.shards[name] = shard = ScriptedShard()
        shard.say(ord(name), END)
        self.servers[name] = ShardServer(shard, SECRET)
        address = self.run(self.servers[name].start("127.0.0.1"))
        kind = PinnedSettings if "files" in settings else Settings
        self.metadata[name] = group_metadata(kind(**{"model": MODEL} | settings), [address], SECRET)

    def announce(self, names):
        self.call(self.watcher.update, {name: self.metadata[name] for name in names})

    def in_use(self):
        return "".join(sorted(key.group for key in self.call(lambda: self.router.shard_keys)))


@pytest.fixture
def rig(tmp_path):
    save_toy_tokenizer(tmp_path)
    with Rig(tmp_path) as rig:
        rig.start("a")
        rig.announce("a")
        eventually(lambda: rig.in_use() == "a")
        yield rig
        rig.announce("")


def test_a_successor_is_connected_before_the_old_group_is_let_go(rig):
    rig.metadata["x"] = group_metadata(Settings(model=MODEL), [f"127.0.0.1:{free_port()}"], SECRET)
    rig.announce("x")
    assert rig.complete().choices[0].text == "a"
    rig.start("b", max_num_seqs=1)
    rig.announce("xb")
    eventually(lambda: rig.in_use() == "b")
    rig.announce("")
    assert rig.request("/health")[0] == 503
    assert rig.metric("moesaic_group_restarts_total") == 0


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model": "other"}, "model"),
        ({"max_image_tokens": 64}, "max_image_tokens"),
        ({"hf_overrides": {"image_token_id": 7}}, "hf_overrides"),
        ({"files": {"tokenizer.json": "another"}, "drafter_files": {}}, "tokenizer.json"),
        ({"enable_lora": True}, "enable_lora"),
        (
            {"files": {}, "drafter_files": {}, "adapters": {"a": {"path": "p", "digest": "d"}}},
            "the adapter a",
        ),
    ],
    ids=str,
)
def test_an_old_router_keeps_its_own_model_through_the_handover(rig, change, said, caplog):
    rig.start("b", **change)
    with caplog.at_level("INFO", "moesaic"):
        rig.announce("b")
        rig.announce("b")
    assert caplog.messages.count(f"This router leaves out a group that differs in {said}.") == 1
    stopping = rig.spawn(rig.servers["a"].stop(600, handover_s=600))
    assert [rig.complete().choices[0].text for _ in range(3)] == ["a"] * 3
    assert rig.in_use() == "a"
    rig.announce("")
    stopping.result(30)


def test_a_new_router_is_ready_only_with_a_group_of_its_own_config(rig):
    assert rig.watcher.has_own_group.is_set()
    rig.announce("")
    rig.watcher = ShardWatcher(rig.router, Settings(model=MODEL, served_model_name="new"))
    rig.announce("a")
    eventually(lambda: rig.in_use() == "a")
    assert not rig.watcher.has_own_group.is_set()
    rig.start("b", served_model_name="new")
    rig.announce("ab")
    eventually(rig.watcher.has_own_group.is_set)


def test_a_group_that_failed_counts_as_a_restart(rig):
    rig.shards["a"].fail(RuntimeError())
    eventually(lambda: rig.in_use() == "")
    assert rig.metric("moesaic_group_restarts_total") == 0  # so far, only a connection broke
    rig.announce("")
    assert [rig.metric("moesaic_group_restarts_total") for _ in range(2)] == [1, 1]
