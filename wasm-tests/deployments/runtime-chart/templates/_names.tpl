{{/* The prefix of every object's name. Labels hold the release's full name. */}}
{{- define "runtime.prefix" }}{{ trimSuffix "-" (trunc 40 .Release.Name) }}{{ end }}

{{/* Takes the root and the suffix of the object's name. */}}
{{- define "runtime.metadata" }}
{{- $root := first . }}
{{- $version := ternary "0.52.0-beta" $root.Chart.AppVersion $root.Values.older }}
{{- $name := printf "%s-%s" (include "runtime.prefix" $root) (last .) }}
{{- dict "name" $name "labels" (dict "app.kubernetes.io/version" $version) | toJson }}
{{- end }}

{{/* Takes the root and the component. */}}
{{- define "runtime.podLabels" }}
{{- dict "app.kubernetes.io/instance" (first .).Release.Name "app.kubernetes.io/component" (last .) | toJson }}
{{- end }}
