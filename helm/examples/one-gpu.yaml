# From one GPU to four, behind an ingress with TLS and keys.
settings:
  model: Qwen/Qwen3-8B
  max_groups: 4
secrets:
  hubToken: hub-token
  apiKeys: api-keys
  tls: llm-tls
ingress:
  className: nginx
  http:
    host: llm.example.com
    annotations:
      nginx.ingress.kubernetes.io/proxy-body-size: 64m
      nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
  grpc:
    host: grpc.llm.example.com
    annotations:
      nginx.ingress.kubernetes.io/backend-protocol: GRPC
