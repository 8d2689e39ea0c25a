"""The clients that users have: the `openai` package and the generated gRPC stub."""

from contextlib import contextmanager

import grpc

from moesaic.rpc.v1.inference_pb2_grpc import InferenceServiceStub


def openai_client(server, key="unused"):
    import openai  # here, so that a GPU host without it can collect these tests

    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def grpc_channel(server):
    return grpc.insecure_channel(server.grpc_address, options=[("grpc.enable_http_proxy", 0)])


@contextmanager
def grpc_client(server):
    with grpc_channel(server) as channel:
        yield InferenceServiceStub(channel)
