{{- define "runtime.podSelector" }}{ matchLabels: {{ include "runtime.podLabels" . }} }{{ end }}
# Despite its name, this policy selects the pod that serves the API. No workload has the suffix -worker.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ include "runtime.metadata" (list . "runtime-worker") }}
spec:
  podSelector: {{ include "runtime.podSelector" (list . "runtime") }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 4000 }, { port: 9464 }]
    - from: [{ podSelector: {{ include "runtime.podSelector" (list . "harness") }} }]
      ports: [{ port: 4200 }]
    - from: [{ podSelector: {{ include "runtime.podSelector" (list . "restate") }} }]
      ports: [{ port: 9080 }]
{{- if not .Values.older }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ include "runtime.metadata" (list . "gateway") }}
spec:
  podSelector: {{ include "runtime.podSelector" (list . "gateway") }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {{ include "runtime.podSelector" (list . "runtime") }}
        - podSelector: {{ include "runtime.podSelector" (list . "harness") }}
      ports: [{ port: 4100 }]
    - from: [{ namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: ate-system } } }]
      ports: [{ port: 4200 }]
    - ports: [{ port: 9464 }]
{{- end }}
