{{- $portsByService := dict
  "runtime" (dict "api" 4000)
  "runtime-internal" (dict "harness" 4200 "worker" 9080 "metrics" 9464)
  "gateway" (dict "gates" 4100 "egress" 4200 "metrics" 9464)
}}
{{- range $service, $ports := $portsByService }}
---
apiVersion: v1
kind: Service
metadata: {{ include "runtime.metadata" (list $ $service) }}
spec:
  selector: {{ include "runtime.podLabels" (list $ (trimSuffix "-internal" $service)) }}
  ports:
    {{- range $name, $number := $ports }}
    - { name: {{ $name }}, port: {{ $number }}, targetPort: {{ $name }} }
    {{- end }}
{{- end }}
{{- if .Values.ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{ include "runtime.metadata" (list . "runtime") }}
spec:
  rules:
    - host: {{ .Values.ingress.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: { service: { name: {{ include "runtime.prefix" . }}-runtime, port: { name: api } } }
{{- end }}
