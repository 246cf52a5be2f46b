{{- if eq .Values.mode "envoy-gateway" }}
# One policy for both listeners: each policy has shared data of its own.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata: {{- include "wholetrace.metadata" (list . "") | nindent 2 }}
spec:
  targetRefs: [{ group: gateway.networking.k8s.io, kind: Gateway, name: {{ quote .Release.Name }} }]
  wasm:
    - name: wholetrace
      code:
        type: Image
        image:
          url: "oci://{{ include "wholetrace.image" . }}"
          {{- with .Values.imagePullSecrets }}
          pullSecretRef: { name: {{ quote (first .).name }} }
          {{- end }}
      # A failed VM is never reloaded here. Without the filter, exports follow their route to an assembler.
      failOpen: true
      env: { hostKeys: [WHOLETRACE_TOKEN] }
      # There is no API for a callout cluster, so this reuses the one of the OTLP route.
      config: {{ include "wholetrace.pluginConfig" (list . (printf "httproute/%s/%s-otlp/rule/0" .Release.Namespace .Release.Name)) }}
{{- end }}
