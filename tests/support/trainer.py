"""A trainer's side of updates: models with other weights, and a process group to send them."""

import os
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from moesaic.core.control import Command, Source, Verb, Weights
from moesaic.core.updates import Inspect, Report
from moesaic.parallel.links import listen
from tests.support.admin import ADMIN
from tests.support.engines import reference_logits
from tests.support.router_stack import PATIENCE_S

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}
# NCCL refuses two ranks on one card, unless it takes them for two hosts.
_AS_ANOTHER_HOST = {"NCCL_HOSTID": "trainer", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def stepped(model, seed, only=""):
    """Return a copy, in which the parameters whose names hold `only` have moved."""
    model, generator = deepcopy(model), torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if only in name:
            weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def assert_logprobs_of(model, prompt, choice, start=0, end=None):
    """Compare a completion's tokens from `start` to `end` with transformers."""
    ids = choice["token_ids"][:end]
    expected = reference_logits(model, prompt, ids).log_softmax(1)[range(len(ids)), ids]
    actual = torch.tensor(choice["logprobs"]["token_logprobs"][:end])
    torch.testing.assert_close(actual[start:], expected[start:], atol=5e-4, rtol=0)


def assert_serves(stack, model, prompt, version):
    reply = stack.sample(prompt, 6)
    assert reply["weight_version"] == version
    assert_logprobs_of(model, prompt, reply["choices"][0])
    return reply


def change(engine, **fields):
    """Change an engine that has no loop and no router."""
    state = engine.rank.control.state.model_copy(update=fields)
    for verb in (Verb.CHECK, Verb.APPLY):
        engine.obey(Command(verb=verb, state=state))


def update(engine, folder):
    task = Inspect(source=Source(folder=str(folder))).model_dump_json()
    found = Report.model_validate_json(engine.obey(Command(verb=Verb.RUN, task=task))).found
    number = engine.rank.control.state.weights.number + 1
    weights = Weights(revision=engine.info.revision, number=number, source=found)
    change(engine, weights=weights, cache_key=str(number))


class Trainer:
    """It follows vLLM's documented protocol, with nothing but torch."""

    def __init__(self, stack, device="cpu", **init_info):
        self._stack, self._device, self._calls = stack, device, ThreadPoolExecutor(1)
        self._limit = init_info.get("packed") and init_info["packed_buffer_size_bytes"]
        size = 1 + stack.do("/get_world_size", None)["world_size"]
        listener, patience = listen("127.0.0.1"), timedelta(seconds=PATIENCE_S)
        host, port = listener.getsockname()
        init_info |= {"master_address": host, "master_port": port, "world_size": size}
        kind = dist.ProcessGroupGloo if device == "cpu" else dist.ProcessGroupNCCL
        with mock.patch.dict(os.environ, ON_LOOPBACK | _AS_ANOTHER_HOST):
            joined = self._post("/init_weight_transfer_engine", {"init_info": init_info})
            store = dist.TCPStore(
                host, port, size, True, patience, master_listen_fd=listener.detach()
            )
            self.group = kind(store, 0, size, patience)
            self.group.allreduce([torch.zeros(1, device=device)]).wait()
            assert joined.result()[0] == 200, joined.result()

    def announce(self, tensors):
        """Return the future of the reply's status and text."""
        info = {
            "names": list(tensors),
            "dtype_names": [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
            "shapes": [each.shape for each in tensors.values()],
        }
        return self._post("/update_weights", {"update_info": info})

    def broadcast(self, tensors):
        chunk = []
        for left, tensor in zip(reversed(range(len(tensors))), tensors.values(), strict=True):
            own = tensor.detach().contiguous().to(self._device)
            if not self._limit:
                self.group.broadcast(own, 0).wait()
                continue
            chunk.append(own.flatten().view(torch.uint8))
            if sum(map(len, chunk)) > self._limit or not left:
                self.group.broadcast(torch.cat(chunk), 0).wait()
                chunk = []

    def send(self, tensors, *, as_before=False):
        reply = self.announce({} if as_before else tensors)
        self.broadcast(tensors)
        assert reply.result()[0] == 200, reply.result()

    def update(self, tensors, version=None, **options):
        self._stack.do("/start_weight_update")
        self.send(tensors, **options)
        return self._stack.do("/finish_weight_update", {"weight_version": version})

    def _post(self, path, body):
        return self._calls.submit(self._stack.request, path, body, ADMIN)
