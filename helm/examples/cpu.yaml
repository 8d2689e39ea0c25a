# A small model, for a cluster without GPUs.
settings:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  device: cpu
  max_num_seqs: 8
  kv_cache_tokens: 16384
head:
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}
workers:
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4Gi}
