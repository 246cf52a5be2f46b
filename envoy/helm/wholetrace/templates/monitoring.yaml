{{- $mode := .Values.mode }}
{{- $hasMeshEdges := not (has $mode (list "proxy" "sidecar")) }}
{{- $labels := omit (.Values.monitoring.labels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" }}
{{- range ternary (list "assembler") (list "assembler" "edge") (eq $mode "sidecar") }}
{{- if $.Values.monitoring.podMonitors }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "wholetrace.metadata" (list $ (printf "-%ss" .)) | nindent 2 }}
    {{- with $labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  namespaceSelector:
    matchNames: [{{ ternary (include "wholetrace.edge.namespace" $) $.Release.Namespace (eq . "edge") | quote }}]
  selector: { matchLabels: {{ include "wholetrace.pods" (list $ .) }} }
  podMetricsEndpoints:
    {{- if and (eq . "edge") $hasMeshEdges }}
    - { port: {{ ternary "metrics" "http-envoy-prom" (eq $mode "envoy-gateway") }}, path: /stats/prometheus }
    {{- else if eq $mode "istio-sidecars" }}
    # Istio serves the pod's metrics on a port that the pod does not declare.
    - port: otlp-http
      path: /stats/prometheus
      relabelings: [{ sourceLabels: [__address__], regex: "(.+):4318", replacement: "$1:15020", targetLabel: __address__ }]
    {{- else }}
    - { port: otlp-http, path: /metrics }
    {{- end }}
{{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "wholetrace.metadata" (list . "") | nindent 2 }}
    {{- with $labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  groups:
    {{- (.Files.Get "files/monitoring/alerts.yaml" | fromYaml).groups | toYaml | nindent 4 }}
    {{- if $hasMeshEdges }}
    {{- if not .Values.monitoring.podMonitors }}{{ fail "monitoring.alerts needs monitoring.podMonitors in this mode, to see a missing module" }}{{ end }}
    - name: wholetrace-edges
      rules:
        # These edges fail open, so nothing else reports a missing module.
        - alert: WholetraceModuleMissing
          expr: up{job="{{ .Release.Namespace }}/{{ .Release.Name }}-edges"} == 1 unless on (job, instance) wholetrace_spans_accepted
          for: 5m
          labels: { severity: warning }
          annotations:
            summary: A proxy runs without wholetrace, so turns have no edge span and no tags.
            description: Check image.repository, imagePullSecrets and config, and read the proxy's log.
    {{- end }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "wholetrace.metadata" (list . "-dashboard") | nindent 2 }}
    {{- merge (dict) $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  wholetrace.json: {{ .Files.Get "files/monitoring/dashboard.json" | toJson }}
{{- end }}
