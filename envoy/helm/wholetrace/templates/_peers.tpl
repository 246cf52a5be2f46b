{{/* A NetworkPolicy peer: all pods of the namespace in the argument. */}}
{{- define "wholetrace.namespacePeer" -}}
namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: {{ quote . }} } }
{{- end }}

{{- define "wholetrace.edgePeer" -}}
{{ include "wholetrace.namespacePeer" (include "wholetrace.edge.namespace" .) }}
podSelector: { matchLabels: {{ include "wholetrace.pods" (list . "edge") }} }
{{- end }}

{{/* The NetworkPolicy peers that may export. */}}
{{- define "wholetrace.exporters" -}}
{{- range list .Release.Namespace (include "wholetrace.runtime.namespace" .) | uniq }}
- {{ include "wholetrace.namespacePeer" . }}
{{- end }}
{{- range .Values.networkPolicy.exporters }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The NetworkPolicy peers that may reach a launcher's OTLP ports, where /metrics is too. */}}
{{- define "wholetrace.otlpPeers" -}}
{{- include "wholetrace.exporters" . }}
{{- range .Values.networkPolicy.scrapers }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The ingress rules of a launcher that proxies the Runtime. */}}
{{- define "wholetrace.proxyRules" -}}
- ports: [{ port: 8080 }]
- from: {{- include "wholetrace.otlpPeers" . | trim | nindent 4 }}
  ports: [{ port: 4317 }, { port: 4318 }]
{{- end }}

{{/* The ingress rules that the Runtime's pod needs beyond its own. */}}
{{- define "wholetrace.runtimeRules" -}}
{{- if eq .Values.mode "sidecar" }}
{{ include "wholetrace.proxyRules" . }}
{{- else if eq .Values.mode "istio-waypoint" }}
# The tunnel reaches every port of the pod, so only the waypoint may use it.
- from:
    - {{ include "wholetrace.edgePeer" . | indent 6 | trim }}
  ports: [{ port: 15008 }]
{{- else if and (eq .Values.mode "istio-sidecars") .Values.networkPolicy.scrapers }}
# The edge's metrics.
- from: {{ toJson .Values.networkPolicy.scrapers }}
  ports: [{ port: 15020 }, { port: 15090 }]
{{- end }}
{{- end }}
