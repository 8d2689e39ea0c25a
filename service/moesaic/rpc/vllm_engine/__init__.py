"""The token-level protocol `vllm.grpc.engine.VllmEngine`, which gateways speak.

Its definition comes from the optional package smg-grpc-proto.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

# gRPC answers the others with UNIMPLEMENTED.
METHODS = [
    "Generate",
    "Abort",
    "HealthCheck",
    "GetModelInfo",
    "GetServerInfo",
    "GetLoads",
    "GetTokenizer",
]


def is_installed() -> bool:
    return find_spec("smg_grpc_proto") is not None


@cache
def messages(name: str = "vllm_engine") -> Any:
    return import_module(f"smg_grpc_proto.generated.{name}_pb2")
