{{- if eq .Values.mode "envoy-gateway" }}
{{- $name := quote .Release.Name }}
{{- $gateway := .Values.envoyGateway }}
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {{- include "wholetrace.metadata" (list . "") | nindent 2 }}
spec:
  gatewayClassName: {{ quote $gateway.className }}
  infrastructure:
    parametersRef: { group: gateway.envoyproxy.io, kind: EnvoyProxy, name: {{ $name }} }
  listeners:
    - name: public
      port: 8443
      protocol: HTTPS
      tls: { certificateRefs: [{ name: {{ quote $gateway.tlsSecret }} }] }
    - { name: otlp, port: 4318, protocol: HTTP }
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
metadata: {{- include "wholetrace.metadata" (list . "") | nindent 2 }}
spec:
  targetRefs: [{ group: gateway.networking.k8s.io, kind: Gateway, name: {{ $name }} }]
  # An id may hold %2F.
  path: { escapedSlashesAction: KeepUnchanged }
  # An A2A call may be idle for 5 minutes.
  timeout: { http: { streamIdleTimeout: 10m } }
---
# The gateway's own Service carries every listener, so it stays inside the cluster. This one carries only the public one.
apiVersion: v1
kind: Service
metadata:
  {{- include "wholetrace.metadata" (list . "-public" $gateway.namespace) | nindent 2 }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  {{- if ne $gateway.service.type "ClusterIP" }}
  externalTrafficPolicy: Local
  {{- end }}
  selector: {{ include "wholetrace.pods" (list . "edge") }}
  ports: [{ name: https, port: 443, targetPort: 8443 }]
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyProxy
metadata: {{- include "wholetrace.metadata" (list . "") | nindent 2 }}
spec:
  # The buffer keeps the router from responding while the filter reads a body, so it must come second.
  filterOrder: [{ name: envoy.filters.http.buffer, after: envoy.filters.http.wasm }]
  telemetry:
    accessLog:
      settings:
        # Logs the route name instead of the path, which may contain a secret or personal data.
        - format:
            type: Text
            text: "[%START_TIME%] %REQ(:METHOD)% %ROUTE_NAME% %RESPONSE_CODE% %RESPONSE_FLAGS% %DURATION%ms %RESP(traceresponse)%\n"
          sinks: [{ type: File, file: { path: /dev/stdout } }]
  provider:
    type: Kubernetes
    kubernetes:
      envoyService: { name: {{ .Release.Name }}-edge, type: ClusterIP }
      envoyPDB: { maxUnavailable: 1 }
      envoyDeployment:
        replicas: {{ .Values.edges.replicas }}
        container:
          env: [{{ include "wholetrace.token" . }}]
          resources: {{ toJson .Values.edges.resources }}
{{- end }}
