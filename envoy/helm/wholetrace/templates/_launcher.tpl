{{/* The container that runs Envoy. Takes the root and the role: edge, assembler or sidecar. */}}
{{- define "wholetrace.launcher" -}}
{{- $root := first . }}
{{- $role := last . }}
{{- $values := $root.Values }}
{{- $runtime := printf "%s.%s.svc:4000" (include "wholetrace.runtime.name" $root) (include "wholetrace.runtime.namespace" $root) -}}
name: wholetrace
image: {{ quote $values.envoyImage }}
command: [/opt/wholetrace/wholetrace, run, {{ $role }}]
env:
  - {{ include "wholetrace.token" $root }}
  - { name: WHOLETRACE_CONFIG_FILE, value: /etc/wholetrace/config.yaml }
  - { name: WHOLETRACE_OTLP_ADDRESS, value: 0.0.0.0 }
  {{- /* Istio routes by the Host. It would pass an unknown one through in plain text. */}}
  - { name: RUNTIME_HOST, value: {{ ternary $runtime $values.runtime.host (hasPrefix "istio" $values.mode) | quote }} }
  {{- if ne $role "sidecar" }}
  - { name: RUNTIME_URL, value: "http://{{ $runtime }}" }
  - { name: WHOLETRACE_ASSEMBLERS, value: "{{ $root.Release.Name }}-assemblers:4318" }
  {{- end }}
  {{- if eq $role "assembler" }}
  - { name: WHOLETRACE_DRAIN_SECONDS, value: "10" }
  {{- else }}
  - { name: WHOLETRACE_ADDRESS, value: 0.0.0.0 }
  - { name: WHOLETRACE_CORS_ORIGINS, value: {{ join "," $values.corsOrigins | quote }} }
  {{- end }}
  {{- if ne $role "edge" }}
  - { name: GLASSRAY_URL, value: {{ quote $values.glassray.url }} }
  {{- range include "wholetrace.keys" $root | splitList " " }}
  - { name: {{ . }}_FILE, value: /etc/wholetrace/{{ . }} }
  {{- end }}
  {{- include "wholetrace.journalVariables" . | nindent 2 }}
  {{- end }}
ports:
  {{- if ne $role "assembler" }}
  - { name: proxy, containerPort: 8080 }
  {{- end }}
  - { name: otlp-grpc, containerPort: 4317 }
  - { name: otlp-http, containerPort: 4318 }
resources: {{ toJson (ternary $values.edges $values.assemblers (eq $role "edge")).resources }}
volumeMounts:
  - { name: wholetrace-program, mountPath: /opt/wholetrace, readOnly: true }
  # No subPath, so that the kubelet propagates changes.
  - { name: wholetrace-settings, mountPath: /etc/wholetrace, readOnly: true }
  - { name: wholetrace-tmp, mountPath: /tmp }
  {{- if and (ne $role "edge") (not $values.journal.bucket.url) }}
  - { name: wholetrace-journal, mountPath: /var/lib/wholetrace }
  {{- end }}
{{ include "wholetrace.securityContext" $root }}
{{- end }}

{{- define "wholetrace.keys" -}}
GLASSRAY_API_KEY{{ if .Values.runtime.backfill }} RUNTIME_API_KEY{{ end }}
{{- end }}

{{- define "wholetrace.journalVariables" -}}
{{- $root := first . }}
{{- $bucket := $root.Values.journal.bucket }}
{{- if $bucket.url -}}
- { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
{{- /* The Runtime's pod has a new name each time, but there is only one. */}}
{{- $prefix := ternary (print $root.Release.Name "-sidecar") "$(POD_NAME)" (eq (last .) "sidecar") }}
- { name: WHOLETRACE_BUCKET_URL, value: {{ printf "%s/%s/%s" (trimSuffix "/" $bucket.url) $root.Release.Namespace $prefix | quote }} }
- { name: WHOLETRACE_BUCKET_REGION, value: {{ required "set journal.bucket.region, such as eu-west-1" $bucket.region | quote }} }
{{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
- { name: {{ . }}, valueFrom: { secretKeyRef: { name: {{ $bucket.secret | default $root.Values.keysSecret | quote }}, key: {{ . }} } } }
{{- end }}
{{- else -}}
- { name: WHOLETRACE_STATE_DIR, value: /var/lib/wholetrace }
{{- end }}
{{- end }}

{{/* All volumes except the journal's. Takes the root and the role. */}}
{{- define "wholetrace.volumes" -}}
{{- $root := first . }}
{{- $isEdge := eq (last .) "edge" -}}
- { name: wholetrace-program, emptyDir: {} }
# The root file system is read-only.
- { name: wholetrace-tmp, emptyDir: { medium: Memory, sizeLimit: 16Mi } }
- name: wholetrace-settings
  projected:
    sources:
      - configMap:
          name: {{ quote $root.Release.Name }}
          items: [{ key: {{ ternary "edge" "assembler" $isEdge }}.yaml, path: config.yaml }]
      {{- if not $isEdge }}
      - secret:
          name: {{ quote $root.Values.keysSecret }}
          items:
            {{- range include "wholetrace.keys" $root | splitList " " }}
            - { key: {{ . }}, path: {{ . }} }
            {{- end }}
      {{- end }}
{{- end }}

{{- define "wholetrace.journalClaim" -}}
accessModes: [ReadWriteOnce]
resources: { requests: { storage: {{ quote .Values.journal.volume.size }} } }
{{- with .Values.journal.volume.storageClass }}
storageClassName: {{ quote . }}
{{- end }}
{{- end }}
