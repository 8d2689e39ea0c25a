import pytest


@pytest.fixture(autouse=True)
def plan_ahead(monkeypatch):
    monkeypatch.setattr("moesaic.runner.results.PendingResult.overlaps", True)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Adapters whose base is in `root / "base"`."""
    # PEFT imports Triton, which must wait until the run has chosen its interpreter.
    from tests.support.adapters import Adapters
    from tests.support.checkpoints import tiny_model
    from tests.support.toy_tokenizer import VOCAB_SIZE, save_toy_tokenizer

    root, model = tmp_path_factory.mktemp("adapters"), tiny_model("llama", vocab_size=VOCAB_SIZE)
    model.save_pretrained(root / "base")
    save_toy_tokenizer(root / "base")
    return Adapters(model, root)
