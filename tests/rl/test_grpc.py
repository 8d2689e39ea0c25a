"""A whole round of training through AdminService alone."""

import json

from google.protobuf.json_format import MessageToJson, ParseDict

from moesaic.router.api.admin import ACTIONS
from moesaic.rpc.v1 import admin_pb2, inference_pb2
from tests.support.admin import METADATA, AdminStack
from tests.support.engines import random_prompts
from tests.support.trainer import Trainer, assert_serves, saved, stepped

[PROMPT] = random_prompts([20])


class OverGrpc:
    """Takes the routes' paths and JSON, and calls their methods."""

    do = AdminStack.do

    def __init__(self, stub):
        self._stub = stub

    def request(self, path, body, _):
        [name] = [each.rpc for each in ACTIONS if each.path == path]
        fields = json.loads(json.dumps(body or {}))
        request = ParseDict(fields, getattr(admin_pb2, f"{name}Request")())
        reply = getattr(self._stub, name)(request, metadata=METADATA)
        return 200, MessageToJson(reply, preserving_proto_field_name=True)


def test_a_trainer_needs_no_http(served, tmp_path):
    admin, (first, second) = OverGrpc(served.admin), (stepped(served.model, n) for n in (1, 2))
    trainer = Trainer(admin, packed=True, packed_buffer_size_bytes=50_000, timeout=60)
    admin.do("/pause", {"mode": "keep"})
    assert admin.do("/is_paused") == {"is_paused": True}
    assert trainer.update(first.state_dict(), "sent") == {"weight_version": "sent"}
    admin.do("/shutdown_weight_transfer_engine")
    admin.do("/resume")
    assert_serves(served, first, PROMPT, "sent")
    admin.do("/abort_requests")
    admin.do("/sleep", {"level": 2, "mode": "wait"})
    admin.do("/wake_up", {"tags": ["weights"]})
    admin.do("/update_weights", {"update_info": {"path": str(saved(second, tmp_path))}})
    assert admin.do("/is_sleeping") == {"is_sleeping": True}
    admin.do("/wake_up")
    admin.do("/update_weight_version", {"new_version": "saved"})
    assert admin.do("/weight_info") == {"weight_version": "saved"}
    assert_serves(served, second, PROMPT, "saved")
    asked = inference_pb2.GenerateRequest(token_ids={"ids": PROMPT}, max_tokens=2, ignore_eos=True)
    [span] = served.grpc.Generate(asked).choices[0].weight_versions
    assert (span.version, span.start, span.end) == ("saved", 0, 2)
