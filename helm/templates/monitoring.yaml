{{- $monitoring := .Values.monitoring -}}
{{- $labels := merge (include "moesaic.labels" . | fromYaml) $monitoring.labels -}}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "moesaic.name" . }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  # Any router answers for the whole service, so one target counts everything once.
  selector:
    matchLabels:
      {{- include "moesaic.proxies" . | nindent 6 }}
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: {{ $monitoring.interval }}
      {{- if ne (include "moesaic.routerPods" .) "0" }}
      relabelings: # every pod becomes the same target, which Prometheus scrapes once
        - targetLabel: __address__
          replacement: {{ include "moesaic.name" . }}-http.{{ .Release.Namespace }}:{{ int .Values.service.httpPort }}
        - {action: labeldrop, regex: pod}
      {{- end }}
      {{- with .Values.secrets.apiKeys }}
      authorization:
        credentials: {name: {{ quote . }}, key: monitor}
      {{- end }}
{{- end }}
{{- if $monitoring.alerts }}
{{- if not $monitoring.podMonitor }}
{{- fail "monitoring.alerts needs monitoring.podMonitor, since the rules select its job" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "moesaic.name" . }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | replace `job=~".*moesaic.*"` (printf "job=%q" (include "moesaic.job" .)) | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "moesaic.name" . }}-dashboards
  labels:
    {{- toYaml (merge (deepCopy $labels) (dict "grafana_dashboard" "1")) | nindent 4 }}
data:
  {{- (.Files.Glob "monitoring/dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
