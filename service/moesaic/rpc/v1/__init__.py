"""The public gRPC API: messages in `inference_pb2`, the client stub in `inference_pb2_grpc`."""
