"""gRPC's own limit is 4 MiB, and every hop has one. Only the configured limit may count."""

import grpc
import pytest

from moesaic.rpc.v1 import inference_pb2 as pb
from tests.support.clients import grpc_client
from tests.support.served_models import QUICK_FLAGS
from tests.support.server import serve
from tests.support.vision import as_file, openai_messages, picture, save_vision_checkpoint

OPTIONS = {"max_tokens": 4, "ignore_eos": True}


@pytest.mark.slow
def test_6_mib_are_served_alike_on_both_apis_and_17_are_refused(tmp_path):
    save_vision_checkpoint("qwen2_5_vl", tmp_path)
    served = as_file(picture(1500, 1400), compress_level=0)
    assert len(served) >> 20 == 6
    refused = served.ljust(17 << 20)

    def body(file):
        messages = openai_messages([[file]])
        return {"messages": messages, "temperature": 0, "return_token_ids": True, **OPTIONS}

    def request(file):
        chat = {"messages": [{"role": "user", "parts": [{"image": file}]}]}
        return pb.GenerateRequest(chat=chat, sampling={"temperature": 0}, **OPTIONS)

    with (
        serve(tmp_path, *QUICK_FLAGS, "--max-request-mib=16") as server,
        grpc_client(server) as stub,
    ):
        assert server.request("POST", "/v1/chat/completions", body(refused))[0] == 413
        with pytest.raises(grpc.RpcError) as caught:
            stub.Generate(request(refused))
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        [choice] = stub.Generate(request(served)).choices
        [expected] = server.post("/v1/chat/completions", body(served))["choices"]
    assert list(choice.token_ids) == expected["token_ids"]
    assert len(choice.token_ids) == 4
