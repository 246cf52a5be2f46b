{{- if hasPrefix "istio" .Values.mode }}
{{- $namespace := include "wholetrace.runtime.namespace" . }}
{{- $isWaypoint := eq .Values.mode "istio-waypoint" }}
{{- $target := printf "selector: { matchLabels: %s }" (include "wholetrace.pods" (list . "runtime")) }}
{{- if $isWaypoint }}
{{- $target = printf "targetRefs: [{ group: gateway.networking.k8s.io, kind: Gateway, name: %s-waypoint }]" .Release.Name }}
{{- end }}
{{- $cluster := printf "outbound|4318||%s.%s.svc.%s" .Release.Name .Release.Namespace .Values.istio.clusterDomain }}
apiVersion: extensions.istio.io/v1alpha1
kind: WasmPlugin
metadata: {{- include "wholetrace.metadata" (list . "" $namespace) | nindent 2 }}
spec:
  {{ $target }}
  # Both phases come after authentication, so that a tag can come from a verified claim.
  {{- if $isWaypoint }}
  # On a waypoint, STATS comes after the fault delay, which each export would then wait for.
  phase: AUTHZ
  {{- else }}
  phase: STATS
  match:
    - { mode: SERVER, ports: [{ number: 4000 }] }
    - { mode: CLIENT, ports: [{ number: 4318 }] }
  {{- end }}
  # Without the scheme, a registry's name before a port would be read as one.
  url: "oci://{{ include "wholetrace.image" . }}"
  {{- with .Values.imagePullSecrets }}
  imagePullSecret: {{ quote (first .).name }}
  {{- end }}
  # Any other strategy denies all traffic when the download fails.
  failStrategy: FAIL_OPEN
  vmConfig:
    env: [{ name: WHOLETRACE_TOKEN, valueFrom: HOST }]
  pluginConfig: {{ include "wholetrace.pluginConfig" (list . $cluster) }}
---
apiVersion: telemetry.istio.io/v1
kind: Telemetry
metadata: {{- include "wholetrace.metadata" (list . "" $namespace) | nindent 2 }}
spec:
  {{ $target }}
  accessLogging:
    # With no provider named, the filter would miss the log of meshConfig.accessLogFile.
    - providers: [{ name: envoy }]
      filter:
        # The segment after /v1/file-links/, /v1/artifact-links/ or /v1/webhooks/ is a secret. The Runtime percent-decodes
        # a path, and a misspelt path still holds a valid secret, so these match in any case, encoding and position.
        # Envoy limits the size of each compiled pattern to 100 instructions.
        expression: >-
          !has(request.url_path) || !(
          request.url_path.matches('(?i)(-|%2d)(l|%[46]c)(i|%[46]9)(n|%[46]e)(k|%[46]b)(s|%[57]3)[^a-z0-9_-]') ||
          request.url_path.matches('(?i)(w|%[57]7)(e|%[46]5)(b|%[46]2)(h|%[46]8)(o|%[46]f){2}(k|%[46]b)(s|%[57]3)[^a-z0-9_-]'))
  # Names no provider, so it turns no tracer on. If the mesh has one, this overwrites the URL in that tracer's spans.
  tracing:
    - customTags:
        http.url: { literal: { value: redacted } }
{{- end }}
