# Two groups of one GPU that outlive the head, and any one other pod. It needs a Redis of yours.
settings:
  model: Qwen/Qwen3-8B
  groups: 2
  routers: 2
  router_nodes: 2
redis:
  address: redis:6379
secrets:
  apiKeys: api-keys
  redis: redis-password
monitoring:
  podMonitor: true
