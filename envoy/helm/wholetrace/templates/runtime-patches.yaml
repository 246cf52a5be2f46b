{{- /* The changes to the Runtime's release. Only the post-renderer supplies this file, so Helm never installs them. */}}
{{- if .Files.Get "runtime-release.yaml" }}
{{- $mode := .Values.mode }}
{{- $runtime := include "wholetrace.runtime.name" . }}
{{- $objects := include "wholetrace.parseManifest" (.Files.Get "runtime-release.yaml") | fromJson }}
{{- $deployment := include "wholetrace.requireDeployment" (list . $objects) | fromJson }}
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [release.yaml]
# Kustomize ignores a patch whose target matches nothing, so each target is first looked up in $objects.
patches:
  - target: { kind: Deployment, name: {{ quote $runtime }} }
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: { name: {{ quote $runtime }} }
      spec:
        template:
          {{- with include "wholetrace.meshLabels" . }}
          metadata:
            labels: { {{ . }} }
            annotations: { {{ include "wholetrace.meshAnnotations" $ }} }
          {{- end }}
          spec:
            containers:
              - name: runtime
                env: {{- include "wholetrace.runtimeVariablesPatch" (list . $deployment) | nindent 18 }}
            {{- if eq $mode "istio-sidecars" }}
              - name: istio-proxy
                image: auto
                env: [{{ include "wholetrace.optionalToken" . }}]
                resources: {{ toJson .Values.edges.resources }}
                securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
            {{- else if eq $mode "sidecar" }}
            # The Runtime's own 30 s, then the flush.
            terminationGracePeriodSeconds: 60
            # A Service named wholetrace would otherwise set WHOLETRACE_PORT.
            enableServiceLinks: false
            {{- with .Values.imagePullSecrets }}
            imagePullSecrets: {{ toJson . }}
            {{- end }}
            initContainers:
              - {{ include "wholetrace.install" . | indent 16 | trim }}
              - {{ include "wholetrace.launcher" (list . "sidecar") | indent 16 | trim }}
                # A native sidecar: it starts before the Runtime, and stops after the Runtime's last export.
                restartPolicy: Always
                startupProbe:
                  httpGet: { path: /ready, port: 4318 }
                  periodSeconds: 1
                  failureThreshold: 60
            volumes:
              {{- include "wholetrace.volumes" (list . "sidecar") | nindent 14 }}
              {{- if not .Values.journal.bucket.url }}
              - { name: wholetrace-journal, persistentVolumeClaim: { claimName: {{ .Release.Name }}-journal } }
              {{- end }}
            {{- end }}

  {{- if hasPrefix "istio" $mode }}
  {{- $_ := include "wholetrace.requireService" (list . $objects) }}
  - target: { kind: Service, name: {{ quote $runtime }} }
    patch: |
      apiVersion: v1
      kind: Service
      metadata:
        name: {{ quote $runtime }}
        {{- if eq $mode "istio-waypoint" }}
        labels: { istio.io/use-waypoint: {{ .Release.Name }}-waypoint, istio.io/ingress-use-waypoint: "true" }
        {{- end }}
      spec:
        ports: [{ port: 4000, appProtocol: http }]
  {{- else if eq $mode "sidecar" }}
  {{- /* The Runtime's chart has no Ingress by default. */}}
  {{- range $name, $ingress := $objects.Ingress }}
  {{- range $ruleIndex, $rule := $ingress.spec.rules }}
  {{- range $pathIndex, $path := ($rule.http).paths }}
  {{- if eq (dig "backend" "service" "name" "" $path) $runtime }}
  - target: { kind: Ingress, name: {{ quote $name }} }
    patch: |
      - op: replace
        path: /spec/rules/{{ $ruleIndex }}/http/paths/{{ $pathIndex }}/backend/service
        value: { name: {{ quote $.Release.Name }}, port: { name: http } }
  {{- end }}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- end }}

  {{- /* The rules go into the Runtime's own policy. A new policy on a pod that has none would block its other ports. */}}
  {{- if ne (.Values.runtime.networkPolicy | default "") "none" }}
  {{- range include "wholetrace.runtimeRules" . | fromYamlArray }}
  {{- $policy := include "wholetrace.requireNetworkPolicy" (list $ $objects $deployment) | fromJson }}
  - target: { kind: NetworkPolicy, name: {{ quote $policy.metadata.name }} }
    patch: |
      - { op: add, path: /spec/ingress/-, value: {{ toJson . }} }
  {{- end }}
  {{- end }}
{{- end }}
