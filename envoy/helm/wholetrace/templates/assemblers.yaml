{{- if ne .Values.mode "sidecar" }}
{{- $assembler := list . "assembler" }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "wholetrace.metadata" (list . "-assemblers") | nindent 2 }}
spec:
  replicas: {{ .Values.assemblers.replicas }}
  serviceName: {{ .Release.Name }}-assemblers
  # Replicas stop one at a time, and only while the others are ready, so that their traces can migrate to a new owner.
  podManagementPolicy: OrderedReady
  # Longer than the cluster's DNS TTL, so that every proxy discovers a new pod before the next one stops.
  minReadySeconds: 35
  selector: { matchLabels: {{ include "wholetrace.pods" $assembler }} }
  template:
    metadata:
      labels: {{- include "wholetrace.podLabels" $assembler | nindent 8 }}
      annotations: {{- include "wholetrace.podAnnotations" . | nindent 8 }}
    spec:
      # WHOLETRACE_DRAIN_SECONDS for the other proxies to detect the drain, then 25 s for the flush.
      terminationGracePeriodSeconds: 50
      {{- include "wholetrace.podSpec" $assembler | nindent 6 }}
  {{- if not .Values.journal.bucket.url }}
  # Traces that a replica could not migrate are delivered when it restarts.
  persistentVolumeClaimRetentionPolicy: { whenScaled: Retain, whenDeleted: Retain }
  volumeClaimTemplates:
    - metadata: { name: wholetrace-journal }
      spec: {{- include "wholetrace.journalClaim" . | nindent 8 }}
  {{- end }}
---
# One address for each assembler. The health checks of the chart's Envoys determine which are available.
apiVersion: v1
kind: Service
metadata: {{- include "wholetrace.metadata" (list . "-assemblers") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{ include "wholetrace.pods" $assembler }}
  ports:
    # As HTTP, a mesh would route by the :authority, which names a shard. As TCP, it keeps the pod that Envoy chose.
    - { name: otlp-http, port: 4318, appProtocol: tcp }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "wholetrace.metadata" (list . "-assemblers") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector: { matchLabels: {{ include "wholetrace.pods" $assembler }} }
{{- end }}
