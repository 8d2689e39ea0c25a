# A small model on CPUs, which scales from one group to two.
#   serve deploy deploy/serve/cpu.yaml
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
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cpu
      max_num_seqs: 8
      kv_cache_tokens: 16384
      routers: 2
      groups: 1
      max_groups: 2
      log_requests: true
