"""Registers the public service. Unlike the generated code, it lets a method refuse bad bytes."""

from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from moesaic.rpc.v1 import inference_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]


class Malformed:
    """Takes the place of a request that does not parse, as only a method can set a status."""


def add_inference_service(servicer: object, server: Any) -> None:
    handlers = {}
    for method in SERVICE.methods:
        streams = method.server_streaming
        make = (
            grpc.unary_stream_rpc_method_handler if streams else grpc.unary_unary_rpc_method_handler
        )
        handlers[method.name] = make(
            getattr(servicer, method.name),
            request_deserializer=partial(_parse, GetMessageClass(method.input_type)),
            response_serializer=GetMessageClass(method.output_type).SerializeToString,
        )
    generic = grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)
    server.add_generic_rpc_handlers((generic,))


def _parse(kind: Any, data: bytes) -> object:
    try:
        return kind.FromString(data)
    except DecodeError:
        return Malformed()
