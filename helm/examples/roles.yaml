# One node of 8 H100s decodes. One to three more compute the long prompts, as the load needs.
settings:
  model: Qwen/Qwen3-30B-A3B
  data_parallel_size: 8
  enable_expert_parallel: true
  prefill_groups: 4
  prefill_config:
    data_parallel_size: 1
    tensor_parallel_size: 2
    max_groups: 12
  routers: 4
workers:
  ranksPerPod: 8
  resources:
    requests: {cpu: 64, memory: 512Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
sharedMemory: 32Gi
rdma:
  enabled: true
  resources: {rdma/ib: 8}
