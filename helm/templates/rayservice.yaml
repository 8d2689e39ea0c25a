{{- $pods := include "moesaic.workerPods" . | fromYaml -}}
{{- $onGpus := eq (include "moesaic.settings" . | fromYaml).device "cuda" -}}
{{- $routerPods := include "moesaic.routerPods" . | int -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ include "moesaic.name" . }}
  labels:
    {{- include "moesaic.labels" . | nindent 4 }}
spec:
  serveConfigV2: |
    {{- include "moesaic.serveConfig" . | nindent 4 }}
  # Our services select any head that serves, until it is deleted. So an upgrade's old cluster is
  # deleted at once. Its pods then have their grace period to finish the open requests.
  rayClusterDeletionDelaySeconds: 0
  rayClusterConfig:
    rayVersion: "2.61.0"
    {{- if .Values.rayTokenAuth }}
    authOptions:
      mode: token
    {{- end }}
    {{- with .Values.redis.address }}
    gcsFaultToleranceOptions:
      redisAddress: {{ quote . }}
      {{- with $.Values.secrets.redis }}
      redisPassword:
        valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}
      {{- end }}
    {{- end }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
      securityContext:
        {{- include "moesaic.unprivileged" . | nindent 8 }}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # so that no rank runs here
        num-gpus: "0"
        object-store-memory: "100000000"
      template:
        {{- include "moesaic.pod" (list . "head") | nindent 8 }}
    workerGroupSpecs:
      - groupName: ranks
        replicas: {{ $pods.least }}
        # KubeRay never passes a change of these on. The groups that Serve wants decide the number.
        minReplicas: 1
        maxReplicas: 1024
        rayStartParams:
          num-cpus: {{ int .Values.workers.ranksPerPod | quote }} # places for ranks; no limit on cores
          num-gpus: {{ ternary (int .Values.workers.ranksPerPod) 0 $onGpus | quote }}
          object-store-memory: "100000000"
        template:
          {{- include "moesaic.pod" (list . "workers") | nindent 10 }}
      {{- if $routerPods }}
      - groupName: routers
        replicas: {{ $routerPods }}
        minReplicas: 1 # each takes only its share of the routers, so the autoscaler keeps enough
        maxReplicas: 64
        rayStartParams:
          num-cpus: "0"
          num-gpus: "0"
          object-store-memory: "100000000"
          resources: '"{\"router\": 1}"'
        template:
          {{- include "moesaic.pod" (list . "routers") | nindent 10 }}
      {{- end }}
