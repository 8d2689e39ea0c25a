# One GPU of 24 GB or more for each group. An update needs a spare one.
#   serve deploy deploy/serve/one-gpu.yaml
proxy_location: HeadOnly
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
      groups: 1
      placement_timeout: 1800 # a cloud may first have to start the node
      log_format: json
      log_requests: true
