{{- if hasPrefix "istio" .Values.mode }}
{{- $namespace := include "wholetrace.runtime.namespace" . }}
{{- $assemblers := printf "%s.%s.svc.%s" .Release.Name .Release.Namespace .Values.istio.clusterDomain }}
# Istio does not capture loopback traffic, so the Runtime exports to this Service and the edge handles those requests.
# It selects no pod, since it is HTTP and the assemblers' port is TCP to the mesh.
apiVersion: v1
kind: Service
metadata:
  {{- include "wholetrace.metadata" (list . "-edge" $namespace) | nindent 2 }}
    {{- if eq .Values.mode "istio-waypoint" }}
    istio.io/use-waypoint: {{ .Release.Name }}-waypoint
    {{- end }}
spec:
  ports:
    - { name: otlp-http, port: 4318, appProtocol: http }
---
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata: {{- include "wholetrace.metadata" (list . "-edge" $namespace) | nindent 2 }}
spec:
  hosts: [{{ .Release.Name }}-edge]
  exportTo: ["."]
  http:
    # The delay keeps the router from responding while the filter reads a body; the filter's reply does not wait for it.
    # It is under the Runtime's 10 s timeout, so exports still reach an assembler if the module is missing.
    - fault: { delay: { fixedDelay: 5s, percentage: { value: 100 } } }
      # A waypoint gets the assemblers' cluster only because this route names it.
      route: [{ destination: { host: {{ $assemblers }}, port: { number: 4318 } } }]
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata: {{- include "wholetrace.metadata" (list . "") | nindent 2 }}
spec:
  host: {{ $assemblers }}
  trafficPolicy:
    loadBalancer:
      # The table that the assemblers use too. A callout is hashed on its :authority, whatever key is named here.
      consistentHash: { useSourceIp: true, maglev: { tableSize: 65537 } }
      localityLbSetting: { enabled: false }
{{- end }}
