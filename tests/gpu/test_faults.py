"""The fault benchmark over NCCL, where a rank does not notice that its partner has died."""

import json

import pytest
import torch

from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.ranks import sharing_the_first_card
from tests.support.server import MOESAIC
from tests.support.tools import run
from tests.support.toy_tokenizer import save_toy_tokenizer

pytestmark = pytest.mark.gpu


def test_faults_lose_no_request_and_change_no_text(tmp_path):
    save_toy_tokenizer(save_tiny_checkpoint("qwen3_moe", tmp_path))
    flags = (
        "--gpu-memory-utilization=0.1",
        "--kv-cache-tokens=16384",
        "--max-num-seqs=64",
        "--enforce-eager",
    )
    env = sharing_the_first_card(4) if torch.cuda.device_count() < 4 else None
    report = json.loads(
        run(*MOESAIC, "bench", tmp_path, "--faults=3", "--work=32:64:32", "--json", *flags, env=env)
    )
    print(report)
    assert (report["lost"], report["differing"]) == (0, 0)
    assert report["continued"] >= 3
