import pytest

from tests.support.pooling import PoolingStack, save_embedder, save_reranker


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """A server, with sentence-transformers on the same files as its `reference`."""
    reference = save_embedder(folder := tmp_path_factory.mktemp("embedder"))
    with PoolingStack(folder) as stack:
        stack.reference, stack.folder = reference, folder
        yield stack


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    reference = save_reranker(folder := tmp_path_factory.mktemp("reranker"))
    with PoolingStack(folder, runner="pooling") as stack:
        stack.reference, stack.folder = reference, folder
        yield stack
