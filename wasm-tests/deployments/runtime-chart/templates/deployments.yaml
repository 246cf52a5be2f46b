{{- $portsByComponent := dict
  "runtime" (dict "api" 4000 "harness" 4200 "worker" 9080 "metrics" 9464)
  "gateway" (dict "gates" 4100 "egress" 4200 "metrics" 9464)
  "harness" dict
}}
{{- range $component, $ports := $portsByComponent }}
{{- $labels := include "runtime.podLabels" (list $ $component) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{ include "runtime.metadata" (list $ $component) }}
spec:
  replicas: 1
  strategy: { type: Recreate }
  selector: { matchLabels: {{ $labels }} }
  template:
    metadata:
      labels: {{ $labels }}
      annotations: { checksum/values: {{ toYaml $.Values | sha1sum | quote }} }
    spec:
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
        fsGroup: 1000
        {{- if not $.Values.older }}
        runAsUser: 1000
        runAsGroup: 1000
        {{- end }}
      volumes: [{ name: home, emptyDir: {} }]
      containers:
        - name: {{ $component }}
          image: runtime.example.com/runtime:1
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          ports: [{{ range $name, $number := $ports }}{ name: {{ $name }}, containerPort: {{ $number }} }, {{ end }}]
          env:
            - { name: NYLORUN_HOME, value: /nylorun }
            {{- if not $.Values.older }}
            {{- range get $.Values.extraEnv $component | default list }}
            - {{ toJson . }}
            {{- end }}
            {{- end }}
{{- end }}
