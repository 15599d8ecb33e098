apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "shardwright.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "shardwright.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "shardwright.name" . }}
  labels: {{- include "shardwright.labels" . | nindent 4 }}
rules:
  - apiGroups: [shardwright.dev]
    resources: [inferencemodels]
    verbs: [get, list, watch]
  - apiGroups: [shardwright.dev]
    resources: [inferencemodels/status]
    verbs: [patch]
  # Nothing is deleted: the garbage collector follows the owner references.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  # For tokenSecretRef.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "shardwright.name" . }}
  labels: {{- include "shardwright.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "shardwright.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "shardwright.name" . }}
    namespace: {{ .Release.Namespace | quote }}
