# DeepSeek-V4-Flash, with expert parallelism over the 8 H200s of a node. An update needs a second.
#   serve deploy deploy/serve/deepseek-v4-node.yaml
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
      model: deepseek-ai/DeepSeek-V4-Flash
      device: cuda
      tensor_parallel_size: 2 # both ranks hold the whole cache, so more would leave less of it
      data_parallel_size: 4
      enable_expert_parallel: true
      routers: 4
      groups: 1
      placement_timeout: 1800 # a cloud may first have to start the node
      log_format: json
      log_requests: true
