# Expert parallelism over the 8 H100s of a node. Load adds a second node, and so does an update.
#   serve deploy deploy/serve/one-node.yaml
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
      model: Qwen/Qwen3-30B-A3B
      device: cuda
      tensor_parallel_size: 2
      data_parallel_size: 4
      enable_expert_parallel: true
      enable_eplb: true
      routers: 4
      groups: 1
      max_groups: 2
      placement_timeout: 1800 # a cloud may first have to start the node
      log_format: json
      log_requests: true
