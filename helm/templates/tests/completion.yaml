apiVersion: v1
kind: Pod
metadata:
  name: {{ include "moesaic.name" . }}-test
  labels:
    {{- include "moesaic.labels" . | nindent 4 }}
    moesaic/test: {{ include "moesaic.name" . }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    {{- toYaml .Values.podSecurityContext | nindent 4 }}
  {{- with .Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  containers:
    - name: test
      {{- include "moesaic.image" . | nindent 6 }}
      securityContext:
        {{- include "moesaic.unprivileged" . | nindent 8 }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 256Mi}
      env:
        - name: HTTP
          value: http://{{ include "moesaic.name" . }}-http:{{ int .Values.service.httpPort }}
        - name: GRPC
          value: {{ include "moesaic.name" . }}-grpc:{{ int .Values.service.grpcPort }}
        {{- with .Values.secrets.apiKeys }}
        - name: KEY
          valueFrom: {secretKeyRef: {name: {{ quote . }}, key: monitor}}
        {{- end }}
      command:
        - python
        - -c
        - |
          import json, os, urllib.request
          import grpc
          from moesaic.rpc.v1 import inference_pb2 as pb, inference_pb2_grpc as stubs

          headers = {"authorization": "Bearer " + os.environ.get("KEY", "none").strip()}
          body = json.dumps({"prompt": [1], "max_tokens": 4, "ignore_eos": True}).encode()
          request = urllib.request.Request(os.environ["HTTP"] + "/v1/completions", body, headers)
          usage = json.load(urllib.request.urlopen(request, timeout=120))["usage"]
          assert usage["completion_tokens"] == 4, usage
          stub = stubs.InferenceServiceStub(grpc.insecure_channel(os.environ["GRPC"]))
          request = pb.GenerateRequest(token_ids={"ids": [1]}, max_tokens=4, ignore_eos=True)
          reply = stub.Generate(request, metadata=list(headers.items()), timeout=120)
          assert len(reply.choices[0].token_ids) == 4, reply
          print("HTTP and gRPC both answered.")
