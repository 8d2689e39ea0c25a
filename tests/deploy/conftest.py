import pytest

from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.ray_cluster import ray_cluster
from tests.support.served_models import SMOL


@pytest.fixture(scope="module")
def cluster():
    """A head and a worker, with room for two groups of one rank."""
    with ray_cluster() as cluster:
        cluster.add_worker(cpus=2)
        yield cluster


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The args for a model that is quick, and whose context outlasts any test."""
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_checkpoint("llama", folder, max_position_embeddings=65536)
    return {
        "model": str(folder),
        "served_model_name": SMOL,
        "enforce-eager": "true",
        "max_num_seqs": "4",
        "kv_cache_tokens": 1 << 19,
    }
