# One group over 4 nodes of 8 H100s, which need RDMA between them.
#   serve deploy deploy/serve/multi-node.yaml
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
      model: Qwen/Qwen3.5-397B-A17B
      device: cuda
      tensor_parallel_size: 2
      data_parallel_size: 16
      enable_expert_parallel: true
      enable_eplb: true
      routers: 8
      groups: 1
      max_surge_percent: 0 # an update stops the service until it has loaded. 25 takes 4 more nodes.
      placement_timeout: 1800 # a cloud may first have to start the nodes
      startup_timeout: 14400 # each node downloads 740 GiB
      log_format: json
      log_requests: true
