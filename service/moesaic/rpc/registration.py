"""Registers the public services. Unlike the generated code, it lets a method refuse bad bytes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from moesaic.rpc import vllm_engine
from moesaic.rpc.v1 import admin_pb2
from moesaic.rpc.v1 import inference_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]
ADMIN_SERVICE = admin_pb2.DESCRIPTOR.services_by_name["AdminService"]
# HAProxy puts a message's length in this header. One up to the second size arrives whole.
LENGTH_HEADER, SMALL_BYTES = "moesaic-message-bytes", 8192
# Makes the handler of a larger call from the usual one, the method's name and the length.
large_call_handler: Callable[[Any, str, int], Any] | None = None


class Malformed:
    """Takes the place of a request that does not parse, as only a method can set a status."""


class _Handlers(grpc.GenericRpcHandler):  # type: ignore[misc]
    """One service's handlers. Serve finds a method by its name alone, hence `prefix`."""

    def __init__(self, servicer: object, service: Any, names: list[str], prefix: str = "") -> None:
        path = f"/{service.full_name}/"
        self._keys = {path + name: path + prefix + name for name in names}
        self._method_handlers = {
            path + prefix + name: _handler(
                getattr(servicer, prefix + name), service.methods_by_name[name]
            )
            for name in names
        }

    def service(self, details: Any) -> Any:
        handler = self._method_handlers.get(self._keys.get(details.method, ""))
        length = dict(details.invocation_metadata).get(LENGTH_HEADER, "")
        if handler and large_call_handler and length.isdecimal() and int(length) > SMALL_BYTES:
            return large_call_handler(handler, details.method.rpartition("/")[2], int(length))
        return handler


def add_inference_service(servicer: object, server: Any) -> None:
    """Register our own services, and VllmEngine if its definition is installed."""
    for own in (SERVICE, ADMIN_SERVICE):
        server.add_generic_rpc_handlers((_Handlers(servicer, own, list(own.methods_by_name)),))
    if vllm_engine.is_installed():
        service = vllm_engine.messages().DESCRIPTOR.services_by_name["VllmEngine"]
        handlers = _Handlers(servicer, service, vllm_engine.METHODS, "Engine")
        server.add_generic_rpc_handlers((handlers,))


def _handler(function: Any, method: Any) -> Any:
    streams = method.server_streaming
    make = grpc.unary_stream_rpc_method_handler if streams else grpc.unary_unary_rpc_method_handler
    return make(
        function,
        request_deserializer=partial(_parse, GetMessageClass(method.input_type)),
        response_serializer=GetMessageClass(method.output_type).SerializeToString,
    )


def _parse(kind: Any, data: bytes) -> object:
    try:
        return kind.FromString(data)
    except DecodeError:
        return Malformed()
