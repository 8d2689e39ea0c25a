# Two groups, each with expert parallelism over a node's 8 H100s, watched by kube-prometheus-stack.
settings:
  model: Qwen/Qwen3-30B-A3B
  tensor_parallel_size: 2
  data_parallel_size: 4
  enable_expert_parallel: true
  enable_eplb: true
  groups: 2
  routers: 4
head:
  resources:
    requests: {cpu: 8, memory: 12Gi}
    limits: {memory: 12Gi}
workers:
  ranksPerPod: 8
  resources:
    requests: {cpu: 32, memory: 256Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
sharedMemory: 16Gi
storage:
  create: true
secrets:
  apiKeys: api-keys
networkPolicy:
  clients:
    - namespaceSelector:
        matchExpressions:
          - {key: kubernetes.io/metadata.name, operator: In, values: [apps, monitoring]}
monitoring:
  podMonitor: true
  alerts: true
  dashboards: true
  labels: {release: kube-prometheus-stack}
