# DeepSeek-V4-Flash, with expert parallelism over the 8 H200s of a node. An update needs a second.
settings:
  model: deepseek-ai/DeepSeek-V4-Flash
  tensor_parallel_size: 2 # both ranks hold the whole cache, so more would leave less of it
  data_parallel_size: 4
  enable_expert_parallel: true
  routers: 4
head:
  resources:
    requests: {cpu: 8, memory: 12Gi}
    limits: {memory: 12Gi}
workers:
  ranksPerPod: 8
  resources:
    requests: {cpu: 64, memory: 512Gi}
  nodeSelector:
    nvidia.com/gpu.product: NVIDIA-H200
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
sharedMemory: 32Gi
storage:
  create: true
  size: 500Gi # the weights take 150 GiB
