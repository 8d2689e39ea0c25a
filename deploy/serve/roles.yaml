# 8 GPUs decode, and 8 to 24 more compute the long prompts, as the load needs.
#   serve deploy deploy/serve/roles.yaml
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
      data_parallel_size: 8
      enable_expert_parallel: true
      prefill_groups: 4
      prefill_config: # see docs/roles.md
        data_parallel_size: 1
        tensor_parallel_size: 2
        max_groups: 12
      routers: 4
      placement_timeout: 1800 # a cloud may first have to start the nodes
      log_format: json
      log_requests: true
