{{- if not .Values.tokenSecret }}
{{- $existingSecret := lookup "v1" "Secret" .Release.Namespace (include "wholetrace.tokenSecret" .) }}
{{- $token := dig "data" "WHOLETRACE_TOKEN" (randAlphaNum 48 | b64enc) $existingSecret }}
{{- /* A pod can read a Secret only in its own namespace. */}}
{{- range list .Release.Namespace (include "wholetrace.runtime.namespace" .) (include "wholetrace.edge.namespace" .) | uniq }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "wholetrace.metadata" (list $ "-token" .) | nindent 2 }}
data:
  WHOLETRACE_TOKEN: {{ quote $token }}
{{- end }}
{{- end }}
