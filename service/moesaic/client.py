"""The Python client. docs/api.md describes it."""

from moesaic.rpc.client import AsyncClient, Client, Options, Prompt
from moesaic.rpc.v1 import inference_pb2 as messages

__all__ = ["AsyncClient", "Client", "Options", "Prompt", "messages"]
