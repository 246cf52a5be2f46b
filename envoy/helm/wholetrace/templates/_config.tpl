{{/* The config sections that apply to an edge. */}}
{{- define "wholetrace.edgeConfig" -}}
{{ omit (.Values.config | default dict) "ingest" "runtime" "journal" | toYaml }}
{{- end }}

{{/* The whole configuration of an edge in a mesh or gateway. Takes the root and the name of the assemblers' cluster. */}}
{{- define "wholetrace.pluginConfig" -}}
{{- $chartConfig := dict "receive" (dict "port" 4318 "token_env" "WHOLETRACE_TOKEN") "assemblers" (dict "cluster" (last .)) -}}
{{ merge $chartConfig (include "wholetrace.edgeConfig" (first .) | fromYaml) | toJson }}
{{- end }}

{{/* The Runtime's export settings, as a container's env. */}}
{{- define "wholetrace.runtimeVariables" -}}
{{- $host := printf "%s-edge.%s.svc" .Release.Name (include "wholetrace.edge.namespace" .) }}
{{- if eq .Values.mode "proxy" }}{{ $host = printf "%s.%s.svc" .Release.Name .Release.Namespace }}{{ end }}
{{- if eq .Values.mode "sidecar" }}{{ $host = "127.0.0.1" }}{{ end -}}
- {{ include "wholetrace.optionalToken" . }}
# Not the general endpoint variable, which sends metrics too.
- { name: OTEL_EXPORTER_OTLP_TRACES_ENDPOINT, value: "http://{{ $host }}:4318/v1/traces" }
- { name: OTEL_EXPORTER_OTLP_HEADERS, value: "Authorization=Bearer $(WHOLETRACE_TOKEN)" }
# Drops the spans of probes and the second span of each MCP call. Every turn is still exported.
- { name: OTEL_TRACES_SAMPLER, value: always_off }
{{- if .Values.runtime.captureContent }}
- { name: OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT, value: SPAN_ONLY }
# Older Runtimes read only this one.
- { name: OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT, value: "true" }
{{- end }}
{{- end }}

{{/* The launcher's CORS policy, in the field names that Istio and Envoy Gateway share. */}}
{{- define "wholetrace.cors" -}}
allowMethods: [GET, POST, PUT, PATCH, DELETE]
allowHeaders: ["*"]
exposeHeaders: ["*"]
maxAge: 600s
{{- end }}
