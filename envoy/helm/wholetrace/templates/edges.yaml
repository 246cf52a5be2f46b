{{- if eq .Values.mode "proxy" }}
{{- $edge := list . "edge" }}
# Separate from the assemblers, so that the Runtime's callers never wait for a journal or a flush.
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "wholetrace.metadata" (list . "-edges") | nindent 2 }}
spec:
  replicas: {{ .Values.edges.replicas }}
  strategy: { rollingUpdate: { maxSurge: 1, maxUnavailable: 0 } }
  selector: { matchLabels: {{ include "wholetrace.pods" $edge }} }
  template:
    metadata:
      labels: {{- include "wholetrace.podLabels" $edge | nindent 8 }}
      annotations: {{- include "wholetrace.podAnnotations" . | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ add .Values.proxy.stopDelaySeconds 30 }}
      {{- include "wholetrace.podSpec" $edge | nindent 6 }}
          lifecycle: { preStop: { sleep: { seconds: {{ .Values.proxy.stopDelaySeconds }} } } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "wholetrace.metadata" (list . "-edges") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector: { matchLabels: {{ include "wholetrace.pods" $edge }} }
{{- $ingress := .Values.proxy.ingress }}
{{- if $ingress.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "wholetrace.metadata" (list . "") | nindent 2 }}
  annotations: {{ toJson $ingress.annotations }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls: [{ hosts: [{{ quote $ingress.host }}], secretName: {{ quote . }} }]
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          - { path: /, pathType: Prefix, backend: { service: { name: {{ quote .Release.Name }}, port: { name: http } } } }
{{- end }}
{{- end }}
