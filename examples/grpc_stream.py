"""Streams a reply with the generated stubs alone: python grpc_stream.py 127.0.0.1:9000"""

import sys

import grpc

from moesaic.rpc.v1 import inference_pb2, inference_pb2_grpc

request = inference_pb2.GenerateRequest(
    chat={"messages": [{"role": "user", "content": "What is the capital of France?"}]},
    sampling={"temperature": 0},
    max_tokens=16,
)
with grpc.insecure_channel(sys.argv[1]) as channel:
    stub = inference_pb2_grpc.InferenceServiceStub(channel)
    for message in stub.GenerateStream(request, timeout=120):
        for choice in message.choices:  # a keep-alive has none
            print(choice.text, end="", flush=True)
print()
