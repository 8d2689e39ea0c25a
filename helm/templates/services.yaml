{{- /* KubeRay's own serve service also selects the workers, which have no proxy. */ -}}
{{- range $api, $target := dict "http" "serve" "grpc" "grpc" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "moesaic.name" $ }}-{{ $api }}
  labels:
    {{- include "moesaic.labels" $ | nindent 4 }}
  {{- with $.Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $.Values.service.type }}
  selector:
    {{- include "moesaic.proxies" $ | nindent 4 }}
    ray.io/serve: "true" # a head gets this once /-/healthz passes, which needs a loaded group
  ports:
    - name: {{ $api }}
      port: {{ get $.Values.service (printf "%sPort" $api) | int }}
      targetPort: {{ $target }}
      appProtocol: {{ ternary "kubernetes.io/h2c" "http" (eq $api "grpc") }}
{{- end }}
