import pytest

from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.clients import grpc_client, openai_client
from tests.support.served_models import SMOL, TIGHT_FLAGS
from tests.support.server import serve


@pytest.fixture(scope="session")
def smol():
    """One server for all the tests that leave it as they found it. Some count its steps."""
    with serve(SMOL, *TIGHT_FLAGS, "--speculative-tokens=0") as server:
        yield server


@pytest.fixture
def client(smol):
    with openai_client(smol) as client:
        yield client


@pytest.fixture
def stub(smol):
    with grpc_client(smol) as stub:
        yield stub


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """Its context is long enough for a stream that outlasts any test."""
    folder = tmp_path_factory.mktemp("tiny")
    return save_tiny_checkpoint("llama", folder, max_position_embeddings=65536)
