"""New weights through the router, from a folder and from a trainer, against transformers."""

import json
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from moesaic.checkpoint.update import Update
from moesaic.engine.loop import EngineLoop
from moesaic.rpc.v1 import admin_pb2 as pb
from tests.rl.conftest import LIMITS
from tests.support.admin import METADATA, AdminStack, cached
from tests.support.checkpoints import tiny_model
from tests.support.engines import random_prompts, tiny_engine
from tests.support.ranks import start_ranks
from tests.support.router_stack import eventually
from tests.support.trainer import Trainer, assert_serves, saved, stepped

[PROMPT] = random_prompts([40])
NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"


def serving(stack):
    return {key.group for key in stack.call(lambda: stack.router.shard_keys)}


def test_a_folder_is_served_at_once_or_when_its_update_is_finished(served, tmp_path):
    first, second, third = (stepped(served.model, seed) for seed in (1, 2, 3))
    assert_serves(served, served.model, PROMPT, "default")
    assert served.load(saved(first, tmp_path))["weight_version"] == "1"
    assert cached(assert_serves(served, first, PROMPT, "1")) == 0
    served.do("/init_weight_transfer_engine", {"init_info": {}})
    served.do("/start_weight_update")
    served.load(saved(second, tmp_path))
    assert cached(assert_serves(served, first, PROMPT, "1")) == 32
    served.do("/finish_weight_update", {"weight_version": 20})
    assert_serves(served, second, PROMPT, "20")
    asked = pb.CollectiveRpcRequest(method="reload_weights")
    asked.kwargs.weights_path = str(saved(third, tmp_path))
    assert served.admin.CollectiveRpc(asked, metadata=METADATA).weight_version == "3"
    served.do("/update_weight_version", {"new_version": "best"})
    assert served.do("/weight_info", None) == {"weight_version": "best"}
    assert_serves(served, third, PROMPT, "best")
    served.do("/collective_rpc", {"method": "reload_weights"})
    assert_serves(served, served.model, PROMPT, "4")


def edit_tensors(edit):
    def spoil(folder):
        edit(tensors := load_file(folder / "model.safetensors"))
        save_file(tensors, folder / "model.safetensors")

    return spoil


def edit_config(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))


SPOILT = {
    f"lacks the tensor {NORM}": edit_tensors(lambda tensors: tensors.pop(NORM)),
    "has the shape (2, 64)": edit_tensors(lambda tensors: tensors.update({UP: torch.ones(2, 64)})),
    "model.extra": edit_tensors(lambda tensors: tensors.update({"model.extra": torch.ones(2)})),
    "not a whole safetensors": lambda folder: os.truncate(folder / "model.safetensors", 9999),
    "holds no .safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "is not a folder": lambda folder: folder.rename(folder.with_name("moved")),
    "differs from the running model's in its norm": edit_config,
}


def test_a_folder_that_does_not_fit_changes_nothing(served, tmp_path):
    new = stepped(served.model, 1)
    for number, (said, spoil) in enumerate(SPOILT.items()):
        spoil(folder := saved(new, tmp_path / str(number)))
        assert said in served.refusal("/update_weights", {"update_info": {"path": str(folder)}})
    assert "absolute" in served.refusal("/update_weights", {"update_info": {"path": "here"}})
    assert "no update is open" in served.refusal("/finish_weight_update")
    assert_serves(served, served.model, PROMPT, "default")


def test_a_group_that_fails_within_a_load_never_serves_again(served, tmp_path):
    doomed, load = served.add_group("second").rank.runner.model, Update.load

    def fail_on_one(update):
        if update._model is doomed:
            doomed.embedding.zero_()
            raise OSError("the disk is gone")
        load(update)

    new = stepped(served.model, 1)
    with mock.patch.object(Update, "load", fail_on_one):
        served.load(saved(new, tmp_path))
    assert serving(served) == {"first"}
    assert_serves(served, new, PROMPT, "1")


@pytest.mark.parametrize("packing", [{}, {"packed": True, "packed_buffer_size_bytes": 50_000}])
def test_a_trainers_weights_reach_every_group_and_one_that_comes_later(served, packing):
    served.add_group("second")
    trainer = Trainer(served, **packing)
    for step in (1, 2):
        new = stepped(served.model, step)
        trainer.update(new.state_dict(), f"step {step}", as_before=step == 2)
        assert [
            cached(assert_serves(served, new, [n, *PROMPT], f"step {step}")) for n in (1, 2)
        ] == [0, 0]
    assert len(list(served.received.iterdir())) == 1
    for name in ("first", "second"):
        served.lose_group(name)
    served.add_group("third")
    eventually(lambda: serving(served) == {"third"})
    assert_serves(served, new, PROMPT, "step 2")
    served.do("/start_weight_update")
    assert "needs a trainer" in served.refusal("/update_weights", {"update_info": {}})


def test_a_group_that_cannot_find_the_weights_waits_for_the_next_ones(served, tmp_path):
    Trainer(served).update(stepped(served.model, 1).state_dict())
    served.add_group("elsewhere", received_weights_dir=str(tmp_path / "other node"))
    assert "groups have changed" in served.refusal("/start_weight_update")
    assert serving(served) == {"first"}
    served.lose_group("first")
    eventually(lambda: not serving(served))
    Trainer(served).update((new := stepped(served.model, 2)).state_dict())
    assert_serves(served, new, PROMPT, "2")


def test_a_trainer_that_dies_while_it_sends_leaves_the_old_weights(served):
    trainer, tensors = Trainer(served), stepped(served.model, 1).state_dict()
    first, second, *rest = ({name: tensor} for name, tensor in tensors.items())
    served.do("/start_weight_update")
    trainer.send(first)
    assert_serves(served, served.model, PROMPT, "default")
    reply = trainer.announce(second | rest[0])
    trainer.broadcast(second)
    del trainer.group
    assert reply.result()[0] == 400
    assert "did not arrive" in reply.result()[1]
    assert "no update is open" in served.refusal("/finish_weight_update")
    assert not list(served.received.iterdir())
    assert_serves(served, served.model, PROMPT, "default")


@pytest.mark.slow
def test_a_trainer_that_falls_silent_costs_no_rank(llama, tmp_path, device_type):
    (model, folder), options = llama, LIMITS | {"received_weights_dir": str(tmp_path)}
    with start_ranks(folder, "tp1", device_type, **options) as ranks, AdminStack(folder) as stack:
        stack.add_ranks(ranks)
        silent, new = Trainer(stack, device_type, timeout=20), stepped(model, 1)
        stack.do("/start_weight_update")
        assert "did not arrive" in silent.announce(new.state_dict()).result()[1]
        silent.group.abort()
        assert_serves(stack, model, PROMPT, "default")
        Trainer(stack, device_type).update(new.state_dict())
        assert_serves(stack, new, PROMPT, "1")


def test_a_trainer_may_send_only_what_it_trains(served):
    def only(model, part):
        return {name: x for name, x in model.state_dict().items() if part in name}

    trainer, new = Trainer(served), stepped(served.model, 1, only="mlp")
    trainer.update(only(new, "mlp"))
    for part, said in (("self_attn", "the one before it changed"), ("up_proj", "lacks")):
        served.do("/start_weight_update")
        trainer.send(only(new, part))
        assert said in served.refusal("/finish_weight_update")
    assert_serves(served, new, PROMPT, "1")
    served.do("/sleep?level=2")
    served.do("/wake_up")
    assert_serves(served, new, PROMPT, "1")


def test_a_server_with_random_weights_takes_only_a_whole_model(served):
    served.lose_group("first")
    served.add_group("random", load_format="dummy")
    eventually(lambda: serving(served) == {"random"})
    trainer, tensors = Trainer(served), served.model.state_dict()
    served.do("/start_weight_update")
    trainer.send({name: tensor for name, tensor in tensors.items() if name != NORM})
    assert f"lacks the tensor {NORM}" in served.refusal("/finish_weight_update")
    trainer.update(tensors)
    assert_serves(served, served.model, PROMPT, "1")


def test_an_update_that_its_trainer_has_left_swallows_no_folder(served, tmp_path):
    trainer, folder = Trainer(served), saved(new := stepped(served.model, 1), tmp_path / "new")
    served.do("/start_weight_update")
    trainer.send({NORM: new.state_dict()[NORM]})
    asked = {"update_info": {"path": str(folder)}}
    assert "/shutdown_weight_transfer_engine" in served.refusal("/update_weights", asked)
    served.do("/shutdown_weight_transfer_engine")
    assert not list(served.received.iterdir())
    served.load(folder)
    assert_serves(served, new, PROMPT, "1")


def test_a_full_disk_neither_blocks_the_trainer_nor_changes_the_weights(served):
    trainer, tensors = Trainer(served), stepped(served.model, 1).state_dict()
    served.received.write_text("no folder can be made here")
    served.do("/start_weight_update")
    reply = trainer.announce(tensors)
    trainer.broadcast(tensors)
    assert "--received-weights-dir" in reply.result()[1]
    assert "no update is open" in served.refusal("/finish_weight_update")


def test_bad_details_of_a_trainer_are_refused_by_name(served):
    def init(**info):
        return served.refusal("/init_weight_transfer_engine", {"init_info": info})

    assert "must be 2" in init(master_address="127.0.0.1", master_port=1, world_size=3)
    assert "either master_address" in init(world_size=2)
    assert "128 bytes" in init(nccl_unique_id_b64="AAAA", world_size=2)
    uneven = {"update_info": {"names": ["a"], "shapes": [[1]]}}
    assert "update_info.dtype_names" in served.refusal("/update_weights", uneven)


def test_a_new_revision_keeps_its_own_weights(served, tmp_path):
    served.load(saved(stepped(served.model, 1), tmp_path / "update"))
    deployed = stepped(served.model, 2)
    engine = tiny_engine(saved(deployed, tmp_path / "deployed"), **LIMITS)
    served.add_shard("new", EngineLoop(engine))
    served.lose_group("first")
    eventually(lambda: serving(served) == {"new"})
    assert_serves(served, deployed, PROMPT, "default")
    assert served.do("/weight_info", None) == {"weight_version": "default"}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp2xdp2+ep", "dp2+ep"])
def test_updates_hold_after_experts_have_moved(tmp_path, layout, device_type):
    model = tiny_model("qwen3_moe")
    folder = saved(model, tmp_path / "model")
    options = LIMITS | {"enable_eplb": True, "eplb_step_interval": 4, "num_redundant_experts": 4}
    options |= {"received_weights_dir": str(tmp_path / "received"), "enable_sleep_mode": True}

    def moves():
        return sum(each.expert_moves for each in stack.run(stack.router.fetch_stats()).values())

    def move_experts(seed):
        before = moves()
        for prompt in random_prompts([20] * 2, seed=seed):
            stack.sample(prompt, 12)
        assert moves() > before

    with start_ranks(folder, layout, device_type, **options) as ranks, AdminStack(folder) as stack:
        stack.add_ranks(ranks)
        move_experts(1)
        stack.load(saved(new := stepped(model, 1), tmp_path / "new"))  # expert by expert
        assert_serves(stack, new, PROMPT, "1")
        move_experts(2)
        Trainer(stack, device_type).update((new := stepped(model, 2)).state_dict())  # in stacks
        assert_serves(stack, new, PROMPT, "2")
        move_experts(3)
        stack.do("/sleep?level=2")
        stack.do("/wake_up")
        for _ in range(2):
            assert_serves(stack, new, PROMPT, "2")
