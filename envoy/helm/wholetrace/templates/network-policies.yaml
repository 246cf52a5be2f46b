{{- /* No policy here selects the Runtime's pod: where its chart has no policy, ours would block all its other ports. */}}
{{- if and .Values.networkPolicy.enabled (ne .Values.mode "sidecar") }}
{{- $mode := .Values.mode }}
{{- $scrapers := .Values.networkPolicy.scrapers }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "wholetrace.metadata" (list . "-assemblers") | nindent 2 }}
spec:
  podSelector: { matchLabels: {{ include "wholetrace.pods" (list . "assembler") }} }
  policyTypes: [Ingress]
  ingress:
    - from:
        - {{ include "wholetrace.edgePeer" . | indent 10 | trim }}
        {{- include "wholetrace.otlpPeers" . | trim | nindent 8 }}
      ports:
        - { port: 4317 }
        - { port: 4318 }
    {{- if eq $mode "istio-waypoint" }}
        # The tunnel by which ambient pods reach those two.
        - { port: 15008 }
    # The kubelet's probes of an ambient pod come from these addresses.
    - from:
        - ipBlock: { cidr: 169.254.7.127/32 }
        - ipBlock: { cidr: "fd16:9254:7127:1337:ffff:ffff:ffff:ffff/128" }
      ports: [{ port: 4318 }]
    {{- else if and (eq $mode "istio-sidecars") $scrapers }}
    # Istio serves the pod's metrics here.
    - from: {{ toJson $scrapers }}
      ports: [{ port: 15020 }]
    {{- end }}
{{- if has $mode (list "proxy" "envoy-gateway") }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "wholetrace.metadata" (list . "-edges" (include "wholetrace.edge.namespace" .)) | nindent 2 }}
spec:
  podSelector: { matchLabels: {{ include "wholetrace.pods" (list . "edge") }} }
  policyTypes: [Ingress]
  ingress:
    {{- if eq $mode "proxy" }}
    {{- include "wholetrace.proxyRules" . | nindent 4 }}
    {{- else }}
    - ports: [{ port: 8443 }]
    - from: {{- include "wholetrace.exporters" . | trim | nindent 8 }}
      ports: [{ port: 4318 }]
    {{- with $scrapers }}
    - from: {{ toJson . }}
      ports: [{ port: 19001 }]
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
