# The keys of docs/serving.md and docs/deployment.md. The chart sets these unless you do:
# device: cuda, placement_timeout: 1800, drain_timeout: 300, log_format: json, log_requests: true.
settings:
  model: ibm-granite/granite-3.1-1b-a400m-instruct

image:
  repository: moesaic # build it from docker/, and push it where your nodes can pull it
  tag: "" # default: the chart's appVersion, then -cuda or -cpu
  pullPolicy: IfNotPresent
  pullSecrets: []

# Runs Ray's own processes, HAProxy and the routers. Allow a core and 1 GiB more for each router.
head:
  resources:
    requests: {cpu: 4, memory: 8Gi}
    limits: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {}

# With settings.router_nodes, HAProxy and the routers have that many pods, and outlive the head.
routers:
  resources:
    requests: {cpu: 2, memory: 4Gi}
    limits: {}
  nodeSelector: {}
  tolerations: []
  affinity: {} # by default, they prefer different nodes
  annotations: {}

# Ray keeps its state in this Redis of yours, so that a new head takes over the running pods.
redis:
  address: "" # such as redis:6379

# Ray's autoscaler keeps as many as the groups need, in an update too.
workers:
  ranksPerPod: 1 # each gets a GPU. NVLink joins only the ranks of one pod.
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  # The prefix cache's host tier takes half of the memory request, but leaves 12Gi for each rank.
  # For long chats, ask for twice the GPUs' memory.
  resources:
    requests: {cpu: 4, memory: 24Gi}
    limits: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {} # such as k8s.v1.cni.cncf.io/networks

sharedMemory: 2Gi # /dev/shm

# For groups that span pods.
rdma:
  enabled: false # also adds IPC_LOCK, which the baseline Pod Security level refuses
  resources: {} # what your device plugin offers, such as {rdma/ib: 1}
  env: {} # such as NCCL_IB_HCA

flashinfer:
  # Within a pod, ranks share GPU memory with no privilege. Across the nodes of an NVLink rack they
  # need an IMEX channel: name the ResourceClaimTemplate of a ComputeDomain.
  imexClaimTemplate: ""

# /data holds the models and tuned tiles. Without a claim each pod has its own.
storage:
  existingClaim: ""
  create: false # the claim stays after `helm uninstall`
  size: 200Gi
  className: ""
  accessMode: ReadWriteMany # every pod mounts it, so ReadWriteOnce suits only a single node

# Names of Secrets that you have made.
secrets:
  hubToken: "" # with the entry `token`
  apiKeys: "" # with `clients`, a list split by commas, and `monitor`, for Prometheus and `helm test`
  redis: "" # with `password`
  adminKeys: "" # with `keys`, a list split by commas. Without it, no route changes the server
  tls: "" # of type kubernetes.io/tls, for the ingress

service:
  type: ClusterIP
  httpPort: 8000
  grpcPort: 9000
  annotations: {}

# TLS ends here.
ingress:
  className: ""
  http: {host: "", annotations: {}}
  grpc: {host: "", annotations: {}} # most controllers need an annotation for gRPC

# They ask Ray, not the model, so no load is too long for them. `startup_timeout` limits that.
probes:
  startupSeconds: 600
  unresponsiveSeconds: 300

disruptionBudget:
  enabled: true
  minWorkers: null # default: one fewer than `groups` need
  protectHead: false # without redis, losing the head restarts everything. But this blocks its node's drain

networkPolicy:
  enabled: true
  clients: [] # peers that may reach the two APIs. Default: all. Include Prometheus and the ingress.
  operator: {} # KubeRay, as a peer. Default: pods named kuberay-operator, in any namespace.

monitoring:
  podMonitor: false
  alerts: false
  dashboards: false # a ConfigMap for Grafana's sidecar
  interval: 15s
  labels: {} # those that your Prometheus selects by

rayTokenAuth: true
env: {} # for all of Ray's pods

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
