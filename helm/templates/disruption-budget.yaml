{{- /* A RayCluster has no scale subresource, so only a whole minAvailable works. */ -}}
{{- $budget := .Values.disruptionBudget -}}
{{- $least := dict "worker" (sub (include "moesaic.workerPods" . | fromYaml).least 1) -}}
{{- if not (kindIs "invalid" $budget.minWorkers) }}
{{- $_ := set $least "worker" $budget.minWorkers }}
{{- end }}
{{- if $budget.protectHead }}
{{- $_ := set $least "head" 1 }}
{{- end }}
{{- with include "moesaic.routerPods" . | int }}
{{- $_ := set $least "routers" (sub . 1) }}
{{- end }}
{{- $labels := dict "head" "node-type: head" "worker" "group: ranks" "routers" "group: routers" }}
{{- range $type, $count := ternary $least dict $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "moesaic.name" $ }}-{{ $type }}
  labels:
    {{- include "moesaic.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ int $count }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "moesaic.pods" $ | nindent 6 }}
      ray.io/{{ get $labels $type }}
{{- end }}
