{{/* KubeRay wants a letter first, no dot, and at most 47 characters. */}}
{{- define "moesaic.name" -}}
{{- $name := ternary .Release.Name (printf "%s-moesaic" .Release.Name) (contains "moesaic" .Release.Name) -}}
{{- $name = regexReplaceAll "^[0-9]" (replace "." "-" $name) "m${0}" -}}
{{- if gt (len $name) 47 -}}
{{- printf "%s-%s" (trunc 38 $name | trimSuffix "-") (sha256sum $name | trunc 8) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{- define "moesaic.labels" -}}
app.kubernetes.io/name: moesaic
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end -}}

{{/* Selects Ray's pods. KubeRay sets some of the usual labels itself. */}}
{{- define "moesaic.pods" -}}
moesaic/service: {{ include "moesaic.name" . }}
{{- end -}}

{{- define "moesaic.job" -}}
{{ .Release.Namespace }}/{{ include "moesaic.name" . }}
{{- end -}}

{{/* The application's args, in one spelling and with the chart's defaults. */}}
{{- define "moesaic.settings" -}}
{{- $given := dict -}}
{{- range $key, $value := .Values.settings -}}
{{- $name := replace "-" "_" $key -}}
{{- if hasKey $given $name -}}
{{- fail (printf "settings.%s is given twice" $name) -}}
{{- else if not (kindIs "invalid" $value) -}}
{{- $_ := set $given $name $value -}}
{{- end -}}
{{- end -}}
{{- range $name, $value := dict "device" "cuda" "placement_timeout" 1800 "drain_timeout" 300 "log_format" "json" "log_requests" true -}}
{{- if not (hasKey $given $name) -}}
{{- $_ := set $given $name $value -}}
{{- end -}}
{{- end -}}
{{- $_ := set $given "device" (lower $given.device) -}}
{{- toYaml $given -}}
{{- end -}}

{{/* How many worker pods the layouts need: for the largest group, and for the fewest groups. */}}
{{- define "moesaic.workerPods" -}}
{{- $settings := include "moesaic.settings" . | fromYaml -}}
{{- $roles := dict "settings" $settings -}}
{{- if int ($settings.prefill_groups | default 0) -}}
{{- $prefill := set (omit $settings "max_groups") "groups" $settings.prefill_groups -}}
{{- range $key, $value := include "moesaic.text" ($settings.prefill_config | default dict) | fromJson -}}
{{- $name := trimAll "_" (replace "-" "_" $key) -}}
{{- $_ := set $prefill $name ($value | default (get $prefill $name)) -}}
{{- end -}}
{{- $_ := set $roles "settings.prefill_config" $prefill -}}
{{- end -}}
{{- $perPod := int .Values.workers.ranksPerPod -}}
{{- $largest := 0 -}}
{{- $all := 0 -}}
{{- range $where, $own := $roles -}}
{{- $ranks := mul ($own.tensor_parallel_size | default 1) ($own.data_parallel_size | default 1) -}}
{{- $least := int ($own.groups | default 1) -}}
{{- $most := int ($own.max_groups | default $least) -}}
{{- if lt $most $least -}}
{{- fail (printf "%s.max_groups is %d, below settings.%s, at %d" $where $most (ternary "groups" "prefill_groups" (eq $where "settings")) $least) -}}
{{- end -}}
{{- if and (mod $ranks $perPod) (mod $perPod $ranks) -}}
{{- fail (printf "workers.ranksPerPod is %d. It must divide a group's %d ranks, or be a multiple of them" $perPod $ranks) -}}
{{- end -}}
{{- $largest = max $largest $ranks -}}
{{- $all = add $all (mul $least $ranks) -}}
{{- end -}}
{{- range $key, $ranks := dict "group" $largest "least" $all }}
{{ $key }}: {{ div (add $ranks $perPod -1) $perPod }}
{{- end -}}
{{- end -}}

{{/* How many pods the routers have to themselves. With none, they run on the head. */}}
{{- define "moesaic.routerPods" -}}
{{- $settings := include "moesaic.settings" . | fromYaml -}}
{{- $pods := int ($settings.router_nodes | default 0) -}}
{{- if and $pods (not .Values.redis.address) -}}
{{- fail "settings.router_nodes needs redis.address, or a new head would replace every pod" -}}
{{- end -}}
{{- if lt (int ($settings.routers | default 1)) $pods -}}
{{- fail (printf "settings.routers is below settings.router_nodes, at %d" $pods) -}}
{{- end -}}
{{- $pods -}}
{{- end -}}

{{/* Selects the pods that clients reach. */}}
{{- define "moesaic.proxies" -}}
{{ include "moesaic.pods" . }}
{{ ternary "ray.io/node-type: head" "ray.io/group: routers" (eq (include "moesaic.routerPods" .) "0") }}
{{- end -}}

{{/* toString would write a large number with an exponent. */}}
{{- define "moesaic.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) }}
{{- end -}}

{{- define "moesaic.image" -}}
{{- $device := (include "moesaic.settings" . | fromYaml).device -}}
{{- $tag := .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion $device) -}}
image: {{ printf "%s:%s" .Values.image.repository (include "moesaic.text" $tag) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- define "moesaic.unprivileged" -}}
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
{{- end -}}

{{- define "moesaic.serveConfig" -}}
proxy_location: {{ ternary "HeadOnly" "EveryNode" (eq (include "moesaic.routerPods" .) "0") }}
http_options:
  host: 0.0.0.0
  port: 8000
grpc_options:
  port: 9000
  grpc_servicer_functions:
    - moesaic.rpc.registration.add_inference_service
    - grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server
applications:
  - name: moesaic
    import_path: moesaic.cluster.app:build
    args:
      {{- include "moesaic.settings" . | nindent 6 }}
{{- end -}}
