{{- /* Checks that the values schema cannot express. On a misspelt key, a mesh's edge would fail open, and a pod would keep its old settings. */}}
{{- $sections := (.Files.Get "files/config.schema.json" | fromJson).properties }}
{{- range $name, $section := .Values.config }}
  {{- if not (hasKey $sections $name) }}
    {{- fail (printf "config.%s: expected one of %s" $name (keys $sections | sortAlpha | join ", ")) }}
  {{- end }}
  {{- if not (kindIs "map" $section) }}
    {{- fail (printf "config.%s: expected keys and their values" $name) }}
  {{- end }}
  {{- $allowedKeys := (get $sections $name).properties }}
  {{- range $key, $_ := $section }}
    {{- if not (hasKey $allowedKeys $key) }}
      {{- fail (printf "config.%s.%s: expected one of %s" $name $key (keys $allowedKeys | sortAlpha | join ", ")) }}
    {{- end }}
    {{- if has $key (list "cluster" "url" "port" "api_key_env" "token_env") }}
      {{- fail (printf "config.%s.%s: the chart sets this, from the values glassray, runtime and journal" $name $key) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and (.Values.config).runtime (not .Values.runtime.backfill) }}
  {{- fail "config.runtime needs runtime.backfill" }}
{{- end }}
{{- if and (eq .Values.mode "sidecar") (ne .Release.Namespace (include "wholetrace.runtime.namespace" .)) }}
  {{- fail "the sidecar mounts this release's objects, so install it in the Runtime's namespace" }}
{{- end }}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,39}$" .Release.Name) }}
  {{- fail "the release name is the prefix of Service names, so it must start with a letter, have no dot, and have at most 40 characters" }}
{{- end }}
