"""A drafter from the hub, through `moesaic serve`."""

import json

import pytest

from tests.cli.fake_hub import fake_hub
from tests.support.checkpoints import tiny_model
from tests.support.drafters import Design, Drafter
from tests.support.served_models import EAGER_FLAGS
from tests.support.server import serve
from tests.support.swaps import greedy_text, save_model, served_text
from tests.support.toy_tokenizer import VOCAB_SIZE


@pytest.mark.slow
def test_a_speculators_checkpoint_serves_its_target_under_its_own_name(tmp_path):
    target, folder = save_model(tmp_path / "target"), tmp_path / "drafter"
    Drafter(Design("dspark"), tiny_model("llama", vocab_size=VOCAB_SIZE)).save(folder)
    config = json.loads((folder / "config.json").read_text())
    config["speculators_config"]["verifier"]["name_or_path"] = str(target)
    (folder / "config.json").write_text(json.dumps(config))
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with (
        fake_hub(files, tmp_path / "hub") as hub,
        serve("toy/drafter", *EAGER_FLAGS, "--no-adaptive-speculation", env=hub.env) as server,
    ):
        assert served_text(server, model="toy/drafter") == greedy_text(target)
        assert server.metric("moesaic_draft_tokens_total", position="4") > 0
    assert not any(path.endswith(".py") for path in hub.paths)
