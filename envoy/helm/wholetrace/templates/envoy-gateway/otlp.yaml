{{- if eq .Values.mode "envoy-gateway" }}
# The filter runs only on a route. This one's backend is also the cluster that it forwards to.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "wholetrace.metadata" (list . "-otlp") | nindent 2 }}
spec:
  parentRefs: [{ name: {{ quote .Release.Name }}, sectionName: otlp }]
  rules:
    # Only the paths that the filter handles. Envoy would buffer any other request, with or without a token.
    - matches:
        - path: { type: Exact, value: /v1/traces }
        - path: { type: Exact, value: /v1/traces/ }
        - path: { type: Exact, value: / }
        - path: { type: Exact, value: /v1/traces/v1/traces }
        - path: { type: Exact, value: /api/public/otel/v1/traces }
        - path: { type: PathPrefix, value: /wholetrace }
      backendRefs: [{ name: {{ quote .Release.Name }}, port: 4318 }]
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata: {{- include "wholetrace.metadata" (list . "-otlp") | nindent 2 }}
spec:
  targetRefs: [{ group: gateway.networking.k8s.io, kind: HTTPRoute, name: {{ .Release.Name }}-otlp }]
  # The filter empties each chunk, so this fills only when the filter has failed open.
  requestBuffer: { limit: 64Mi }
  # The Maglev table that the assemblers use too. A callout is hashed on its :authority, whatever key is named here.
  loadBalancer:
    type: ConsistentHash
    consistentHash: { type: SourceIP, tableSize: 65537 }
  # In panic mode Envoy would route to assemblers that are stopping. Pod readiness selects the endpoints:
  # until a cluster has had traffic, Envoy would repeat a failed check of its own only after a minute.
  healthCheck: { panicThreshold: 0 }
{{- end }}
