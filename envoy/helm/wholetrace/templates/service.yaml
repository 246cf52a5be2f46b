{{- $proxies := has .Values.mode (list "proxy" "sidecar") }}
# Apps and tools export here. So do the edges of a mesh or gateway: Istio does not hash over a headless Service.
apiVersion: v1
kind: Service
metadata:
  {{- include "wholetrace.metadata" (list . "") | nindent 2 }}
  {{- if eq .Values.mode "sidecar" }}
  # The annotations of the Runtime's pod belong to the Runtime's chart.
  annotations: { prometheus.io/scrape: "true", prometheus.io/port: "4318" }
  {{- end }}
spec:
  selector: {{ include "wholetrace.pods" (list . (ternary "edge" "assembler" $proxies)) }}
  ports:
    {{- if $proxies }}
    # Callers use this in place of the Runtime's 4000.
    - { name: http, port: 8080, appProtocol: http }
    {{- end }}
    - { name: otlp-grpc, port: 4317, appProtocol: kubernetes.io/h2c }
    {{- /* Istio needs one protocol for a pod's port in all its Services. */}}
    - { name: otlp-http, port: 4318, appProtocol: {{ ternary "tcp" "kubernetes.io/h2c" (hasPrefix "istio" .Values.mode) }} }
