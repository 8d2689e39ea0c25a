"""How a checkpoint orders and groups its tensors changes no answer."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from moesaic.checkpoint.safetensors import Checkpoint
from tests.support.checkpoints import save_tiny_checkpoint, tiny_model
from tests.support.engines import generate, reference_logits, tiny_engine
from tests.support.plain_head import draft_logits, random_head

PROMPT = [5, 6, 7, 8, 9]


@pytest.mark.parametrize("head_file", ["a", "c"], ids=["head first", "head last"])
def test_an_untied_head_keeps_its_own_values(tmp_path, head_file):
    path = save_tiny_checkpoint("llama", tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    head = tensors.pop("lm_head.weight")
    save_file({"lm_head.weight": head}, tmp_path / f"{head_file}.safetensors")
    save_file(tensors, tmp_path / "b.safetensors")
    model = tiny_engine(tmp_path, enforce_eager=True).rank.runner.model
    assert torch.equal(model.own_head.weight[:512], head)
    assert torch.equal(model.embedding[:512], tensors["model.embed_tokens.weight"])


def test_an_index_may_add_a_file_to_a_whole_one(tmp_path):
    files = {"model.norm.weight": "model.safetensors", "mtp.fc.weight": "model_mtp.safetensors"}
    for name, file in files.items():
        save_file({name: torch.ones(2)}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert Checkpoint(tmp_path).names == files.keys()
    (tmp_path / "model_mtp.safetensors").unlink()
    assert Checkpoint(tmp_path).names == {"model.norm.weight"}


def one_by_one(tensors):
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        prefix = name.removesuffix(".gate_up_proj")
        stacks = *tensors.pop(name).chunk(2, 1), tensors.pop(f"{prefix}.down_proj")
        for kind, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"{prefix}.{n}.{kind}_proj.weight": x for n, x in enumerate(stack)}


def fused(tensors):
    prefix = "mtp.layers.0.mlp.experts"
    gate, up, down = (
        torch.stack([tensors.pop(f"{prefix}.{n}.{kind}_proj.weight") for n in range(6)])
        for kind in ("gate", "up", "down")
    )
    tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}


def only_the_heads_one_by_one(_tensors):
    """As published."""


@pytest.mark.parametrize("regroup", [fused, one_by_one, only_the_heads_one_by_one])
def test_every_form_of_experts_gives_the_references_logits_and_drafts(tmp_path, regroup):
    tensors = load_file(path := save_tiny_checkpoint("qwen3_5_moe", tmp_path) / "model.safetensors")
    regroup(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    options = {"adaptive_speculation": False, "enforce_eager": True, "max_num_seqs": 1}
    engine = tiny_engine(tmp_path, speculative_tokens=3, language_model_only=True, **options)
    runner, drafts = engine.rank.runner, []
    draft = runner._draft

    def keep_drafts(*arguments):
        draft(*arguments)
        drafts.append(runner.slots.state.next_tokens[0, 1:].tolist())

    with mock.patch.object(runner, "_draft", keep_drafts):
        [result] = generate(engine, [PROMPT], 5)
    model = tiny_model("qwen3_5_moe")
    expected = reference_logits(model, PROMPT, result.token_ids)
    torch.testing.assert_close(torch.stack(result.logits), expected, atol=5e-4, rtol=0)
    text = [*PROMPT, result.token_ids[0]]
    assert drafts[0] == draft_logits(model, random_head(model), text, 3).argmax(1).tolist()
