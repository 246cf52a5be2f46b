{{/* The labels that add a pod to the mesh, so that no hop needs an exception to mTLS. */}}
{{- define "wholetrace.meshLabels" -}}
{{- if eq .Values.mode "istio-sidecars" }}sidecar.istio.io/inject: "true"
{{- else if eq .Values.mode "istio-waypoint" }}istio.io/dataplane-mode: ambient
{{- end }}
{{- end }}

{{/* Istio's sidecar must outlive the last export and the flush, and must not keep a test's pod from ending. */}}
{{- define "wholetrace.meshAnnotations" -}}
{{- if eq .Values.mode "istio-sidecars" }}sidecar.istio.io/nativeSidecar: "true"{{ end }}
{{- end }}

{{/* Takes the root and the kind of pod. */}}
{{- define "wholetrace.podLabels" -}}
{{ merge (include "wholetrace.pods" . | fromJson) (include "wholetrace.meshLabels" (first .) | fromYaml) | toYaml }}
{{- end }}

{{- define "wholetrace.podAnnotations" -}}
{{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "4318" -}}
{{ merge (include "wholetrace.meshAnnotations" . | fromYaml) (.Values.podAnnotations | default dict) $scrape | toYaml }}
{{- end }}

{{- define "wholetrace.podSettings" -}}
automountServiceAccountToken: false
# A Service named wholetrace would otherwise set WHOLETRACE_PORT.
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext: { fsGroup: 101, fsGroupChangePolicy: OnRootMismatch }
{{- end }}

{{/* Set on the container, which may be in the Runtime's pod. */}}
{{- define "wholetrace.securityContext" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 101
  runAsGroup: 101
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{/* The spec of a pod that runs the launcher. Takes the root and the role. */}}
{{- define "wholetrace.podSpec" -}}
{{ include "wholetrace.podSettings" (first .) }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector: { matchLabels: {{ include "wholetrace.pods" . }} }
volumes: {{- include "wholetrace.volumes" . | nindent 2 }}
initContainers:
  - {{ include "wholetrace.install" (first .) | indent 4 | trim }}
containers:
  - {{ include "wholetrace.launcher" . | indent 4 | trim }}
    readinessProbe:
      httpGet: { path: /ready, port: 4318 }
      # A mesh or gateway routes by readiness, and must detect a crash within the Runtime's retries.
      periodSeconds: 1
      failureThreshold: 2
      timeoutSeconds: 5
{{- end }}

{{/* A container that runs one short command of the program. */}}
{{- define "wholetrace.program" -}}
image: {{ include "wholetrace.image" . | quote }}
resources:
  requests: { cpu: 10m, memory: 32Mi }
  limits: { cpu: 500m, memory: 64Mi }
{{ include "wholetrace.securityContext" . }}
{{- end }}

{{- define "wholetrace.install" -}}
name: wholetrace-install
command: [/wholetrace, install, /opt/wholetrace]
volumeMounts: [{ name: wholetrace-program, mountPath: /opt/wholetrace }]
{{ include "wholetrace.program" . }}
{{- end }}

{{- define "wholetrace.token" -}}
{ name: WHOLETRACE_TOKEN, valueFrom: { secretKeyRef: { name: {{ include "wholetrace.tokenSecret" . | quote }}, key: WHOLETRACE_TOKEN } } }
{{- end }}

{{/* For the Runtime's pod, which must start even after this release is uninstalled. */}}
{{- define "wholetrace.optionalToken" -}}
{{- $variable := include "wholetrace.token" . | fromYaml }}
{{- $_ := set $variable.valueFrom.secretKeyRef "optional" true }}
{{- toJson $variable }}
{{- end }}
