# Two groups that outlive the head, and any one other node. See docs/deployment.md#losing-the-head.
#   serve deploy deploy/serve/router-nodes.yaml
proxy_location: EveryNode # that runs a router
http_options:
  host: 0.0.0.0
  port: 8000
grpc_options:
  port: 9000
  grpc_servicer_functions:
    - moesaic.rpc.registration.add_inference_service
    - grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server
applications:
  - name: moesaic
    import_path: moesaic.cluster.app:build
    args: # the settings in docs/serving.md and docs/deployment.md
      model: Qwen/Qwen3-8B
      device: cuda
      groups: 2
      routers: 2
      router_nodes: 2
      log_requests: true
