"""Published lines start unchanged, on tiny checkpoints from a hub on loopback."""

import json
import shutil
import subprocess
import sys
from functools import cache

import pytest

from moesaic.core.settings import Settings
from tests.support import launch_lines, quantizers
from tests.support.checkpoints import HYBRIDS, save_tiny_checkpoint
from tests.support.fp8 import quantize_checkpoint
from tests.support.kimi import save_kimi_tokenizer
from tests.support.launch_lines import LINES, PRIVATE_NETWORK, expected_settings, name_of
from tests.support.tools import ROOT
from tests.support.toy_tokenizer import save_toy_tokenizer
from tests.support.vision import save_vision_checkpoint

pytestmark = pytest.mark.slow

# Enough heads and experts for eight ranks, and the published head's size where a line counts on it.
EIGHT = {"num_attention_heads": 8, "vocab_size": 640, "max_position_embeddings": 131072}
LATENT = EIGHT | {"num_key_value_heads": 8, "n_routed_experts": 16, "v_head_dim": 16}
SIZES = {
    "qwen3": EIGHT | {"max_position_embeddings": 40960},
    "qwen3_moe": EIGHT | {"num_experts": 8},
    "qwen3_5_moe": {
        **EIGHT,
        "max_position_embeddings": 262144,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "rope_parameters": {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
        "linear_num_value_heads": 8,
        "num_experts": 8,
    },
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi", "glm_moe_dsa"), LATENT),
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    @cache
    def make(family, stored):
        folder = tmp_path_factory.mktemp(family)
        if family in ("qwen2_5_vl", "idefics3"):
            save_vision_checkpoint(family, folder)
        else:
            kind = "deepseek_v3" if family == "kimi" else family
            save_tiny_checkpoint(kind, folder, **SIZES.get(family, EIGHT))
            (save_kimi_tokenizer if family == "kimi" else save_toy_tokenizer)(folder)
        if family in HYBRIDS:
            processor = {"size": {"shortest_edge": 256, "longest_edge": 4096}}
            (folder / "preprocessor_config.json").write_text(json.dumps(processor))
            _change_config(folder, image_token_id=600)
        if stored == "fp8":
            quantize_checkpoint(folder, tmp_path_factory.mktemp("twin"))
        elif stored:
            quantizers.quantize_checkpoint(folder, None, stored)
        return folder

    if not shutil.which("ip") or subprocess.run([*PRIVATE_NETWORK, "true"]).returncode:
        pytest.skip("needs ip and unshare, so that --host 0.0.0.0 opens no port to others")
    return make


def _change_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("case", LINES, ids=name_of)
def test_a_line_serves_or_names_what_we_lack(case, checkpoints, tmp_path):
    launch_lines.write_files(case, tmp_path)
    program = (sys.executable, "-m", launch_lines.__name__, str(LINES.index(case)))
    checkpoint = checkpoints(case["tiny"], case.get("stored"))
    subprocess.run([*PRIVATE_NETWORK, *program, checkpoint, tmp_path], cwd=ROOT, check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    if said := case.get("refused"):
        assert result["code"] == 1
        assert said in result["log"].partition("error: ")[2]
    else:
        names = Settings.parse(expected_settings(case)).model_names
        assert result == {"names": list(names), "tokens": 4}
