{{- define "wholetrace.image" -}}
{{ required "set image.repository to where you pushed the image that ./build.sh image writes" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "wholetrace.labels" -}}
app.kubernetes.io/name: wholetrace
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The metadata of an object. Takes the root, a suffix for the release name, and an optional namespace. */}}
{{- define "wholetrace.metadata" -}}
{{- $root := first . -}}
name: {{ print $root.Release.Name (index . 1) | quote }}
namespace: {{ slice . 2 | first | default $root.Release.Namespace | quote }}
labels: {{- include "wholetrace.labels" $root | nindent 2 }}
{{- end }}

{{/* The Runtime's chart truncates its release's name to 40 characters in object names, but not in labels. */}}
{{- define "wholetrace.runtime.name" -}}
{{ .Values.runtime.name | default (print (.Values.runtime.release | trunc 40 | trimSuffix "-") "-runtime") }}
{{- end }}

{{- define "wholetrace.runtime.namespace" -}}
{{ .Values.runtime.namespace | default .Release.Namespace }}
{{- end }}

{{- define "wholetrace.tokenSecret" -}}
{{ .Values.tokenSecret | default (print .Release.Name "-token") }}
{{- end }}

{{/* The labels that select a kind of pod, as JSON. Takes the root and: assembler, edge, test or runtime. */}}
{{- define "wholetrace.pods" -}}
{{- $root := first . }}
{{- $kind := last . }}
{{- $mode := $root.Values.mode }}
{{- if or (eq $kind "runtime") (has (print $kind " " $mode) (list "assembler sidecar" "edge sidecar" "edge istio-sidecars")) }}
  {{- $defaultLabels := dict "app.kubernetes.io/instance" $root.Values.runtime.release "app.kubernetes.io/component" "runtime" }}
  {{- $root.Values.runtime.podLabels | default $defaultLabels | toJson }}
{{- else if and (eq $kind "edge") (eq $mode "istio-waypoint") }}
  {{- dict "gateway.networking.k8s.io/gateway-name" (print $root.Release.Name "-waypoint") | toJson }}
{{- else if and (eq $kind "edge") (eq $mode "envoy-gateway") }}
  {{- dict "gateway.envoyproxy.io/owning-gateway-name" $root.Release.Name "gateway.envoyproxy.io/owning-gateway-namespace" $root.Release.Namespace | toJson }}
{{- else }}
  {{- include "wholetrace.labels" $root | fromYaml | merge (dict "app.kubernetes.io/component" $kind) | toJson }}
{{- end }}
{{- end }}

{{- define "wholetrace.edge.namespace" -}}
{{- if eq .Values.mode "proxy" }}{{ .Release.Namespace }}
{{- else if eq .Values.mode "envoy-gateway" }}{{ .Values.envoyGateway.namespace }}
{{- else }}{{ include "wholetrace.runtime.namespace" . }}
{{- end }}
{{- end }}
