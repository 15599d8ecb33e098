{{- /*
The roles for people. Neither may write a model's status, from which the operator builds pods.
`helm upgrade --reuse-values` leaves newer values absent, so their defaults are repeated in the templates.
*/}}
{{- $aggregate := dig "aggregate" true (.Values.rbac | default dict) }}
{{- range $role, $builtIn := dict "view" (list "view") "edit" (list "edit" "admin") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $.Release.Name }}-{{ $.Release.Namespace }}-{{ $role }}
  labels: {{- include "shardwright.labels" $ | nindent 4 }}
    {{- if $aggregate }}
    {{- range $builtIn }}
    rbac.authorization.k8s.io/aggregate-to-{{ . }}: "true"
    {{- end }}
    {{- end }}
rules:
  - apiGroups: [shardwright.dev]
    resources: [inferencemodels, inferencemodels/status, inferencemodels/scale]
    verbs: [get, list, watch]
  {{- if eq $role "edit" }}
  - apiGroups: [shardwright.dev]
    resources: [inferencemodels]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [shardwright.dev]
    resources: [inferencemodels/scale]
    verbs: [update, patch]
  {{- end }}
{{- end }}
