import pytest

from moesaic.engine.loop import EngineLoop
from tests.support.admin import AdminStack
from tests.support.checkpoints import tiny_model
from tests.support.engines import tiny_engine
from tests.support.trainer import saved

LIMITS = {"enforce_eager": True, "max_model_len": 512, "max_num_seqs": 8}


class Served(AdminStack):
    """A tiny Llama behind a router. Each group is an engine in this process."""

    def __init__(self, model, folder, received):
        super().__init__(folder)
        self.model, self.folder, self.received = model, folder, received
        self.engine = self.add_group("first")

    def add_group(self, name, **settings):
        settings = {
            "received_weights_dir": str(self.received),
            "enable_sleep_mode": True,
        } | settings
        engine = tiny_engine(self.folder, **LIMITS, **settings)
        self.add_shard(name, EngineLoop(engine))
        return engine

    def lose_group(self, name):
        self.run(self.servers.pop(name).stop(0))


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    model = tiny_model("llama")
    return model, saved(model, tmp_path_factory.mktemp("llama"))


@pytest.fixture
def served(llama, tmp_path):
    with Served(*llama, tmp_path / "received") as stack:
        yield stack
