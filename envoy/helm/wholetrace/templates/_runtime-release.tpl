{{/* Lookups in the manifest of the Runtime's release, for runtime-patches.yaml. Each "require" returns JSON or fails the render. */}}

{{/* Takes the manifest's text. Returns its objects, by kind and then by name. */}}
{{- define "wholetrace.parseManifest" -}}
{{- $objects := dict }}
{{- range regexSplit "(?m)^---.*$" . -1 }}
  {{- $object := fromYaml . }}
  {{- if $object.kind }}
    {{- $_ := set $objects $object.kind (set (get $objects $object.kind | default dict) $object.metadata.name $object) }}
  {{- end }}
{{- end }}
{{- toJson $objects }}
{{- end }}

{{/* Takes the objects, a kind, a name, and the advice for the error message. */}}
{{- define "wholetrace.requireObject" -}}
{{- $kind := index . 1 }}
{{- $name := index . 2 }}
{{- $candidates := get (first .) $kind | default dict }}
{{- if not (hasKey $candidates $name) }}
  {{- $names := keys $candidates | sortAlpha | join ", " | default "none" }}
  {{- fail (printf "the Runtime's release has no %s named %s to patch (it has: %s). %s" $kind $name $names (last .)) }}
{{- end }}
{{- get $candidates $name | toJson }}
{{- end }}

{{/* Takes a selector's labels and a Deployment. Returns "true" if they select its pod, and else nothing. */}}
{{- define "wholetrace.selectsPod" -}}
{{- $podLabels := (last .).spec.template.metadata.labels }}
{{- if deepEqual (mergeOverwrite (deepCopy $podLabels) (first . | default dict)) $podLabels }}true{{ end }}
{{- end }}

{{/* Takes the Runtime's Deployment. A strategic merge would add the container, with no image, if it were absent. */}}
{{- define "wholetrace.requireContainer" -}}
{{- $containers := dict }}
{{- range .spec.template.spec.containers }}{{ $_ := set $containers .name . }}{{ end }}
{{- $advice := printf "The post-renderer sets that container's variables in the Deployment %s." .metadata.name }}
{{- include "wholetrace.requireObject" (list (dict "container" $containers) "container" "runtime" $advice) }}
{{- end }}

{{/* Takes the root and the objects. */}}
{{- define "wholetrace.requireDeployment" -}}
{{- $name := include "wholetrace.runtime.name" (first .) }}
{{- $deployment := include "wholetrace.requireObject" (list (last .) "Deployment" $name "Set runtime.release or runtime.name.") | fromJson }}
{{- $selector := include "wholetrace.pods" (list (first .) "runtime") }}
{{- if not (include "wholetrace.selectsPod" (list (fromJson $selector) $deployment)) }}
  {{- $podLabels := toJson $deployment.spec.template.metadata.labels }}
  {{- fail (printf "the pod of the Deployment %s has the labels %s, expected %s. Set runtime.release or runtime.podLabels." $name $podLabels $selector) }}
{{- end }}
{{- toJson $deployment }}
{{- end }}

{{/* Takes the root and the objects. A strategic merge would add port 4000 if it were absent. */}}
{{- define "wholetrace.requireService" -}}
{{- $name := include "wholetrace.runtime.name" (first .) }}
{{- $service := include "wholetrace.requireObject" (list (last .) "Service" $name "Set runtime.release or runtime.name.") | fromJson }}
{{- $ports := list }}
{{- range $service.spec.ports }}{{ $ports = append $ports (int .port) }}{{ end }}
{{- if not (has 4000 $ports) }}
  {{- fail (printf "the Service %s has no port 4000 to patch (it has: %s)" $name (join ", " $ports)) }}
{{- end }}
{{- toJson $service }}
{{- end }}

{{/* Takes the root, the objects and the Runtime's Deployment. */}}
{{- define "wholetrace.requireNetworkPolicy" -}}
{{- $root := first . }}
{{- $name := $root.Values.runtime.networkPolicy | default (print (include "wholetrace.runtime.name" $root) "-worker") }}
{{- $advice := "Set runtime.networkPolicy to the name of the policy on the Runtime's pod, or to none if it has no policy." }}
{{- $policy := include "wholetrace.requireObject" (list (index . 1) "NetworkPolicy" $name $advice) | fromJson }}
{{- if not (include "wholetrace.selectsPod" (list ($policy.spec.podSelector).matchLabels (last .))) }}
  {{- fail (printf "the NetworkPolicy %s does not select the pod of the Deployment %s. %s" $name (last .).metadata.name $advice) }}
{{- end }}
{{- toJson $policy }}
{{- end }}

{{/* Takes the root and the Runtime's Deployment. Returns wholetrace.runtimeVariables as a strategic merge patch of its env. */}}
{{- define "wholetrace.runtimeVariablesPatch" -}}
{{- $deployment := last . }}
{{- $existingNames := list }}
{{- range (include "wholetrace.requireContainer" $deployment | fromJson).env }}{{ $existingNames = append $existingNames .name }}{{ end }}
{{- /* From 0.56 on, the general headers also go to the user's metrics backend, and traces can have their own. */}}
{{- $version := dig "metadata" "labels" "app.kubernetes.io/version" "0.0.0" $deployment }}
{{- $hasUserHeaders := or (has "OTEL_EXPORTER_OTLP_HEADERS" $existingNames) (has "OTEL_EXPORTER_OTLP_TRACES_HEADERS" $existingNames) }}
{{- range include "wholetrace.runtimeVariables" (first .) | fromYamlArray }}
  {{- if and (eq .name "OTEL_EXPORTER_OTLP_HEADERS") $hasUserHeaders (semverCompare ">=0.56.0-0" $version) }}
    {{- $_ := set . "name" "OTEL_EXPORTER_OTLP_TRACES_HEADERS" }}
  {{- end }}
  {{- /* A merge would leave both value and valueFrom on an existing variable, which Kubernetes refuses. */}}
  {{- if has .name $existingNames }}
    {{- $_ := set . (ternary "valueFrom" "value" (hasKey . "value")) nil }}
  {{- end }}
- {{ toJson . }}
{{- end }}
{{- end }}
