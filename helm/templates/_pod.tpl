{{/* A pod's template. Takes a list: the root, and head, routers or workers. */}}
{{- define "moesaic.pod" -}}
{{- $root := first . -}}
{{- $isHead := eq (last .) "head" -}}
{{- $hasRanks := eq (last .) "workers" -}}
{{- $values := $root.Values -}}
{{- $own := get $values (last .) -}}
{{- $settings := include "moesaic.settings" $root | fromYaml -}}
{{- $drain := $settings.drain_timeout | float64 | ceil | int -}}
{{- $rdma := and $hasRanks $values.rdma.enabled -}}
{{- $imex := and $hasRanks $values.flashinfer.imexClaimTemplate -}}

{{- $resources := deepCopy ($own.resources | default dict) -}}
{{- $limits := $resources.limits | default dict -}}
{{- if and $hasRanks (eq $settings.device "cuda") -}}
{{- $_ := set $limits $own.gpuResource (int $own.ranksPerPod) -}}
{{- end -}}
{{- if $rdma -}}
{{- $limits = merge $limits (required "rdma.resources must name your RDMA device resource" ($values.rdma.resources | default nil)) -}}
{{- end -}}
{{- $_ := set $resources "limits" $limits -}}
{{- if $imex -}}
{{- $_ := set $resources "claims" (list (dict "name" "imex")) -}}
{{- end -}}

{{- $env := dict "MOESAIC_LOG_FILE" "/proc/1/fd/1" "RAY_USAGE_STATS_ENABLED" "0" "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S" (add $drain 15) -}}
{{- /* Pods that build the same kernel on a shared volume crash, or mix their files. */ -}}
{{- $env = merge $env (dict "TRITON_CACHE_DIR" "/builds/triton" "FLASHINFER_WORKSPACE_BASE" "/builds/flashinfer") -}}
{{- if and $values.redis.address (not $isHead) -}}
{{- $_ := set $env "RAY_gcs_rpc_server_reconnect_timeout_s" "86400" -}}
{{- end -}}
{{- if not $hasRanks -}}
{{- $env = merge $env (dict "RAY_SERVE_ENABLE_HA_PROXY" "1" "RAY_SERVE_THROUGHPUT_OPTIMIZED" "1" "RAY_preload_python_modules" "moesaic.cluster.proxy") -}}
{{- end -}}
{{- range $more := list $values.env (ternary $values.rdma.env dict $rdma) -}}
{{- range $name, $value := $more -}}
{{- $_ := set $env $name $value -}}
{{- end -}}
{{- end -}}

metadata:
  labels:
    {{- include "moesaic.pods" $root | nindent 4 }}
  {{- with $own.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  terminationGracePeriodSeconds: {{ add $drain 30 }}
  securityContext:
    {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- if not $isHead }}
  automountServiceAccountToken: false
  {{- end }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- range $field := list "runtimeClassName" "nodeSelector" "tolerations" "affinity" }}
  {{- with get $own $field }}
  {{ $field }}:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  {{- if and (eq (last .) "routers") (not $own.affinity) }}
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels:
                {{- include "moesaic.proxies" $root | nindent 16 }}
  {{- end }}
  {{- if $imex }}
  resourceClaims:
    - name: imex
      resourceClaimTemplateName: {{ quote $imex }}
  {{- end }}
  containers:
    - name: ray
      {{- include "moesaic.image" $root | nindent 6 }}
      securityContext:
        {{- include "moesaic.unprivileged" $root | nindent 8 }}
          {{- if $rdma }}
          add: [IPC_LOCK]
          {{- end }}
      resources:
        {{- toYaml $resources | nindent 8 }}
      {{- if not $hasRanks }}
      ports:
        {{- if $isHead }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- end }}
        - {name: serve, containerPort: 8000}
        - {name: grpc, containerPort: 9000}
      {{- end }}
      env:
        {{- range $name, $value := $env }}
        - name: {{ quote $name }}
          value: {{ include "moesaic.text" $value | quote }}
        {{- end }}
        {{- if not (or $isHead (hasKey $env "MOESAIC_MEMORY_BYTES")) }}
        - name: MOESAIC_MEMORY_BYTES # sizes the host tier. A pod above its request is evicted first.
          valueFrom: {resourceFieldRef: {containerName: ray, resource: requests.memory}}
        {{- end }}
        {{- with $values.secrets.hubToken }}
        - name: HF_TOKEN
          valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
        {{- end }}
        {{- with and (not $hasRanks) $values.secrets.apiKeys }}
        - name: CLIENT_KEYS
          valueFrom: {secretKeyRef: {name: {{ quote . }}, key: clients}}
        - name: MONITOR_KEY
          valueFrom: {secretKeyRef: {name: {{ quote . }}, key: monitor}}
        - name: MOESAIC_API_KEYS
          value: $(CLIENT_KEYS),$(MONITOR_KEY)
        {{- end }}
        {{- with and (not $hasRanks) $values.secrets.adminKeys }}
        - name: MOESAIC_ADMIN_KEYS
          valueFrom: {secretKeyRef: {name: {{ quote . }}, key: keys}}
        {{- end }}
      {{- range $probe, $seconds := dict "startupProbe" $values.probes.startupSeconds "livenessProbe" $values.probes.unresponsiveSeconds "readinessProbe" 30 }}
      {{ $probe }}:
        {{- if and (eq $probe "readinessProbe") (not $isHead) (not $hasRanks) }}
        httpGet: {path: /-/healthz, port: serve}
        {{- else }}
        httpGet: {path: /api/healthz, port: 52365}
        {{- end }}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: {{ div (add $seconds 4) 5 }}
      {{- end }}
      volumeMounts:
        - {name: data, mountPath: /data}
        - {name: builds, mountPath: /builds}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ quote $values.sharedMemory }}}
    - name: builds
      emptyDir: {}
    - name: data
      {{- if or $values.storage.existingClaim $values.storage.create }}
      persistentVolumeClaim:
        claimName: {{ $values.storage.existingClaim | default (include "moesaic.name" $root) | quote }}
      {{- else }}
      emptyDir: {}
      {{- end }}
{{- end -}}
